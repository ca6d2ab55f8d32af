"""Accuracy with and without views, on the same episodes of a labelled set of images."""
