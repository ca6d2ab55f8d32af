"""The page on a live source: its picture, its events, and what the classifier lacks there."""
