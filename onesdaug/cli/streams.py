"""Printing predictions one at a time, so that none is kept and a reader need not wait."""

from __future__ import annotations

import csv
import io
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from rich.cells import cell_len
from typing_extensions import override

from onesdaug.text import printable

Format = Literal["table", "json", "jsonl", "csv"]
Row = Mapping[str, Any]
_WIDEST_EXAMPLE = 60


class Stream(ABC):
    """A printer of predictions in one output format.

    Nothing is printed before the first prediction, so a run that cannot start prints nothing.
    """

    def __init__(
        self, about: Row, classes: Sequence[str], examples: Sequence[str], top: int | None
    ) -> None:
        self._examples = examples
        self._top = top and min(top, len(classes))
        self._about = about
        self._classes = classes
        self.count = 0

    def write(self, row: Row) -> None:
        """Print one prediction at once, after the header if it is the first."""
        if not self.count:
            self._start()
        self._write(row)
        self.count += 1
        sys.stdout.flush()

    def finish(self, skipped: Sequence[Row]) -> None:  # noqa: B027
        """Print what follows the last prediction. Only JSON has such an ending."""

    def _start(self) -> None:  # noqa: B027
        """Print what precedes the first prediction. JSON Lines has no such header."""

    @abstractmethod
    def _write(self, row: Row) -> None: ...


class _Table(Stream):
    @override
    def _start(self) -> None:
        self._width = _widest([*self._classes, "unknown"])
        self._nearest_width = min(_widest([*self._examples, "nearest"]), _WIDEST_EXAMPLE)
        self._line("label", "score", "distance", "nearest", "image")

    @override
    def _write(self, row: Row) -> None:
        score = "" if row["unknown"] else f"{row['scores'][row['label']]:.2f}"
        self._line(row["label"], score, f"{row['distance']:.3f}", _nearest(row), row["image"])
        for label, other in list(row["scores"].items())[not row["unknown"] : self._top or 0]:
            print(f"  {_padded(label, self._width)}{other:5.2f}")

    def _line(self, label: str, score: str, distance: str, nearest: str, image: str) -> None:
        example = f"{_padded(nearest, self._nearest_width)}  " if self._examples else ""
        print(
            f"{_padded(label, self._width)}  {score:>5}  {distance:>8}  {example}{printable(image)}"
        )


def _widest(texts: Iterable[str]) -> int:
    return max(cell_len(printable(text)) for text in texts)


def _padded(text: str, width: int) -> str:
    return printable(text) + " " * (width - cell_len(printable(text)))


def _nearest(row: Row) -> str:
    return "{label}/{name}".format(**row["nearest"]) if row["nearest"] else ""


class _Json(Stream):
    @override
    def _start(self) -> None:
        print(json.dumps({**self._about, "accuracy": None})[:-1] + ', "predictions": [', end="")

    @override
    def _write(self, row: Row) -> None:
        print(",\n" if self.count else "\n", json.dumps(row, allow_nan=False), end="")

    @override
    def finish(self, skipped: Sequence[Row]) -> None:
        print(f'\n], "skipped": {json.dumps(skipped)}}}')


class _JsonLines(Stream):
    @override
    def _write(self, row: Row) -> None:
        print(json.dumps({**row, "backend": self._about["backend"]}, allow_nan=False))


class _Csv(Stream):
    @override
    def _start(self) -> None:
        # A program will read the names, so they must not depend on the system's code page.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        scores = [f"score:{name}" for name in self._classes]
        if self._top:  # Without it, the columns are those that released programs count on.
            ranks = range(1, self._top + 1)
            scores = ["nearest", *(f"{kind}_{n}" for n in ranks for kind in ("label", "score"))]
        self._line(["image", "label", "distance", "views", "backend", *scores])

    @override
    def _write(self, row: Row) -> None:
        cells = [row[name] for name in ("image", "label", "distance", "views")]
        scores = row["scores"].values()
        if self._top:
            scores = [_nearest(row), *(cell for pair in row["scores"].items() for cell in pair)]
        self._line([*cells, self._about["backend"], *scores])

    def _line(self, cells: Iterable[object]) -> None:
        csv.writer(sys.stdout, lineterminator="\n").writerow(map(_as_text, cells))


def _as_text(cell: object) -> object:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


STREAMS: dict[Format, type[Stream]] = {
    "table": _Table,
    "json": _Json,
    "jsonl": _JsonLines,
    "csv": _Csv,
}
