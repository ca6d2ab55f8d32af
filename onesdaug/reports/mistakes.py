"""The page of `eval --report`: the figures, and each mistake beside its nearest example."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import caveat
from onesdaug.classifier.enrolment_file import EnrolledExample, EnrolmentHeader, image_id
from onesdaug.errors import InputError
from onesdaug.evaluation.fixed_set import Outcome, SetFigures
from onesdaug.evaluation.per_class import ClassesTest
from onesdaug.fewshot.result import Result
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import cut_to
from onesdaug.inputs.images.resizing import fit
from onesdaug.inputs.reader import DEFAULT_READER
from onesdaug.reports import classes_page
from onesdaug.reports.html import Thumbnail, write_page
from onesdaug.text import storable

MOST_PICTURED = 1000
MATRIX_CLASSES = 120
_SIDE, _QUALITY = 128, 70
_PICTURE_BYTES, _TEXT_BYTES = 12_000_000, 3_000_000


@dataclass(frozen=True)
class _Card:
    outcome: Outcome
    picture: Thumbnail
    example: Thumbnail | None


class MistakesReport:
    """Collects the mistakes of a test. It keeps pictures of the most confident ones only."""

    def __init__(self, header: EnrolmentHeader, examples: Dataset | None) -> None:
        self._header = header
        self._moved = examples and examples.spelt_like({entry.label for entry in header.examples})
        self._mistakes: list[Outcome] = []
        self._pictured: list[tuple[float, int, Image.Image]] = []

    def add(self, outcome: Outcome, pixels: np.ndarray) -> None:
        """Record a mistake, with the square picture that the encoder saw."""
        rank, full = (
            (outcome[1].best_score, -len(self._mistakes)),
            len(self._pictured) == MOST_PICTURED,
        )
        self._mistakes.append(outcome)
        if not full or rank > self._pictured[0][:2]:
            keep = heapq.heapreplace if full else heapq.heappush
            keep(self._pictured, (*rank, _small(pixels)))

    def write(self, path: Path, tested: ClassesTest, bundle: Bundle) -> list[str]:
        """Write the page, and return a warning if some examples' files were not found."""
        progress.update("writing the report")
        figures = tested.figures
        cards = list(self._cards(bundle))
        rest = sorted(self._mistakes, key=lambda one: -one[1].best_score)[len(cards) :]
        sizes = np.cumsum([_row_bytes(*one) for one in rest])
        lost = {card.outcome[1].nearest_row for card in cards if not card.example} - {None}
        notes = [
            f"The report lacks the pictures of {len(lost):,} examples, whose files were not found. "
            "Give their folder or CSV as --examples."
        ] * bool(lost)
        write_page(
            path,
            "mistakes.html",
            DEFAULT_READER,
            figures=figures,
            summary=classes_page.summary(figures, tested.about, tested.fit),
            warnings=[*tested.warnings, *notes, *filter(None, [caveat(bundle.manifest)])],
            tables=classes_page.tables(figures),
            matrix=_matrix(figures),
            mistakes=len(self._mistakes),
            cards=cards,
            file_name=lambda image: Path(image).name,
            listed=rest[: int(np.sum(sizes <= _TEXT_BYTES))],
        )
        return notes

    def _cards(self, bundle: Bundle) -> Iterator[_Card]:
        examples, size = dict[int, Thumbnail | None](), 0
        for _, place, image in sorted(self._pictured, reverse=True):
            outcome, example = self._mistakes[-place], None
            if (row := outcome[1].nearest_row) is not None:
                if row not in examples:
                    examples[row] = self._example(self._header.examples[row], bundle)
                example = examples[row]
            card = _Card(outcome, Thumbnail.of(image, _QUALITY), example)
            size += len(card.picture.uri) + len(example.uri if example else "") + 1000
            if size > _PICTURE_BYTES:
                return
            yield card

    def _example(self, entry: EnrolledExample, bundle: Bundle) -> Thumbnail | None:
        """Find an example's file by its name. A file with other pixels is never shown for it."""
        given = self._moved.classes.get(entry.label, []) if self._moved else []
        paths = [path for path in given if storable(path.name) == entry.name]
        paths += [Path(folder, entry.name) for folder in self._header.folders.get(entry.label, ())]
        depth, region = self._header.bit_depth, self._header.region
        for path in paths:
            with suppress(InputError):
                if image_id(image := load_image(path, depth)) == entry.id:
                    if self._header.region_to_decode:
                        image = load_image(path, depth, region=region)
                    else:
                        image = cut_to(image, region)
                    return Thumbnail.of(_small(fit(image, bundle.preprocessing)), _QUALITY)
        return None


def _row_bytes(truth: str, one: Result[str]) -> int:
    cells = (one.image, truth, one.best_label, one.nearest_label, one.nearest_name)
    return 50 + len(storable(escape("".join(filter(None, cells)))).encode())


def _small(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return image


def _matrix(figures: SetFigures) -> dict[str, object]:
    """Return the classes to draw, which are the most confused if they are many, and the cells."""
    involved = Counter(dict.fromkeys(figures.per_class, 0))
    for one in figures.confusions:
        involved.update({one.true_label: one.count, one.label: one.count})
    shown = {name for name, _ in involved.most_common(MATRIX_CLASSES)}
    places = {name: n for n, name in enumerate(name for name in figures.per_class if name in shown)}
    counts = {(one.true_label, one.label): one.count for one in figures.confusions}
    for name, own in figures.per_class.items():
        counts[name, name] = round(own.images * (own.recall or 0) / 100)
    cells = [
        (places[truth], places[label], count, count / figures.per_class[truth].images)
        for (truth, label), count in counts.items()
        if count and truth in places and label in places
    ]
    return {"classes": list(places), "cells": cells}
