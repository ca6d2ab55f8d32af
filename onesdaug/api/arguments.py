"""Checking the images and the labels that the Python API is given."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.images.decoding import ImageLike, is_file_content
from onesdaug.inputs.reader import Reader, Source
from onesdaug.text import class_name

Label = str | int
DatasetPath = str | os.PathLike[str]
"""A folder per class, or a list of files and labels."""
READING = (
    "images",
    "include",
    "exclude",
    "label",
    "label_from",
    "label_column",
    "file_column",
    "exact_labels",
)
"""The options of `enroll` that say how a dataset is read."""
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


class GivenExamples(NamedTuple):
    """Labelled images, as a caller gave them."""

    sources: list[Source]
    integers: bool
    """Whether the labels were integers."""
    dataset: Dataset | None = None
    """The folder or list that they came from, if any."""


def examples_of(
    X: Images | DatasetPath, y: Iterable[Label] | None, reader: Reader, **reading: Any
) -> GivenExamples:
    """Pair images with their labels or, without `y`, read a dataset as `enroll` does."""
    allowed = READING if y is None else ("exact_labels",)
    if odd := reading.keys() - set(allowed):
        raise InputError(
            f"{min(odd)} is not an argument here. A folder or a list without y takes "
            f"{', '.join(READING)}. Settings are arguments of Classifier."
        )
    if y is not None:
        labels, integers = label_names(y)
        return GivenExamples(labelled(X, labels), integers)
    if not isinstance(X, str | os.PathLike):
        raise InputError("Give y with a label for each image, or give a folder per class or a CSV.")
    images = reading.pop("images", None)
    for name in ("include", "exclude"):
        reading[name] = [given] if isinstance(given := reading.get(name, ()), str) else given
    reader = replace(reader, videos=True, **reading)
    dataset = load_dataset(Path(X), Path(images) if images else None, reader)
    return GivenExamples(dataset.sources, False, dataset)


def unknown_label(classes: Collection[Any], kind: type[Any]) -> Any:
    """Return the label of an image of no class. It is never that of a class."""
    if kind is int:
        return min(classes) - 1 if -1 in classes else -1
    label = UNKNOWN
    while label in classes:
        label = f"({label})"
    return label


def labelled(images: Images | DatasetPath, labels: list[str]) -> list[Source]:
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
