"""Writing the views of a folder tree into another."""
