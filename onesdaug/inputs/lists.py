"""Reading a list of image files and their labels, whether it is CSV, JSON or JSON Lines."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.labels import AS_WRITTEN, Classes, several_in_one
from onesdaug.inputs.list_columns import LabelledList
from onesdaug.inputs.list_rows import read_list
from onesdaug.inputs.listed_files import FileFinder
from onesdaug.inputs.passed_over import PassedOver
from onesdaug.inputs.reader import Reader
from onesdaug.text import class_name

_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_PACKED = ".tar .gz .tgz .bz2 .xz .zst .7z .rar .pkl .pickle .parquet .npz .h5".split()


def read_labelled_list(
    path: Path, images: Path | None, reader: Reader, passed: PassedOver
) -> tuple[Classes, str]:
    """Return the listed images by label, which may be blank, and words on which columns gave it."""
    _refuse_other_files(path)
    finder = FileFinder(path, images)
    found = read_list(path, finder.is_file)
    if not found.rows:
        raise InputError(f"{path} lists no images. Give it a row of filename,label for each.")
    table, rows = LabelledList(found, reader), []
    for column in table.unused():
        passed.add("columns", column)
    for line, name, label in table.examples():
        if reader.takes(name):
            spaced = " ".join(label.replace("\0", " ").split())  # Of any kind, such as no-break.
            rows.append((line, name, label if reader.exact_labels else spaced))
        else:
            passed.add("images left out by --include or --exclude", name)
    if not rows:
        raise InputError(f"{path} lists no images{reader.among}. Change the patterns.")
    if not reader.exact_labels:
        _refuse_several_labels(path, rows)
    # All files come from one folder: that in which the most of the first found path matches.
    root, dropped = None, 0
    for _, *row in rows[:100]:
        if matches := {r: one for r in finder.roots if (one := finder.find(r, *row)).files}:
            root, (_, dropped) = min(matches.items(), key=lambda pair: pair[1].dropped)
            break
    classes: Classes = defaultdict(list)
    lines: dict[Path, int] = {}
    for line, name, label in rows:
        match = finder.find(root, name, label) if root else None
        # Leaving off more folders than for the other rows could find a namesake of a lost file.
        files = match.files if match and match.dropped <= dropped else []
        if not files:
            places = " or ".join(map(str, [root] if root else finder.roots))
            remedy = "check --images" if images else "give the images' folder with --images"
            raise InputError(
                f"{path}, line {line}: {name!r} is not in {places}. Correct the name, or {remedy}."
            )
        if len(files) > 1:
            raise InputError(
                f"{path}, line {line}: {name!r} could be {files[0]} or {files[1]}. Give "
                "its whole name and its folder."
            )
        if lines.setdefault(files[0], line) != line:
            raise InputError(
                f"{path} names {name!r} on lines {lines[files[0]]} and {line}. Keep one."
            )
        classes[class_name(label)].append(files[0])
    return classes, table.source


def _refuse_several_labels(path: Path, rows: list[tuple[int, str, str]]) -> None:
    several = several_in_one({label for _, _, label in rows})
    if found := [f"line {line} ({label!r})" for line, _, label in rows if label in several]:
        more = f" and {len(found) - 5:,} more" * (len(found) > 5)
        raise InputError(
            f"{path} gives an image several classes on {', '.join(found[:5])}{more}. Give each "
            f"image one, or remove those rows. {AS_WRITTEN}"
        )


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8, and give that file.")
    if path.suffix.lower() in _PACKED or (path.is_file() and zipfile.is_zipfile(path)):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder of its images.")
