"""Reading a labelled set of images: a folder per class, or a CSV of file names and labels."""

from __future__ import annotations

import codecs
import csv
import io
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from onesdaug.errors import InputError
from onesdaug.runtime.folders import SUFFIXES, images_in, subfolders
from onesdaug.text import class_name

Classes = dict[str, list[Path]]
_NAME_COLUMNS = ("filename", "file", "file_name", "image", "path")
_LABEL_COLUMNS = ("label", "class")


@dataclass(frozen=True)
class Dataset:
    """Images are numbered class by class, and both are in the order of their names."""

    origin: Path
    classes: Classes

    @cached_property
    def paths(self) -> list[Path]:
        return [path for paths in self.classes.values() for path in paths]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([len(paths) for paths in self.classes.values()])

    @cached_property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def first(self, per_class: int | None) -> Dataset:
        return Dataset(self.origin, {n: paths[:per_class] for n, paths in self.classes.items()})


def load_dataset(path: Path, images: Path | None = None) -> Dataset:
    """`images` is the folder of a CSV's files, where it is not in one of the usual places."""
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
    """A split such as `train`, in a folder that holds several."""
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
        raise InputError(f"Two folders in {folder} spell one name in two ways. Merge them.")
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
    rows = _rows(path)
    if not rows:
        raise InputError(f"{path} lists no images. Give it a row of filename,label for each.")
    beside = path.parent
    usual = [beside / "images", beside / ".." / "images", beside / path.stem, beside]
    roots = [images] if images else [root for root in usual if root.is_dir()]

    def find(root: Path, name: str, label: str) -> Path | None:
        places = (root / name, root / label / name, root / name.replace("\\", "/"))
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


def _rows(path: Path) -> list[tuple[int, str, str]]:
    """Line number, file name and label. Other columns, which CUB's files have, are ignored."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        table = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{path} is not a CSV file in UTF-8 ({error}). Save it as one, or give a folder."
        ) from error
    table = [(line, row) for line, row in table if any(row)]
    header = [cell.lower() for cell in table[0][1]] if table else []
    if header and Path(header[0]).suffix not in SUFFIXES:
        table = table[1:]
    name = next((header.index(n) for n in _NAME_COLUMNS if n in header), 0)
    label = next((header.index(n) for n in _LABEL_COLUMNS if n in header), int(name == 0))
    for line, row in table:
        if name == label or len(row) <= max(name, label) or not (row[name] and row[label]):
            raise InputError(
                f"{path}, line {line}: a row needs a file name and a label. The columns are "
                "filename,label."
            )
    return [(line, row[name], row[label]) for line, row in table]
