"""The explainers: the submodular search and the dense maps."""
