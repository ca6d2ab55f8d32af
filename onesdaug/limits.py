"""Size limits on inputs. Each is far above real use, and is checked before the work starts."""

from onesdaug.errors import InputError

IMAGE_BYTES = 1 << 30
PIXELS = 128_000_000
JPEG_PIXELS = 256_000_000
"""The most pixels in a JPEG. It is higher, since a JPEG is decoded at a fraction of its size."""
TEXT_BYTES = 64 << 20
RECIPE_BYTES = 1 << 20
JSON_DEPTH = 16
JSON_VALUES = 2_000_000
ROWS = 2_000_000
"""The most rows in a CSV file."""
VIEWS = 64
CLASSES = 10_000
IMAGES = 250_000
"""The most images in an episode or an enrolment."""
UNLABELLED = 4000
"""The most unlabelled images that are used. A larger pool is sampled, and not refused."""
ENROLMENT_BYTES = 4 << 30
NAME_LENGTH = 255
"""The most characters in a class's name."""
DESCRIPTION_LENGTH = 2000
REGIONS = 500
"""The most named regions in a picture."""


def check_size(classes: int, images: int, origin: object) -> None:
    """Raise `InputError`, naming `origin`, if there are too many classes or images."""
    for count, most, kind in ((classes, CLASSES, "classes"), (images, IMAGES, "images")):
        if count > most:
            raise InputError(
                f"{origin} has more than the limit of {most:,} {kind}. Split it, or give queries "
                "to `onesdaug classify`, which takes any number."
            )
