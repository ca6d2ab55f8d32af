"""Folders of images: which files they hold, and which of them are classes."""
