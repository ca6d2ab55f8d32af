"""Quantising checked graphs to INT8 or FP8, with calibration on sample images."""
