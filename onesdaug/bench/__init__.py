"""Measuring a bundle: its latency and its accuracy."""
