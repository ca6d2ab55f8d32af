"""Working out a camera's bit depth once, from a whole set of its images."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.bit_depth import LEAST_CERTAIN
from onesdaug.inputs.decoding import ImageLike, is_readable_only_once, largest_deep_value

_NEVER_DEEP = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".heic", ".avif")
_NEAR_THE_TOP = 0.75


def depth_of(images: Iterable[ImageLike]) -> int | None:
    """Return the depth that the brightest pixel of the 16-bit images settles, if there is one.

    Highlights come near the top of a camera's range. A set that stops well short of every usual
    depth may be dark or shallow, and only the user knows which.
    """
    largest = 0
    for image in filter(_may_be_deep, images):
        with suppress(InputError):  # It is reported when it is read.
            largest = max(largest, largest_deep_value(image))
        if largest >= LEAST_CERTAIN:
            return 16
    return next((n for n in (8, 10, 12, 14) if _NEAR_THE_TOP <= largest / 2**n < 1), None)


def _may_be_deep(image: ImageLike) -> bool:
    if isinstance(image, str | os.PathLike):
        return Path(image).suffix.lower() not in _NEVER_DEEP
    return not is_readable_only_once(image)
