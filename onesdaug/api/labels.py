"""The labels that the Python API is given, and the images that go with them."""

from __future__ import annotations

from collections.abc import Iterable

from onesdaug.api.images import Images, several
from onesdaug.errors import InputError
from onesdaug.inputs.reader import Source
from onesdaug.text import class_name

Label = str | int


def labelled(images: Images, labels: list[str]) -> list[Source]:
    """Pair each image with its label. The number of labels settles what a 3-D array holds."""
    found = list(several(images, stacked_greys=len(labels) > 1))
    if len(found) != len(labels):
        raise InputError(
            f"There are {len(found)} images and {len(labels)} labels. Give a label for each."
        )
    return list(map(Source, found, labels))


def label_names(y: Iterable[Label]) -> tuple[list[str], bool]:
    """Return the labels as text, and whether they were integers."""
    labels = [label.item() if hasattr(label, "item") else label for label in y]
    if all(isinstance(label, str) for label in labels) and not isinstance(y, str):
        return [class_name(str(label)) for label in labels], False
    if all(isinstance(label, int | float) and float(label).is_integer() for label in labels):
        return [str(int(label)) for label in labels], True
    raise InputError("y must be a list of labels that are all strings or all integers.")
