"""Reading the rows of a CSV of file names and labels, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from itertools import islice
from os.path import splitext
from pathlib import Path

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.folders import SUFFIXES
from onesdaug.text import read_text

_NAME_COLUMNS = ("filename", "file", "file_name", "file name", "image", "path")
_LABEL_COLUMNS = ("label", "class")
_TOP = 20
"""The number of rows at the top in which a header is sought."""
_Row = tuple[int, list[str]]


def read_rows(path: Path) -> list[tuple[int, str, str]]:
    """Return each row's line number, file name and label.

    Other columns, as CUB has, are ignored.
    """
    text = read_text(path, "Give a CSV file, or a folder per class.")
    if text.count("\n") > limits.ROWS:
        raise InputError(f"{path} has over {limits.ROWS:,} lines. Split it.")
    tops = {mark: list(islice(_rows(text[:65536], mark, path), _TOP)) for mark in ",;\t"}
    mark = max(tops, key=lambda mark: sum(len(row) > 1 and _is_table(row) for _, row in tops[mark]))
    start, name, label = _layout([row for _, row in tops[mark]])
    found = []
    for line, row in islice(_rows(text, mark, path), start, None):
        if len(row) <= max(name, label) or not (row[name] and row[label]):
            raise InputError(
                f"{path}, line {line}: a row needs a file name and a label. The columns are "
                "filename,label."
            )
        if len(row[label]) > limits.NAME_LENGTH or "\n" in row[label]:
            raise InputError(
                f"{path}, line {line}: a label is one line of at most {limits.NAME_LENGTH} "
                "characters. Look for a quotation mark that is not closed."
            )
        found.append((line, row[name], row[label]))
    return found


def _rows(text: str, mark: str, path: Path) -> Iterator[_Row]:
    """Yield the line number and stripped cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: this is not CSV ({error}). Save it as CSV in UTF-8."
        ) from error


def _names_an_image(row: list[str]) -> bool:
    return any(splitext(cell)[1].lower() in SUFFIXES for cell in row)


def _is_header(row: list[str]) -> bool:
    known = {cell.lower() for cell in row} & {*_NAME_COLUMNS, *_LABEL_COLUMNS}
    return bool(known) and sum(map(bool, row)) > 1 and not _names_an_image(row)


def _is_table(row: list[str]) -> bool:
    return _names_an_image(row) or _is_header(row)


def _layout(top: list[list[str]]) -> tuple[int, int, int]:
    """Return the index of the first data row, and the columns of the file name and the label."""
    first = next((number for number, row in enumerate(top) if _is_table(row)), len(top))
    if first < len(top) and _is_header(top[first]):
        header = [cell.lower() for cell in top[first]]
        name = next((header.index(n) for n in _NAME_COLUMNS if n in header), None)
        label = next((header.index(n) for n in _LABEL_COLUMNS if n in header), int(name == 0))
        return first + 1, int(label == 0) if name is None else name, label
    # Skip any title rows, and at most one more, which is taken for a header with unknown names.
    titles = next((n for n, row in enumerate(top) if sum(map(bool, row)) > 1), len(top))
    return min(first, titles + 1), 0, 1
