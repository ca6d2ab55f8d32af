"""The most that onesdaug takes. Each is far above real use, and is checked before the work."""

IMAGE_BYTES = 1 << 30
PIXELS = 128_000_000
JPEG_PIXELS = 256_000_000
"""Higher, since a JPEG is decoded at a fraction of its size."""
TEXT_BYTES = 64 << 20
"""Of an episode or a CSV file. A recipe, a manifest and tuned.json have `SETTINGS_BYTES`."""
SETTINGS_BYTES = 1 << 20
JSON_DEPTH = 16
VIEWS = 64
CLASSES = 10_000
IMAGES = 250_000
"""Of an episode, or of an enrolment."""
ENROLMENT_BYTES = 4 << 30
NAME_LENGTH = 255
"""Of a class."""
