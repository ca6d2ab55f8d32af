"""What users bring: images, folders, datasets and episodes."""
