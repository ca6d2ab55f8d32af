"""The labels that the Python API is given, and the images that go with them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onesdaug.api.images import Images, several
from onesdaug.errors import InputError
from onesdaug.inputs.decoding import ImageLike, file_name
from onesdaug.text import class_name

Label = str | int


def labelled(images: Images, labels: list[str]) -> list[ImageLike]:
    """Return the images as a list. Their number of labels settles what a 3-D array holds."""
    return list(several(images, stacked_greys=len(labels) > 1))


def example_name(source: ImageLike, number: int) -> str:
    """Return an image's file name, or its number if it is not a file."""
    return Path(file_name(source) or str(number)).name


def label_names(y: Iterable[Label]) -> tuple[list[str], bool]:
    """Return the labels as text, and whether they were integers."""
    labels = [label.item() if hasattr(label, "item") else label for label in y]
    if all(isinstance(label, str) for label in labels) and not isinstance(y, str):
        return [class_name(str(label)) for label in labels], False
    if all(isinstance(label, int | float) and float(label).is_integer() for label in labels):
        return [str(int(label)) for label in labels], True
    raise InputError("y must be a list of labels that are all strings or all integers.")


def check_lengths(images: int, labels: int) -> None:
    """Raise `InputError` unless there are images, with a label for each."""
    if images != labels or not images:
        raise InputError(f"There are {images} images and {labels} labels. Give a label for each.")
