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


class Stream(ABC):
    """A printer of predictions in one output format.

    Nothing is printed before the first prediction, so a run that cannot start prints nothing.
    """

    def __init__(self, about: Row, classes: Sequence[str]) -> None:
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
        self._width = max(cell_len(printable(name)) for name in [*self._classes, "unknown"])
        self._line("label", "score", "distance", "image")

    @override
    def _write(self, row: Row) -> None:
        score = "" if row["unknown"] else f"{row['scores'][row['label']]:.2f}"
        self._line(printable(row["label"]), score, f"{row['distance']:.3f}", row["image"])

    def _line(self, label: str, score: str, distance: str, image: str) -> None:
        padding = " " * (self._width - cell_len(label))
        print(f"{label}{padding}  {score:>5}  {distance:>8}  {printable(image)}")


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
        scores = (f"score:{name}" for name in self._classes)
        self._line(["image", "label", "distance", "views", "backend", *scores])

    @override
    def _write(self, row: Row) -> None:
        cells = [row[name] for name in ("image", "label", "distance", "views")]
        self._line([*cells, self._about["backend"], *row["scores"].values()])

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
