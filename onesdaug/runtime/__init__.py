"""Running a bundle, with NumPy and Pillow and no torch."""
