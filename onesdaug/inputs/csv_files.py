"""Finding the image files that a CSV names, and grouping them by its labels."""

from __future__ import annotations

import os
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.class_folders import Classes
from onesdaug.inputs.csv_columns import LabelledList
from onesdaug.inputs.csv_rows import read_list
from onesdaug.inputs.folders import images_in
from onesdaug.inputs.passed_over import PassedOver
from onesdaug.inputs.reader import Reader
from onesdaug.text import class_name

_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_PACKED = ".tar .gz .tgz .bz2 .xz .zst .7z .rar .pkl .pickle .parquet .npz .h5".split()


def read_csv(
    path: Path, images: Path | None, reader: Reader, passed: PassedOver
) -> tuple[Classes, str]:
    """Return the listed images by class, and words that say which columns gave the labels."""
    _refuse_other_files(path)
    finder = _Finder(path, images)
    found = read_list(path, finder.is_file)
    if not found.rows:
        raise InputError(f"{path} lists no images. Give it a row of filename,label for each.")
    table, rows = LabelledList(found, reader), []
    for column in table.unused():
        passed.add("columns", column)
    for line, name, label in table.examples():
        if reader.takes(name):
            rows.append((line, name, label))
        else:
            passed.add("images left out by --include or --exclude", name)
    if not rows:
        raise InputError(f"{path} lists no images{reader.among}. Change the patterns.")
    # All files come from one folder: that of the first one that is found.
    root = next((r for _, *row in rows[:100] for r in finder.roots if finder.find(r, *row)), None)
    classes: Classes = defaultdict(list)
    lines: dict[Path, int] = {}
    for line, name, label in rows:
        files = finder.find(root, name, label) if root else []
        if not files:
            places = " or ".join(map(str, [root] if root else finder.roots))
            raise InputError(
                f"{path}, line {line}: {name!r} is not in {places}. Correct the name, or give "
                "the images' folder with --images."
            )
        if len(files) > 1:
            raise InputError(
                f"{path}, line {line}: {name!r} could be {files[0]} or {files[1]}. Add the "
                "extension to the name."
            )
        if lines.setdefault(files[0], line) != line:
            raise InputError(
                f"{path} names {name!r} on lines {lines[files[0]]} and {line}. Keep one."
            )
        classes[class_name(label)].append(files[0])
    return classes, table.source


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8, and give that file.")
    if path.suffix.lower() in _PACKED or (path.is_file() and zipfile.is_zipfile(path)):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder of its images.")


class _Finder:
    def __init__(self, path: Path, images: Path | None) -> None:
        beside = path.parent
        usual = [beside / "images", beside / ".." / "images", beside / path.stem, beside]
        self.roots = [images] if images else [root for root in usual if os.path.isdir(root)]
        self._by_stem = cache(_by_stem)

    def is_file(self, cell: str, row: Sequence[str]) -> bool:
        """Return whether a cell names a file, with any cell of its row as the class's folder."""
        labels = row[:8]
        return bool(cell) and any(self.find(r, cell, one) for r in self.roots for one in labels)

    def find(self, root: Path, name: str, label: str) -> list[Path]:
        """Return the file of that name, or else the images that differ by an added extension."""
        typed = name.replace("\\", "/")
        accents = (root / unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))
        places = chain((root / name, root / label / name), accents)
        if exact := next(filter(os.path.isfile, places), None):
            return [exact]
        bare = (root / typed, root / label / typed)
        return next(filter(None, (self._by_stem(p.parent).get(p.name) for p in bare)), [])


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for image in images_in(folder) if os.path.isdir(folder) else []:
        found[image.stem].append(image)
    return found
