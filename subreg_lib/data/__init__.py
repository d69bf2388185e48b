"""Labelled pictures with boxes, read lazily."""
