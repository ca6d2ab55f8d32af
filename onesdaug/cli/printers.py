"""Printing results one at a time, so that none is kept and a reader need not wait."""

from __future__ import annotations

import csv
import io
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from rich.cells import cell_len
from typing_extensions import override

from onesdaug.text import csv_text, printable

if TYPE_CHECKING:
    from onesdaug.classifier import FewShotClassifier
    from onesdaug.fewshot.result import Result

Format = Literal["table", "json", "jsonl", "csv"]
_WIDEST_EXAMPLE = 60


class Printer(ABC):
    """A printer of results in one output format.

    Nothing is printed before the first result, so a run that cannot start prints nothing.
    """

    def __init__(self, classifier: FewShotClassifier, top: int | None) -> None:
        self._about, self._classes = classifier.describe(), classifier.classes
        self._examples = [f"{one.label}/{one.name}" for one in classifier.enrolment.header.examples]
        self._has_regions = bool(classifier.regions)
        self._top = min(top or 0, len(self._classes))
        self.count = 0

    def write(self, result: Result[str]) -> None:
        """Print one result at once, after the header if it is the first."""
        if not self.count:
            self._start()
        self._write(result)
        self.count += 1
        sys.stdout.flush()

    def finish(self, skipped: Sequence[Mapping[str, str]]) -> None:  # noqa: B027
        """Print what follows the last result. Only JSON has such an ending."""

    def _start(self) -> None:  # noqa: B027
        """Print what precedes the first result. JSON Lines has no such header."""

    @abstractmethod
    def _write(self, result: Result[str]) -> None: ...


class _Table(Printer):
    @override
    def _start(self) -> None:
        self._width = _widest([*self._classes, "unknown"])
        self._nearest_width = min(_widest([*self._examples, "nearest"]), _WIDEST_EXAMPLE)
        self._line(
            "label", "score", "distance", "nearest", "image" + ": region" * self._has_regions
        )

    @override
    def _write(self, result: Result[str]) -> None:
        score = "" if result.unknown else f"{result.confidence:.2f}"
        distance = f"{result.distance:.3f}"
        image = f"{result.image}: {result.region}" if result.region else str(result.image)
        self._line(result.label, score, distance, _nearest(result), image)
        for label, other in result.best_scores(self._top)[not result.unknown :]:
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


def _nearest(result: Result[str]) -> str:
    return f"{result.nearest_label}/{result.nearest_name}" if result.nearest_label else ""


class _Json(Printer):
    @override
    def _start(self) -> None:
        print(json.dumps({**self._about, "accuracy": None})[:-1] + ', "predictions": [', end="")

    @override
    def _write(self, result: Result[str]) -> None:
        print(
            ",\n" if self.count else "\n",
            json.dumps(result.document(self._top), allow_nan=False),
            end="",
        )

    @override
    def finish(self, skipped: Sequence[Mapping[str, str]]) -> None:
        print(f'\n], "skipped": {json.dumps(skipped)}}}')


class _JsonLines(Printer):
    @override
    def _write(self, result: Result[str]) -> None:
        line = {**result.document(self._top), "backend": self._about["backend"]}
        print(json.dumps(line, allow_nan=False))


class _Csv(Printer):
    @override
    def _start(self) -> None:
        # A program will read the names, so they must not depend on the system's code page.
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        first = ["image", "label", "distance", "views", "backend"]
        scores = [f"score:{name}" for name in self._classes]
        ranks = [f"{kind}_{n + 1}" for n in range(self._top) for kind in ("label", "score")]
        self._line(
            [*first, *scores, "confidence", "nearest", *ranks, *["region"] * self._has_regions]
        )

    @override
    def _write(self, result: Result[str]) -> None:
        first = [result.image, result.label, result.distance, result.views, self._about["backend"]]
        ranks = [cell for pair in result.best_scores(self._top) for cell in pair]
        last = [result.confidence, _nearest(result), *ranks, *[result.region] * self._has_regions]
        self._line([*first, *result.scores.values(), *last])

    def _line(self, cells: Iterable[object]) -> None:
        csv.writer(sys.stdout, lineterminator="\n").writerow(
            csv_text(printable(cell)) if isinstance(cell, str) else cell for cell in cells
        )


PRINTERS: dict[Format, type[Printer]] = {
    "table": _Table,
    "json": _Json,
    "jsonl": _JsonLines,
    "csv": _Csv,
}
