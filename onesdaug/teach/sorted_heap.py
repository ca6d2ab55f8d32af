"""The heap as one classifier sorts it: its answers, its questions, and how often it is right."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.checks import Doubt, review
from onesdaug.evaluation.intervals import wilson_interval
from onesdaug.fewshot.predictor import Answers
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.fewshot.suggesting import suggest
from onesdaug.inputs.lists.labelled import as_csv
from onesdaug.teach.heap import Encoded, Heap, HeapImage
from onesdaug.teach.labels import Labels

View = Literal["ask", "check", "unsure", "answer", "examples", "doubts", "skipped"]
ASKED_AT_ONCE = 8
_LEAST_TO_ASK = 16
"""The images that must be read before any is suggested, unless there are no more."""


@dataclass(frozen=True)
class CheckResult:
    """The result of the random check. `low` and `high` are Wilson's 95% interval."""

    checked: int
    right: int
    low: float
    high: float

    @classmethod
    def of(cls, right: int, checked: int) -> CheckResult:
        """Work out the interval."""
        return cls(checked, right, *wilson_interval(right, checked))


@dataclass(frozen=True, eq=False)
class SortedHeap:
    """The heap at one moment. It is immutable, so threads may share it."""

    heap: Heap
    classifier: FewShotClassifier
    labels: Labels
    version: int
    """The number of changes that have been made in this run."""
    encoded: Encoded | None = None
    count: int = 0
    """How many images had been encoded."""
    is_finished: bool = False
    """Whether those are all."""
    can_ask: bool = False
    """Whether enough have been read to choose among, counting those that are copies."""

    def refreshed(self) -> SortedHeap:
        """Return it with the images that have been encoded since."""
        # In this order, so that no image can arrive after the heap is seen to be finished.
        is_finished, encoded = self.heap.is_finished, self.heap.encoded
        count = len(encoded.rows)
        can_ask = count > 0 and (is_finished or self.heap.done >= _LEAST_TO_ASK)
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
    def can_sort(self) -> bool:
        """Whether there are two classes. With one, most of a heap would only be unknown."""
        return len(self.classifier.classes) > 1

    @cached_property
    def answers(self) -> Answers | None:
        """The classifier's answer for each image, once there are two classes."""
        if not (self.count and self.can_sort):
            return None
        return self.classifier.predictor.answers(self._features, self.classifier.threshold)

    @cached_property
    def guesses(self) -> list[str | None]:
        """Each image's class or "unknown", as `classify` would give it."""
        if not (found := self.answers):
            return [None] * self.count
        names = [*self.classifier.classes, UNKNOWN]
        return [names[n] for n in np.where(found.unknown, -1, found.best).tolist()]

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The examples that look mislabelled, and the classes that are confused."""
        return review(self.classifier.enrolment).doubts

    @cached_property
    def accuracy(self) -> CheckResult:
        """How often the answer is the label of the random check. `unknown` counts as wrong.

        So does an image that became its class's first example, since no class then fitted it.
        """
        labels, rows = self.labels, self.rows_of(list(self.labels.checks))
        found = [(self.images[row].id, self.guesses[row]) for row in rows]
        right = sum(guess == labels.checks[id] and id not in labels.examples for id, guess in found)
        return CheckResult.of(right, len(rows))

    def rows_of(self, ids: list[str]) -> list[int]:
        """Return the rows of those of these images that have been encoded."""
        rows = self.encoded.rows if self.encoded else {}
        return [rows[id] for id in ids if rows.get(id, self.count) < self.count]

    def rows_in(self, view: View, name: str = "") -> list[int]:
        """Return the rows that a view of the page shows, in its order."""
        labels = self.labels
        if view == "ask":
            return self._suggested
        if view == "check":  # The heap is in a random order, whatever the answers are.
            return self._open[:ASKED_AT_ONCE].tolist() if self.answers else []
        if view == "skipped":
            return self.rows_of(list(labels.skipped))
        if view == "examples":
            ids = list({**labels.examples, **labels.checks})
            return self.rows_of([id for id in reversed(ids) if labels.label_of(id) == name])
        if view == "doubts":
            odd = {(doubt.classes[0], doubt.example) for doubt in self.doubts}
            entries = [entry for own in labels.examples.values() for entry in own]
            return self.rows_of([one.id for one in entries if (one.label, one.name) in odd])
        if not self.answers:
            return []
        rows = self._open if view == "unsure" else np.flatnonzero([g == name for g in self.guesses])
        return list(rows[np.argsort(self.answers.confidences[rows], kind="stable")].tolist())

    def labels_as_csv(self) -> str:
        """Return the user's labels, with the absolute path of each file, for `enroll` or `eval`."""
        labelled = [(one, self.labels.label_of(one.id)) for one in self.images]
        return as_csv(
            (os.path.abspath(n), label) for one, label in labelled if label for n in one.names
        )

    @property
    def _features(self) -> np.ndarray:
        assert self.encoded is not None
        return self.encoded.features[: self.count]

    @cached_property
    def _open(self) -> np.ndarray:
        """The rows that have no label and were not skipped."""
        labels = self.labels
        closed = self.rows_of([*labels.examples, *labels.checks, *labels.skipped])
        return np.setdiff1d(np.arange(self.count), np.array(closed, int))

    @cached_property
    def _suggested(self) -> list[int]:
        if not self.can_ask:
            return []
        rows, features = self._open, self._features[:, 0]
        skipped = features[self.rows_of(list(self.labels.skipped))]
        seen = np.concatenate([self.classifier.enrolment.features[:, 0], skipped])
        doubts = self.answers.doubts[rows] if self.answers else None
        return [int(rows[n]) for n in suggest(features[rows], seen, ASKED_AT_ONCE, doubts)]
