"""Reading a labelled set of images: a folder per class, or a CSV of file names and labels."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from onesdaug.errors import InputError
from onesdaug.inputs.class_folders import Classes, read_class_folders
from onesdaug.inputs.csv_files import read_csv
from onesdaug.inputs.folders import images_under, is_image
from onesdaug.inputs.passed_over import PassedOver
from onesdaug.inputs.reader import DEFAULT_READER, Reader, Source
from onesdaug.text import class_name

log = logging.getLogger(__name__)
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt)$", re.IGNORECASE)
_SPELLING = re.compile(r"[\s\0_-]+(?!\d)|^0+(?=\d)|\.0*$")
_SHOWN_CLASSES = 5


@dataclass(frozen=True)
class Dataset:
    """Image files by class. Images are numbered class by class, and both are sorted by name."""

    origin: Path
    classes: Classes
    reader: Reader = DEFAULT_READER

    @cached_property
    def paths(self) -> list[Path]:
        """Every image's path, in the order of their numbers."""
        return [path for paths in self.classes.values() for path in paths]

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of images in each class."""
        return np.array([len(paths) for paths in self.classes.values()])

    @cached_property
    def labels(self) -> np.ndarray:
        """The class number of each image in `paths`."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def sources(self) -> list[Source]:
        """Every image with its label, in the order of `paths`."""
        return [Source(path, label) for label, paths in self.classes.items() for path in paths]

    def first(self, per_class: int | None) -> Dataset:
        """Return a copy with the first `per_class` images of each class, or all if it is None."""
        return replace(self, classes={n: paths[:per_class] for n, paths in self.classes.items()})


def load_dataset(
    path: Path, images: Path | None = None, reader: Reader = DEFAULT_READER
) -> Dataset:
    """List the images of a folder per class or of a CSV file, and say what was understood.

    `images` is the folder of a CSV's files, where it is not in one of the usual places. No image is
    decoded.
    """
    _check_options(path, images, reader)
    passed = PassedOver()
    if path.is_dir():
        classes = read_class_folders(path, reader, passed)
        source = "their folders" if reader.label is None else "--label"
    elif reader.label is not None:
        classes, source = {class_name(reader.label): [path]}, "--label"
    else:
        classes, source = read_csv(path, images, reader, passed)
    by_name = {
        name: sorted(classes[name], key=lambda file: (file.name, str(file)))
        for name in sorted(classes)
    }
    dataset = Dataset(path, by_name, reader)
    if not dataset.paths:
        raise InputError(f"There are no images in {path}{reader.among}. Give another folder.")
    log.info("\n".join([_summary(dataset, source), *passed.sentences()]))
    for doubt in _doubts(dataset):
        log.warning(doubt)
    return dataset


def _check_options(path: Path, images: Path | None, reader: Reader) -> None:
    """Refuse a path that is no dataset, and an option that does not apply to its form."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder per class, or a CSV file.")
    if images and (path.is_dir() or not images.is_dir()):
        raise InputError(
            f"--images names the folder of a CSV file's images, and got {images} for {path}. "
            "Correct it or leave it out."
        )
    is_list = not path.is_dir() and not is_image(path)
    if not (is_list or path.is_dir()) and reader.label is None:
        raise InputError(
            f"{path} is one image, and has no class. Give a folder per class or a CSV file. For "
            "`enroll`, --label CLASS names its class."
        )
    if is_list and (reader.label is not None or reader.label_from):
        raise InputError(
            f"--label and --label-from are for images and folders, and not for {path}."
        )
    if not is_list and (reader.label_column or reader.file_column):
        raise InputError(f"--label-column and --file-column are for a CSV, and {path} is not one.")
    if reader.label is not None and (reader.label_from or not reader.label.strip()):
        raise InputError("--label needs the name of a class, and takes the place of --label-from.")


def _summary(dataset: Dataset, source: str) -> str:
    classes, images = len(dataset.classes), len(dataset.paths)
    shown = [f"{name} ({len(paths):,})" for name, paths in dataset.classes.items()]
    rest = classes - _SHOWN_CLASSES
    sizes = " to ".join(f"{n:,}" for n in sorted({dataset.counts.min(), dataset.counts.max()}))
    spread = f" and {rest:,} more, with {sizes} each"
    return (
        f"{dataset.origin} has {images:,} image{'s' * (images != 1)} in {classes:,} "
        f"class{'es' * (classes != 1)}, named by {source}: {', '.join(shown[:_SHOWN_CLASSES])}"
        f"{spread * (rest > 0)}."
    )


def _doubts(dataset: Dataset) -> Iterator[str]:
    """Yield a warning for classes that may be one, and for files that may be masks or copies."""
    spellings: dict[str, str] = {}
    twins = [
        f"{first!r} and {name!r}"
        for name in dataset.classes
        if (first := spellings.setdefault(plain_name(name), name)) != name
    ]
    if twins:
        yield (
            "These are kept as separate classes, though their names differ only in spelling: "
            f"{', '.join(twins[:_SHOWN_CLASSES])}. If they are one class, spell them alike."
        )
    stems: dict[str, Path] = {}
    pairs = [
        (other, path)
        for path in dataset.paths
        if (other := stems.setdefault(_stem(path), path)) is not path
    ]
    if pairs:
        yield (
            f"Some files share a stem, such as {pairs[0][0]} and {pairs[0][1].name} "
            f"({len(pairs):,} in all), and each is read as a photo. If they are masks or copies, "
            "leave them out, as with --exclude '*.png'."
        )


def plain_name(name: str) -> str:
    """Return a class's name without its case, its spacing or a number's padding."""
    return _SPELLING.sub("", unicodedata.normalize("NFKC", name).casefold())


def _stem(path: Path) -> str:
    return _MASK_ENDING.sub("", str(path).removesuffix(path.suffix))


def unlabelled_images(path: Path, reader: Reader) -> Iterable[Path]:
    """Return the images of a folder tree, or of a dataset's CSV, whose labels are ignored."""
    reader = reader.without_labels()
    if path.is_file() and not is_image(path):
        return load_dataset(path, None, reader).paths
    return images_under([path], reader)
