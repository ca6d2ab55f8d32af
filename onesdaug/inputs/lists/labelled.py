"""Reading a list of image files and their labels, as CSV, JSON or JSON Lines, and writing one."""

from __future__ import annotations

import csv
import io
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onesdaug.errors import InputError
from onesdaug.inputs.labels import (
    Classes,
    as_written,
    class_key,
    is_bracketed,
    is_no_label,
    labels_in,
    may_be_missing,
    several_in_one,
    tidy,
)
from onesdaug.inputs.lists.columns import EXACT_HEADING, LabelledList
from onesdaug.inputs.lists.files import FileFinder
from onesdaug.inputs.lists.rows import read_list
from onesdaug.inputs.reader import PassedOver, Reader
from onesdaug.inputs.video.clips import file_of
from onesdaug.text import class_name, csv_text, printable

_SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
_PACKED = ".tar .gz .tgz .bz2 .xz .zst .7z .rar .pkl .pickle .parquet .npz .h5".split()
_Row = tuple[int, str, str]
"""A line number, a file's name and its label."""


class ListedImages(NamedTuple):
    """What a list says."""

    classes: Classes
    """The images by label, which may be blank."""
    source: str
    """Words on which columns gave the labels."""
    exact: set[str]
    """The labels that it marks as classes just as they are written."""


def as_csv(examples: Iterable[tuple[str, str]]) -> str:
    """Return a list of these paths and labels that reads back as the same examples.

    It gets a third column only if a label would be taken for none, for several or for another.
    """
    rows = sorted((printable(path), tidy(label)) for path, label in examples)
    labels = {label for _, label in rows}
    keys = Counter(map(class_key, labels))
    exact = several_in_one(labels) | {
        one
        for one in labels
        if is_no_label(one) or may_be_missing(one) or is_bracketed(one) or keys[class_key(one)] > 1
    }
    writer, width = csv.writer(text := io.StringIO(), lineterminator="\n"), 3 if exact else 2
    writer.writerow(["filename", "label", EXACT_HEADING][:width])
    for path, label in rows:
        writer.writerow([csv_text(path), csv_text(label), "true" * (label in exact)][:width])
    return text.getvalue()


def read_labelled_list(
    path: Path, images: Path | None, reader: Reader, passed: PassedOver
) -> ListedImages:
    """Read a list, and find the file of each row."""
    _refuse_other_files(path)
    finder = FileFinder(path, images)
    found = read_list(path, finder.is_file)
    if not found.rows:
        raise InputError(f"{path} lists no images. Give it a row of filename,label for each.")
    table, rows = LabelledList(found, reader), []
    for column in table.unused():
        passed.add("columns", column)
    for line, name, label in table.examples():
        if reader.takes(file_of(name)):
            rows.append((line, name, label))
        else:
            passed.add("images left out by --include or --exclude", name)
    if not rows:
        raise InputError(f"{path} lists no images{reader.among}. Change the patterns.")
    exact = set(map(tidy, table.exact_labels()))
    if not reader.exact_labels:
        rows = _with_one_label(path, rows, exact)
    # All files come from one folder: that in which the most of the first found path matches.
    root, dropped = None, 0
    for _, *row in rows[:100]:
        if matches := {r: one for r in finder.roots if (one := finder.find(r, *row)).files}:
            root, (_, dropped) = min(matches.items(), key=lambda pair: pair[1].dropped)
            break
    classes: Classes = defaultdict(list)
    lines: dict[Path, int] = {}
    has_regions = not reader.regions and "region" in map(str.lower, found.header)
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
                + " If the rows are its regions, give --regions." * has_regions
            )
        classes[class_name(label)].append(files[0])
    return ListedImages(classes, table.source, exact)


def _with_one_label(path: Path, rows: list[_Row], exact: set[str]) -> list[_Row]:
    """Take each label out of any list that a tool has put it in, and refuse a row with several."""
    cells = {cell: tidy(cell) for cell in {cell for _, _, cell in rows}}
    all_bracketed = all(is_bracketed(text) for text in cells.values() if not is_no_label(text))
    labels, unread = {}, set()
    for cell, text in cells.items():
        try:
            labels[cell] = [text] if text in exact else labels_in(text, all_bracketed=all_bracketed)
        except (ValueError, SyntaxError):
            unread.add(cell)
    _refuse(path, rows, unread, "has a structure in the place of a label")
    missing = {cell for cell, text in cells.items() if may_be_missing(text) and text not in exact}
    _refuse(path, rows, missing, "has a missing value in the place of a label")
    single = {cell: "".join(own) for cell, own in labels.items() if len(own) < 2}
    joined = several_in_one(set(single.values())) - exact
    # A tool that writes lists would have listed the parts of a label that was several.
    several = {cell for cell in cells if cell not in single or cells[cell] in joined}
    _refuse(path, rows, several, "gives an image several classes")
    return [(line, name, single[cell]) for line, name, cell in rows]


def _refuse(path: Path, rows: list[_Row], cells: set[str], fault: str) -> None:
    if found := [f"line {line} ({label!r})" for line, _, label in rows if label in cells]:
        more = f" and {len(found) - 5:,} more" * (len(found) > 5)
        raise InputError(
            f"{path} {fault} on {', '.join(found[:5])}{more}. Give each image one class, or "
            f"remove those rows. {as_written()}"
        )


def _refuse_other_files(path: Path) -> None:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8, and give that file.")
    if path.suffix.lower() in _PACKED or (path.is_file() and zipfile.is_zipfile(path)):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder of its images.")
