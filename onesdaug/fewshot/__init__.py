"""Arrays in and arrays out: the heads, their confidence, and when an image is unknown."""
