"""Telling several images from one, which Python would iterate over as letters or rows."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.inputs.decoding import ImageLike, is_file_content
from onesdaug.inputs.folders import images_under

Images = Iterable[ImageLike] | np.ndarray


def several(
    images: Images | str | os.PathLike[str], *, stacked_greys: bool = False
) -> Iterable[ImageLike]:
    """Return `images`, or those under a folder. Raise if it is a single image, or may be one.

    An array of (3 or 4, height, width) is either grey images or one with its channels first. It is
    refused unless the caller knows it to be `stacked_greys`.
    """
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        return list(images_under([Path(images)]))
    shape = _shape(images)
    one_array = len(shape) in (1, 2) or (len(shape) == 3 and shape[2] <= 4)
    if one_array or is_file_content(images) or isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("This takes several images, and was given one. Put it in a list.")
    if len(shape) == 3 and shape[0] in (3, 4) and not stacked_greys:
        raise InputError(
            f"The shape {shape} could be one image with its channels first, or {shape[0]} grey "
            "images. Is it one? Put it in a list, with its channels last: "
            "[np.moveaxis(np.asarray(X), 0, -1)]. For grey images, give list(X)."
        )
    return images


def is_grey_stack(images: object) -> bool:
    """Return whether several images are one array or tensor of (images, height, width)."""
    return len(_shape(images)) == 3


def _shape(images: object) -> tuple[int, ...]:
    """Return the shape of an array or a tensor of numbers, and () for anything else."""
    if not (hasattr(images, "__array__") and hasattr(images, "dtype")):
        return ()
    shape = tuple(getattr(images, "shape", ()))
    # A type that NumPy does not describe is a tensor's, or that of a column of paths.
    kind = getattr(images.dtype, "kind", "f" if len(shape) > 1 else "O")
    return shape if kind in "uifb" else ()
