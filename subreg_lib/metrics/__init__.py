"""Scores for one explanation. docs/methods.md defines them."""
