"""The one thing that the page tells the user to do next, and the figures behind it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import mean
from typing import Literal

from onesdaug.classifier.checks import ABOVE_CHANCE
from onesdaug.evaluation.intervals import wilson_interval
from onesdaug.teach.sorted_heap import SortedHeap

_LABELS_A_CLASS = 4
ROUND, _LEAST_CHECKS = 30, 8
"""The verdict is drawn anew after each round of checks, and not after each one."""
_GOOD = 0.9
_ALIKE = (
    "These classes are not being told apart. Look for wrong labels, choose a region that holds the "
    "difference, or merge the classes that look alike."
)


@dataclass(frozen=True)
class CheckResult:
    """The result of the random check. `low` and `high` are Wilson's 95% interval."""

    checked: int
    right: int
    low: float
    high: float

    @classmethod
    def of(cls, outcomes: list[tuple[str, bool]]) -> CheckResult:
        """Work out the interval."""
        right = sum(is_right for _, is_right in outcomes)
        return cls(len(outcomes), right, *wilson_interval(right, len(outcomes)))


@dataclass(frozen=True)
class Guidance:
    """How far the classifier has come, what to say of that, and the step to go to."""

    stage: Literal["starting", "labelling", "unchecked", "alike", "fair", "good"]
    text: str
    step: Literal["label", "review", "check", "finish"]


def guidance(now: SortedHeap) -> Guidance:
    """Return the next thing to do. It follows counts that only grow, so it does not flicker."""
    if not now.can_sort:
        return Guidance("starting", "Label pictures of two classes to begin.", "label")
    outcomes, counts = now.outcomes, now.classifier.enrolment.counts
    missing = _LABELS_A_CLASS * len(counts) - sum(counts.values())
    can_label = len(now.open_rows) or not now.is_finished or now.seed is None
    if missing > 0 and can_label and not outcomes:
        return Guidance("labelling", f"Give about {_counted(missing, 'more label')}.", "label")
    left = len(now.unchecked) if now.is_finished else ROUND
    if now.seed is None or len(outcomes) + left < _LEAST_CHECKS:
        if any(doubt.kind == "not told apart" for doubt in now.doubts):
            return Guidance("alike", _ALIKE, "review")
        why = (
            "Add some at other times of day." if now.seed is None else "Too few are left to check."
        )
        return Guidance("unchecked", f"There are enough labels to start with. {why}", "finish")
    if (wanted := min(ROUND - len(outcomes), left)) > 0:
        pictures = _counted(wanted, "more random picture" if outcomes else "random picture")
        return Guidance("unchecked", f"There are enough labels. Check {pictures}.", "check")
    return _verdict(outcomes[: len(outcomes) // ROUND * ROUND] if left else outcomes, len(counts))


def _verdict(outcomes: list[tuple[str, bool]], classes: int) -> Guidance:
    by_class = defaultdict(list)
    for key, is_right in outcomes:
        by_class[key].append(is_right)
    # A classifier that always gives the commonest class has a high accuracy, but not a high recall.
    chance, recall = 1 / classes, mean(map(mean, by_class.values()))
    if recall < chance + ABOVE_CHANCE * (1 - chance):
        return Guidance("alike", _ALIKE, "review")
    if mean(is_right for _, is_right in outcomes) >= _GOOD:
        return Guidance("good", "The check has gone well. You can finish.", "finish")
    return Guidance("fair", "More labels should help. Finish if this is good enough.", "label")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
