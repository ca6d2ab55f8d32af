"""Following one region's state, with as few of the encoder's answers as will decide it.

A new state must last for the hold, so its frames can wait that long. If the region is as before by
then, they need no answer. If not, the encoder is asked about a few of them, to find when it began.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onesdaug.fewshot.result import Result
from onesdaug.inputs.video import Frame
from onesdaug.watch.states import Answer, PendingState, StateTracker
from onesdaug.watch.student import Student

_LONGEST_WAIT = 1.0
_MOST_WAITING = 16
_SURE_MARGIN = 0.5
"""The least margin that a frame counts with, if the student is sure of it."""


@dataclass(eq=False)
class Scene:
    """What a region shows, from one frame until its pixels change."""

    frame: Frame
    thumbnail: np.ndarray
    features: np.ndarray | None = None
    """The small network's, if the bundle has one."""
    encoded: np.ndarray | None = None
    """The encoder's features, once it has run."""
    result: Result[str] | None = None
    was_offered: bool = False
    """Whether it has been offered to the frames that are kept for labelling."""

    @property
    def answer(self) -> Answer | None:
        """What the encoder's result means for the state."""
        return Answer.of(self.result) if self.result else None


class _Look(NamedTuple):
    seconds: float
    scene: Scene


class Follower:
    """Takes a region's scenes, says which one the encoder must see, and finds the events.

    The student can only say that a passing scene has the encoder's latest answer. So the encoder
    sees every scene at rest, the first frame of a new state, and the one at which that has lasted.
    """

    def __init__(self, hold: float) -> None:
        self.tracker = StateTracker(hold)
        self._patience = min(hold, _LONGEST_WAIT)
        self.restart(None)

    def restart(self, answered: Scene | None) -> None:
        """Keep the state, and drop the frames that wait. The classifier has changed."""
        self.answered = answered
        """The last scene that the encoder saw, among those that no longer wait."""
        self.wanted: Scene | None = None
        """The scene that must be answered before `advance` can go on."""
        self._waiting: list[_Look] = []

    @property
    def is_changing(self) -> bool:
        """Whether the encoder has seen what may be a new state."""
        scenes = (self.answered, *(look.scene for look in self._waiting))
        return any(one and one.result and one.result.label != self.tracker.state for one in scenes)

    @property
    def _latest(self) -> Answer | None:
        return self.answered.answer if self.answered else None

    @property
    def waits_since(self) -> float:
        """The time of the earliest frame that has no answer."""
        return self._waiting[0].seconds if self._waiting else math.inf

    def add(self, seconds: float, scene: Scene) -> None:
        """Take the next frame. If many wait, those that are closest together are thinned."""
        if len(self._waiting) == _MOST_WAITING:
            times = np.array([look.seconds for look in self._waiting])
            del self._waiting[1 + int((times[2:] - times[:-2]).argmin())]
        self._waiting.append(_Look(seconds, scene))

    def advance(self, student: Student, *, is_last: bool = False) -> Iterator[PendingState]:
        """Settle the frames that can be settled, and yield each state that has now lasted."""
        self.wanted = None
        while waiting := self._waiting:
            known = ((n, self._known(look, student)) for n, look in enumerate(waiting))
            count, answer = next(((n, one) for n, one in known if one), (0, None))
            if not answer:
                self.wanted = self._overdue(is_last)
                return
            before, has_small = self._latest, waiting[0].scene.features is not None
            if count and before and answer.label != before.label and has_small:
                self.wanted = self._likely_start(waiting[:count], answer, before, student)
                return
            if waiting[count].scene.result:
                self.answered = waiting[count].scene
            settled, self._waiting = waiting[: count + 1], waiting[count + 1 :]
            for look in settled if has_small else settled[-1:]:
                if state := self.tracker.observe(look.seconds, answer):
                    yield state

    def _known(self, look: _Look, student: Student) -> Answer | None:
        scene, latest = look.scene, self._latest
        if scene.answer or not latest or scene.features is None:
            return scene.answer
        would_begin = latest.label != self.tracker.state and self.tracker.is_due(look.seconds)
        # A change may be too slight for the small network, so it never vouches for a scene at rest.
        may_rest = scene is self._waiting[-1].scene
        if would_begin or may_rest or student.sure_of(scene.features) != latest.label:
            return None
        return replace(latest, margin=max(latest.margin, _SURE_MARGIN))

    def _overdue(self, is_last: bool) -> Scene | None:
        """Return the newest scene, if the frames that wait could amount to a new state."""
        first, newest = self._waiting[0], self._waiting[-1]
        cannot_wait = is_last or not self.answered or newest.scene.features is None
        has_waited = newest.seconds - first.seconds >= self._patience - 1e-6
        is_due = self.tracker.is_due(newest.seconds)
        return newest.scene if cannot_wait or has_waited or is_due else None

    def _likely_start(
        self, looks: list[_Look], new: Answer, old: Answer, student: Student
    ) -> Scene:
        """Return the first scene that looks like the new answer, or else the last one."""
        for _, scene in looks:
            if scene.features is None or student.leans_to(new.label, old.label, scene.features):
                return scene
        return looks[-1].scene
