"""From a run of answers, some of them wrong, to the states that last."""

from __future__ import annotations

from dataclasses import dataclass
from heapq import nlargest

from onesdaug.fewshot.result import Result

_ENOUGH, _MOST = 0.15, 0.35
"""The evidence that a state needs, and the most that it keeps, as shares of the hold.

So a small margin must last longer, and a third of the hold that clearly disagrees ends a candidate.
"""
_CLEARLY_PAST = 0.25
"""An image is clearly known, or clearly not, from this share of the threshold away from it."""


@dataclass(frozen=True)
class Answer:
    """What a classifier made of one frame."""

    label: str
    confidence: float
    margin: float
    """How clear the answer is, from 0 at a tie with another or at the threshold, up to 1."""

    @classmethod
    def of(cls, result: Result[str]) -> Answer:
        """Work out how clear a classifier's result is."""
        best, second = nlargest(2, [*result.scores.values(), 0.0])
        margin = 1.0 if result.unknown else (best - second) / (best + second)
        if result.threshold_margin is not None:
            margin = min(margin, result.threshold_margin / _CLEARLY_PAST)
        return cls(result.label, result.confidence, margin)


@dataclass
class PendingState:
    """A state that may be starting."""

    label: str
    since: float
    evidence: float = 0.0
    """The seconds for which it has led, less those for which it has not, each times the margin."""
    confidences: float = 0.0
    frames: int = 0

    @property
    def confidence(self) -> float:
        """The mean confidence of the frames that showed it."""
        return self.confidences / self.frames


class StateTracker:
    """Finds when the answer has changed for good, by a cumulative sum (Page, 1954)."""

    def __init__(self, hold: float) -> None:
        self.state: str | None = None
        self._hold = hold
        self._candidates: dict[str, PendingState] = {}
        self._before: tuple[float, Answer] | None = None
        self._started: float | None = None

    def observe(self, seconds: float, answer: Answer) -> PendingState | None:
        """Take the answer for the next frame, and return a new state if it has now lasted."""
        if self._before:
            self._weigh(seconds - self._before[0], self._before[1])
        self._before = seconds, answer
        self._started = seconds if self._started is None else self._started
        if answer.label == self.state:
            return None
        new = self._candidates.setdefault(answer.label, PendingState(answer.label, seconds))
        new.confidences, new.frames = new.confidences + answer.confidence, new.frames + 1
        # Any starting state is better than none.
        needed = _ENOUGH * self._hold if self.state else 0
        lasted = seconds - new.since >= self._hold - 1e-6 and new.evidence >= needed
        return self._begin(new) if lasted else None

    def is_due(self, seconds: float) -> bool:
        """Return whether a frame at this time could complete the hold of a new state."""
        return any(seconds - one.since >= self._hold - 1e-6 for one in self._candidates.values())

    def finish(self) -> PendingState | None:
        """Return the best starting state of a source that ended before any had lasted."""
        if self.state is not None or not self._candidates:
            return None
        return self._begin(max(self._candidates.values(), key=lambda one: one.evidence))

    def _weigh(self, seconds: float, answer: Answer) -> None:
        # However slow the camera is, one frame alone never undoes a full candidate.
        weight = answer.margin * seconds
        for label, one in list(self._candidates.items()):
            change = weight if label == answer.label else -min(weight, 0.9 * _MOST * self._hold)
            one.evidence = min(one.evidence + change, _MOST * self._hold)
            if one.evidence <= 0 and label != answer.label:
                del self._candidates[label]

    def _begin(self, new: PendingState) -> PendingState:
        if self.state is None and self._started is not None:
            new.since = self._started if new.since - self._started < self._hold else new.since
        self.state = new.label
        self._candidates.clear()
        return new
