"""Learning how a live source usually sends its frames, so as to tell when it has stalled."""

from __future__ import annotations

from collections import deque

SECONDS_TO_STALL = 5.0
"""The least silence that is a stall."""
_PATIENCE, _FRAMES_TO_KNOW = 30.0, 5
"""The silence that is allowed until a source has sent this many frames."""
_GAPS_TO_STALL = 3
_WINDOW_SECONDS, _WINDOWS = 5.0, 12


class Pace:
    """The usual pauses of one source.

    Each measure is its greatest value in a window of a few seconds, and what is usual is the upper
    quartile of the last windows. So a pause before every segment is usual, and one outage is not.
    """

    def __init__(self) -> None:
        self._pauses, self._steps = deque([0.0], _WINDOWS), deque([0.0], _WINDOWS)
        self._since, self._frames = 0.0, 0
        self._leads: tuple[float, float] | None = None

    @property
    def stall_seconds(self) -> float:
        """The silence after which the source has stalled."""
        least = SECONDS_TO_STALL if self._frames >= _FRAMES_TO_KNOW else _PATIENCE
        return max(least, _GAPS_TO_STALL * _upper_quartile(self._pauses))

    @property
    def frame_seconds(self) -> float:
        """How long one of its frames usually stands."""
        return _upper_quartile(self._steps) if self._frames else _PATIENCE

    def note(self, now: float, waited: float, step: float, lead: float) -> None:
        """Take a frame that came `waited` seconds after the last, and is dated `step` after it.

        `lead` is how far its date is ahead of `now`. That grows while a segment arrives, and so
        announces the pause that will follow.
        """
        low, high = self._leads or (lead, lead)
        self._leads = low, high = min(low, lead), max(high, lead)
        self._pauses[-1] = max(self._pauses[-1], waited, high - low)
        self._steps[-1] = max(self._steps[-1], step)
        self._frames += 1
        if now - self._since > _WINDOW_SECONDS:
            self._since, self._leads = now, None
            self._pauses.append(0.0)
            self._steps.append(0.0)


def _upper_quartile(values: deque[float]) -> float:
    return sorted(values, reverse=True)[(len(values) - 1) // 4]
