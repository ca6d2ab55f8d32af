"""The torch side of every checkpoint: where it is, how it loads and how it is written."""
