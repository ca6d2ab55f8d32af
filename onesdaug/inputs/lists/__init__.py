"""Lists in CSV, JSON or JSON Lines: of images with their labels, and of described classes."""
