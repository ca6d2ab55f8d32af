"""Reading a labelled set of images: a folder per class, or a CSV of file names and labels."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from onesdaug.errors import InputError
from onesdaug.inputs.csv_rows import read_rows
from onesdaug.inputs.folders import images_in, subfolders
from onesdaug.text import class_name

Classes = dict[str, list[Path]]


@dataclass(frozen=True)
class Dataset:
    """Image files by class. Images are numbered class by class, and both are sorted by name."""

    origin: Path
    classes: Classes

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

    def first(self, per_class: int | None) -> Dataset:
        """Return a copy with the first `per_class` images of each class, or all if it is None."""
        return Dataset(self.origin, {n: paths[:per_class] for n, paths in self.classes.items()})


def load_dataset(path: Path, images: Path | None = None) -> Dataset:
    """List the images of a folder per class, or of a CSV file, without decoding them.

    `images` is the folder of a CSV's files, where it is not in one of the usual places.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder per class, or a CSV file.")
    if images and (path.is_dir() or not images.is_dir()):
        raise InputError(
            f"--images names the folder of a CSV file's images, and got {images} for {path}. "
            "Correct it or leave it out."
        )
    classes = _read_folders(path) if path.is_dir() else _read_csv(path, images)
    by_name = {
        name: sorted(classes[name], key=lambda file: (file.name, str(file)))
        for name in sorted(classes)
    }
    return Dataset(path, by_name)


def find_split(folder: Path, *names: str) -> Path | None:
    """Return the folder or CSV of the first named split, such as `train`, that `folder` holds."""
    for name in names:
        if (folder / name).is_dir() and not images_in(folder / name):  # Else it is a class.
            return folder / name
        for table in (folder / f"{name}.csv", folder / "split" / f"{name}.csv"):
            if table.is_file():
                return table
    return None


def _read_folders(folder: Path) -> Classes:
    if split := find_split(folder, "test", "val", "train"):
        raise InputError(f"{folder} holds splits, and not classes. Name one, such as {split}.")
    folders = {class_name(entry.name): entry for entry in subfolders(folder)}
    if len(folders) < len(subfolders(folder)):
        raise InputError(
            f"Two folders in {folder} have the same name, with its accents encoded in two ways. "
            "Merge them."
        )
    classes = {name: images_in(entry) for name, entry in folders.items()}
    if not classes:
        raise InputError(
            f"{folder} has no subfolders. Put each class's images in a folder of its own, or give "
            "a CSV file with the columns filename,label."
        )
    for name, paths in classes.items():
        if nested := [inner for inner in subfolders(folders[name]) if images_in(inner)]:
            raise InputError(
                f"{nested[0]} holds images, but only those directly in a class's folder are read. "
                "Move them up, or name the folder that holds the classes."
            )
        if not paths:
            raise InputError(f"The class {folders[name]} has no images. Add some, or remove it.")
    return classes


def _read_csv(path: Path, images: Path | None) -> Classes:
    rows = read_rows(path)
    if not rows:
        raise InputError(f"{path} lists no images. Give it a row of filename,label for each.")
    beside = path.parent
    usual = [beside / "images", beside / ".." / "images", beside / path.stem, beside]
    roots = [images] if images else [root for root in usual if os.path.isdir(root)]

    def find(root: Path, name: str, label: str) -> Path | None:
        typed = name.replace("\\", "/")
        accents = (root / unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))
        places = chain((root / name, root / label / name), accents)
        return next(filter(os.path.isfile, places), None)

    # All files come from one folder: that of the first one that is found.
    root = next((r for _, *row in rows[:100] for r in roots if find(r, *row)), None)
    classes: Classes = defaultdict(list)
    lines: dict[Path, int] = {}
    for line, name, label in rows:
        file = root and find(root, name, label)
        if file is None:
            places = " or ".join(map(str, [root] if root else roots))
            raise InputError(
                f"{path}, line {line}: {name!r} is not in {places}. Correct the name, or give "
                "the images' folder with --images."
            )
        if lines.setdefault(file, line) != line:
            raise InputError(f"{path} names {name!r} on lines {lines[file]} and {line}. Keep one.")
        classes[class_name(label)].append(file)
    return classes
