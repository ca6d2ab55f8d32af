"""Measuring speed and memory, beside other systems."""
