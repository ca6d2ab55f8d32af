"""Choosing the columns of a list that hold the file and the label, without guessing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.folders.classes import is_split_name
from onesdaug.inputs.images.region import Region, part_name
from onesdaug.inputs.lists.rows import FILE_HEADINGS, LABEL_HEADINGS, ImageList
from onesdaug.inputs.reader import Reader
from onesdaug.text import class_name

_NO_LABELS = re.compile(r"split|set|subset|fold|usage|is_valid|width|height")
_ROW_NUMBERS = re.compile(r"|(image[ _]?)?id|idx|index|no\.?|#|unnamed: \d+")
EXACT_HEADING = "exact_label"
"""The column that marks the labels which are classes just as they are written."""
_ANSWERS = ["image", "label", "distance", "views", "backend"]
"""The first headings of the CSV that `classify` prints."""
_HOT = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}


class LabelledList:
    """A list of images, with its file column and its label column or one-hot columns chosen."""

    def __init__(self, found: ImageList, reader: Reader) -> None:
        self._list, self._path = found, found.path
        self._headings = [heading.lower() for heading in found.header]
        self._width = max(len(found.header), *(len(row) for _, row in found.rows))
        self._file = self._given("--file-column", reader.file_column, self._width)
        if self._file < 0:
            self._file = self._file_column()
        self._regions = {name.casefold(): edges for name, edges in reader.regions.items()}
        has_regions = self._regions and "region" in self._headings
        self._region = self._headings.index("region") if has_regions else None
        self._labels = [self._given("--label-column", reader.label_column, self._width)]
        if self._labels[0] < 0:
            self._labels = self._label_columns()
        headings = [re.sub("[ -]", "_", heading) for heading in self._headings]
        self._exact = headings.index(EXACT_HEADING) if EXACT_HEADING in headings else None
        self._has_no_class = (
            headings[: len(_ANSWERS)] == _ANSWERS and "score:unknown" not in headings
        )
        """Whether the label `unknown` is an answer that names no class."""

    @property
    def source(self) -> str:
        """Words that say where the labels came from."""
        if len(self._labels) > 1:
            return f"{len(self._labels)} one-hot columns"
        return f"column {self._name(self._labels[0])}"

    def unused(self) -> list[str]:
        """Return the names of the other columns."""
        used = {self._file, *self._labels, self._exact, self._region}
        return [self._name(column) for column in range(self._width) if column not in used]

    def exact_labels(self) -> set[str]:
        """Return the labels that the list marks as classes, whatever else they look like."""
        rows = self._list.rows if self._exact is not None else []
        return {
            self._label(*one) for one in rows if _HOT.get(_cell(one[1], self._exact or 0).lower())
        }

    def examples(self) -> Iterator[tuple[int, str, str]]:
        """Yield each row's line number, file name and label. The label may be blank."""
        for line, row in self._list.rows:
            name, label = _cell(row, self._file), self._label(line, row)
            if not name:
                raise InputError(
                    f"{self._path}, line {line}: a row needs a file name. The columns are "
                    "filename,label."
                )
            if len(label) > limits.NAME_LENGTH or "\n" in label:
                raise InputError(
                    f"{self._path}, line {line}: a label is one line of at most "
                    f"{limits.NAME_LENGTH} characters. Look for an unclosed quotation mark."
                )
            name = part_name(name, self._region_in(line, row))
            yield line, name, "" if self._has_no_class and label == "unknown" else label

    def _region_in(self, line: int, row: list[str]) -> Region | None:
        name = (
            "" if self._region is None else class_name(" ".join(_cell(row, self._region).split()))
        )
        if name and name.casefold() not in self._regions:
            raise InputError(
                f"{self._path}, line {line}: there is no region named {name!r}. Correct it, or "
                "leave the cell empty if the image is a crop."
            )
        return self._regions.get(name.casefold())

    def _label(self, line: int, row: list[str]) -> str:
        if len(self._labels) == 1:
            return _cell(row, self._labels[0])
        hot = [self._list.header[n] for n in self._labels if _HOT[_cell(row, n).lower()]]
        if len(hot) > 1:
            raise InputError(
                f"{self._path}, line {line}: {_cell(row, self._file)!r} has a 1 for "
                f"{' and '.join(hot)}, and may have only one. Correct or remove the "
                "row. If the columns are not one-hot, choose one with --label-column."
            )
        return "".join(hot)

    def _given(self, flag: str, choice: str | None, width: int) -> int:
        """Return the column that an option names or numbers, or -1 if it was not given."""
        if choice is None:
            return -1
        if self._headings.count(choice.lower()) == 1:
            return self._headings.index(choice.lower())
        if choice.isdecimal() and 1 <= int(choice) <= width:
            return int(choice) - 1
        raise self._unclear(f"has no single column {choice!r}", range(width), flag)

    def _file_column(self) -> int:
        columns = self._list.file_columns
        for heading in FILE_HEADINGS:
            named = [n for n, one in enumerate(self._headings) if one == heading]
            if len(named) == 1 and (not columns or named[0] in columns):
                return named[0]
        if len(columns) > 1:
            raise self._unclear("names images in several columns", columns, "--file-column")
        # With no image in sight, the error to come names the file that is missing.
        return columns[0] if columns else int(_cell(self._headings, 0) in LABEL_HEADINGS)

    def _label_columns(self) -> list[int]:
        header = self._headings
        taken = self._file, self._region
        others = [n for n in range(self._width) if n not in taken and self._values(n)]
        for heading in LABEL_HEADINGS:
            named = [n for n, one in enumerate(header) if one == heading and n != self._file]
            if len(named) > 1:
                raise self._unclear(f"has {len(named)} columns {heading!r}", named)
            if named and named[0] < len(header) - 1:  # CUB's rows go on past its header.
                return named
            if named:
                self._check_widths(len(header))
                return named
        self._check_widths(
            len(header) or min((len(r) for _, r in self._list.rows if len(r) > 1), default=1)
        )
        likely = [n for n in others if not self._is_no_label(n, only=len(others) == 1)]
        if len(likely) == 1 or not others:
            return likely or [self._file + 1]
        if header and likely and all(self._values(n) <= _HOT.keys() for n in likely):
            return likely
        raise self._unclear("does not say which column is the label", others)

    def _is_no_label(self, column: int, *, only: bool) -> bool:
        """Return whether a column gives files, splits, sizes or the rows' own numbers."""
        values, heading = self._values(column), _cell(self._headings, column)
        if column in self._list.file_columns or heading in FILE_HEADINGS:
            return True
        if len(values) > 1 and all(map(is_split_name, values)):
            return True
        if _NO_LABELS.fullmatch(heading) and not values <= _HOT.keys():
            return True
        distinct = len(values) == len(self._list.rows) > 1
        if heading:
            return distinct and bool(_ROW_NUMBERS.fullmatch(heading)) and not values <= _HOT.keys()
        leads = column < self._file and not (only and len(values) < 3)
        return distinct and leads and all(value.isdigit() for value in values)

    def _check_widths(self, width: int) -> None:
        """Refuse a row with more cells than the rest, as an unquoted comma in a label gives."""
        for line, row in self._list.rows:
            if len(row) > width > 1:
                raise InputError(
                    f"{self._path}, line {line}: this row has {len(row)} cells, and {width} were "
                    "expected. Put quotation marks round a name or a label that holds the "
                    "separator. To ignore the extra cells, give --label-column."
                )

    def _values(self, column: int) -> set[str]:
        return {_cell(row, column).lower() for _, row in self._list.rows} - {""}

    def _name(self, column: int) -> str:
        heading = _cell(self._list.header, column)
        return repr(heading) if heading else str(column + 1)

    def _unclear(
        self, fault: str, columns: Sequence[int], flag: str = "--label-column"
    ) -> InputError:
        first = self._list.rows[0][1]
        listed = ", ".join(
            f"{self._name(n)} (such as {_cell(first, n)[:40]!r})" for n in columns[:12]
        )
        return InputError(
            f"{self._path} {fault}. Choose with {flag}, by name or number, among: {listed}."
        )


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""
