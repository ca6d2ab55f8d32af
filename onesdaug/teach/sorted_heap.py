"""The heap as one classifier sorts it: its answers, its questions, and how often it is right."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Literal

import numpy as np
import xxhash

from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.checks import Doubt, review
from onesdaug.fewshot.predictor import Answers
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.fewshot.suggesting import suggest
from onesdaug.teach.heap import Encoded, Heap, HeapImage
from onesdaug.teach.notes import Notes

View = Literal["all", "ask", "check", "unsure", "answer", "examples", "doubts", "skipped"]
ASKED_AT_ONCE = 8
_LEAST_TO_ASK = 16
"""The images that must be read before any is suggested, unless there are no more."""
_ONE_IN, _MOST_DRAWN = 4, 120
"""The random check draws one image in so many, until it has so many."""


@dataclass(frozen=True, eq=False)
class SortedHeap:
    """The heap at one moment. It is immutable, so threads may share it."""

    heap: Heap
    classifier: FewShotClassifier
    notes: Notes
    seed: int | None
    """What the random check is drawn by, or None if the heap is no fair sample of anything."""
    encoded: Encoded | None = None
    count: int = 0
    """How many images had been encoded."""
    is_finished: bool = False
    """Whether those are all."""
    can_ask: bool = False
    """Whether enough have been read to choose among, counting those that are copies."""

    def refreshed(self) -> SortedHeap:
        """Return it with the images that have come or gone since."""
        is_finished, encoded = self.heap.snapshot()
        count = len(encoded.rows)
        can_ask = count > 0 and (
            is_finished or self.seed is None or self.heap.done >= _LEAST_TO_ASK
        )
        before = self.count, self.is_finished, self.can_ask
        if encoded is self.encoded and (count, is_finished, can_ask) == before:
            return self
        newer = replace(
            self, encoded=encoded, count=count, is_finished=is_finished, can_ask=can_ask
        )
        vars(newer).update({name: v for name, v in vars(self).items() if name == "doubts"})
        return newer

    @cached_property
    def images(self) -> list[HeapImage]:
        """The encoded images, in a random order."""
        return self.encoded.images[: self.count] if self.encoded else []

    @property
    def features(self) -> np.ndarray:
        """(images, 1, width)."""
        assert self.encoded is not None
        return self.encoded.features[: self.count]

    def row_of(self, id: str) -> int | None:
        """Return an image's row, if it has been encoded."""
        row = self.encoded.rows.get(id) if self.encoded else None
        return row if row is not None and row < self.count else None

    @property
    def can_sort(self) -> bool:
        """Whether there are two classes. With one, most of a heap would only be unknown."""
        return len(self.classifier.classes) > 1

    @cached_property
    def answers(self) -> Answers | None:
        """The classifier's answer for each image, once there are two classes."""
        if not (self.count and self.can_sort):
            return None
        return self.classifier.predictor.answers(self.features, self.classifier.threshold)

    @cached_property
    def guesses(self) -> list[str | None]:
        """The key of each image's class, or "unknown", as `classify` would give it."""
        if not (found := self.answers):
            return [None] * self.count
        keys = [*map(self.notes.labels.key_by_name.get, self.classifier.classes), UNKNOWN]
        return [keys[n] for n in np.where(found.unknown, -1, found.best).tolist()]

    @cached_property
    def places(self) -> list[str | None]:
        """The class that each image is sorted into: its label if it has one, else its guess."""
        places, labels = list(self.guesses), self.notes.labels
        for id in (*labels.checks, *labels.examples):
            if (row := self.row_of(id)) is not None:
                places[row] = labels.key_of(id)
        return places

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The examples that look mislabelled, and the classes that are confused."""
        return review(self.classifier.enrolment).doubts

    @cached_property
    def drawn(self) -> dict[str, int]:
        """The rows that are kept for the random check, by id, in the order in which it asks.

        A picture's own pixels decide the draw, before anything is known of it. No such picture is
        suggested, so labelling the hard ones cannot leave the check with only the easy ones.
        """
        labels, seed = self.notes.labels, self.seed
        taught = labels.examples.keys() - labels.checks.keys()
        lots = (
            (xxhash.xxh32_intdigest(image.id.encode(), seed or 0), image.id, row)
            for row, image in enumerate(self.images if seed is not None else ())
            if image.id not in taught
        )
        drawn = islice((lot for lot in lots if lot[0] % _ONE_IN == 0), _MOST_DRAWN)
        return {id: row for _, id, row in sorted(drawn)}

    @cached_property
    def outcomes(self) -> list[tuple[str, bool]]:
        """The class of each picture that counts in the check, and whether its answer is right.

        `unknown` is wrong. So is a picture that became its class's first example.
        """
        labels = self.notes.labels
        in_turn = set(takewhile(labels.ids.__contains__, self.drawn))
        return [
            (check.key, self.guesses[row] == check.key and id not in labels.examples)
            for id, check in labels.checks.items()
            if (check.was_asked or id in in_turn) and (row := self.row_of(id)) is not None
        ]

    @cached_property
    def unchecked(self) -> list[int]:
        """The rows that the check has yet to ask about."""
        closed = self.notes.labels.ids
        return [row for id, row in self.drawn.items() if id not in closed]

    @cached_property
    def open_rows(self) -> np.ndarray:
        """The rows that have no label, were not skipped, and are not kept for the check."""
        closed = [row for id in self.notes.labels.ids if (row := self.row_of(id)) is not None]
        return np.setdiff1d(np.arange(self.count), np.array([*closed, *self.unchecked], int))

    def ids_in(self, view: View, key: str = "") -> list[str]:
        """Return the pictures that a view of the page shows, in its order."""
        labels = self.notes.labels
        if view == "skipped":
            return [id for id in labels.skipped if self.row_of(id) is not None]
        if view == "examples":
            own = [id for id, one in labels.examples.items() if key in (e.key for e in one)]
            checks = [id for id, one in labels.checks.items() if one.key == key]
            return list(dict.fromkeys([*reversed(own), *checks]))
        if view == "doubts":
            odd = {(labels.key_by_name[doubt.classes[0]], doubt.example) for doubt in self.doubts}
            return [id for id, own in labels.examples.items() if odd.intersection(own)]
        return [self.images[row].id for row in self._rows_in(view, key)]

    def _rows_in(self, view: View, key: str) -> list[int]:
        if view == "all":
            return list(range(self.count))
        if view == "ask":
            return self._suggested
        if not self.answers:
            return []
        if view == "check":
            return self.unchecked[:ASKED_AT_ONCE]
        rows = (
            self.open_rows if view == "unsure" else np.flatnonzero([p == key for p in self.places])
        )
        return list(rows[np.argsort(self.answers.confidences[rows], kind="stable")].tolist())

    @cached_property
    def _suggested(self) -> list[int]:
        if not self.can_ask:
            return []
        if not (len(rows := self.open_rows) or self.can_sort):  # A tiny heap must start somehow.
            return self.unchecked[:ASKED_AT_ONCE]
        features = self.features[:, 0]
        skipped = [row for id in self.notes.labels.skipped if (row := self.row_of(id)) is not None]
        seen = np.concatenate([self.classifier.enrolment.features[:, 0], features[skipped]])
        doubts = self.answers.doubts[rows] if self.answers else None
        return [int(rows[n]) for n in suggest(features[rows], seen, ASKED_AT_ONCE, doubts)]
