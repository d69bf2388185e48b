"""Loading, preprocessing, adapting, running and saving classifiers."""
