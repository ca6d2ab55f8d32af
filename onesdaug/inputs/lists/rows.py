"""Cutting a list of images into a header and rows, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.lists.files import names_an_image
from onesdaug.text import from_csv_text, parse_json, read_text

FILE_HEADINGS = ("filename", "file", "file_name", "file name", "image", "path")
LABEL_HEADINGS = ("label", "class")
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"\]])')
_RECORDS = 'Give flat records such as {"file_name": "1.jpg", "label": "coat"}, or a CSV file.'
_TOP = 20
"""The number of rows at the top in which the header and the first image are sought."""
Row = tuple[int, list[str]]
"""A line number, and the stripped cells of that line up to the last that is not empty."""
IsFile = Callable[[str, Sequence[str]], bool]
"""Says whether a cell names a file that exists, given the whole of its row."""


@dataclass(frozen=True)
class ImageList:
    """The cells of a CSV, of JSON records, or of a list that is separated by spaces."""

    path: Path
    header: list[str]
    """Empty if there is none."""
    rows: list[Row]
    file_columns: list[int]
    """The columns that name images, counted from 0."""
    spaced: bool


def read_list(path: Path, is_file: IsFile) -> ImageList:
    """Read a list's rows, and find its separator, its header and the columns that name images."""
    text = read_text(path, "Give a CSV file, or a folder per class.")
    if text.count("\n") > limits.ROWS:
        raise InputError(f"{path} has over {limits.ROWS:,} lines. Split it.")
    if _JSON.match(text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _of_records(text, path, is_file)
    tops = {mark: list(islice(rows_of(text[:65536], mark, path), _TOP)) for mark in ",;\t| "}

    def score(mark: str, names_image: IsFile) -> int:
        return sum(
            len(row) > 1 and any(names_image(cell, row) for cell in row) for _, row in tops[mark]
        )

    # Names with no extension can only be told from other cells by looking for their files.
    names_image = _has_suffix if any(score(mark, _has_suffix) for mark in tops) else is_file
    mark = max(",;\t|", key=lambda mark: (score(mark, names_image), score(mark, _any_cell)))
    if not score(mark, names_image) and score(" ", names_image):
        mark = " "
    top = [row for _, row in tops[mark]]
    columns = sorted({n for row in top for n, cell in enumerate(row) if names_image(cell, row)})
    header, start = _header(top, [any(names_image(cell, row) for cell in row) for row in top])
    rows = list(islice(rows_of(text, mark, path), start, None))
    if mark == " " and columns[0] == 0:
        rows, columns = _rejoined(rows, header), [0]
    return ImageList(path, header, rows, columns, mark == " ")


def _of_records(text: str, path: Path, is_file: IsFile) -> ImageList:
    """Read an array of records, or one on each line. Their keys are the header."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and lines[0][1].lstrip()[:1] + lines[0][1].rstrip()[-1:] == "{}":
        records = [(n, parse_json(line, f"{path}, line {n}", _RECORDS)) for n, line in lines]
    else:
        whole = parse_json(text, path, _RECORDS)
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    for number, record in records:
        if not (isinstance(record, dict) and _is_flat(record, has_lists=len(records) > 1)):
            raise InputError(f"{path} is JSON, and its record {number} is not flat. {_RECORDS}")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) > limits.CLASSES or len(header) * len(records) > 10 * limits.JSON_VALUES:
        raise InputError(f"{path} is JSON whose records have too many keys. {_RECORDS}")
    rows = [(number, [_as_cell(record.get(key)) for key in header]) for number, record in records]
    top = [row for _, row in rows[:_TOP]]
    names_image = _has_suffix if any(_has_suffix(cell) for row in top for cell in row) else is_file
    columns = sorted({n for row in top for n, cell in enumerate(row) if names_image(cell, row)})
    if records and not (columns or {key.lower() for key in header} & {*FILE_HEADINGS}):
        raise InputError(f"{path} is JSON, and no value in it names an image. {_RECORDS}")
    return ImageList(path, header, rows, columns, spaced=False)


def _is_flat(record: dict[str, object], *, has_lists: bool) -> bool:
    """Return whether a record has only plain values. With `has_lists`, they may be in lists."""
    lists = [one if has_lists and isinstance(one, list) else [one] for one in record.values()]
    return not any(isinstance(item, list | dict) for items in lists for item in items)


def _as_cell(value: object) -> str:
    if isinstance(value, list):
        return json.dumps([_as_cell(item) for item in value], ensure_ascii=False)
    return "" if value is None else str(value).strip()


def rows_of(text: str, mark: str, path: Path) -> Iterator[Row]:
    """Yield each row that is not empty, of cells that are separated by `mark`."""
    lines = io.StringIO(text.replace("\t", " ") if mark == " " else text)
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    try:
        for row in reader:
            cells = [from_csv_text(cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: this is not CSV ({error}). Save it as CSV in UTF-8."
        ) from error


def _has_suffix(cell: str, row: Sequence[str] = ()) -> bool:
    return names_an_image(cell)


def _any_cell(cell: str, row: Sequence[str]) -> bool:
    return True


def _header(top: list[list[str]], has_image: list[bool]) -> tuple[list[str], int]:
    """Return the header, if there is one, and the index of the first row of data."""
    first = has_image.index(True) if any(has_image) else len(top)
    above = [number for number in range(first) if sum(map(bool, top[number])) > 1]
    for number in above:
        if {cell.lower() for cell in top[number]} & {*FILE_HEADINGS, *LABEL_HEADINGS}:
            return top[number], number + 1
    if first == len(top):  # No image is in sight, so the first row's error will name its file.
        return [], above[0] if above else 0
    if not above:
        return [], first
    # A row that shares a cell with the data is an example whose file is missing, and no header.
    cells = {(n, cell.lower()) for row in top[first:] for n, cell in enumerate(row) if cell}
    for number in above:
        numbered = top[number] == [str(n) for n in range(len(top[number]))]  # As pandas writes.
        if not numbered and cells.intersection(enumerate(map(str.lower, top[number]))):
            return [], number
    return top[above[-1]], above[-1] + 1


def _rejoined(rows: list[Row], header: list[str]) -> list[Row]:
    """Put back the spaces inside the file names of a spaced list, and inside its labels.

    The words after a name are columns if every row has as many, or if they are all numbers.
    """
    named = []
    for line, words in rows:
        end = next((number + 1 for number, word in enumerate(words) if _has_suffix(word)), 1)
        named.append((line, [" ".join(words[:end]), *words[end:]]))
    ragged = len({len(row) for _, row in named}) > 1 and len(header) <= 2
    if not ragged or all(word.isdigit() for _, row in named for word in row[1:]):
        return named
    return [(line, [row[0], " ".join(row[1:])]) for line, row in named]
