"""Measuring accuracy: episodes, intervals, the feature cache and the tuner."""
