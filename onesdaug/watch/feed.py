"""A source's frames: all of a recording in order, or the newest of a live one.

A frame stands until the next one. One that stands for long is given again, with a later time.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timezone

from onesdaug.errors import InputError
from onesdaug.inputs.video import Frame, Video, VideoSource

log = logging.getLogger(__name__)
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
_LONG_SECONDS = 0.25
"""A frame that stands for longer than this is given again."""
_MOST_LEAD = 30.0
"""How far a live source's clock may run ahead of ours, as it does when a segment arrives."""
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


class Feed:
    """Yields a frame about every `gap` seconds, and None when a live source goes away."""

    def __init__(self, source: VideoSource, gap: float) -> None:
        self.source, self._gap = source, gap
        self.frames = 0
        """The number of frames that have been decoded."""
        self.stopping = self.is_live = False
        self.seconds = 0.0
        """The time of what was last yielded."""
        self._due = 0.0
        self._started, self._pace = time.monotonic(), Pace()
        self._changed = threading.Condition()
        """It guards what follows, which the thread that reads a live source writes."""
        self._reader: threading.Thread | None = None
        self._offered: list[Frame] | Exception = []
        self._heard = math.inf
        """When the open connection was made, or last gave a frame."""
        self._latest = 0.0
        """The time of the last frame that was offered."""
        self._replays = _Replays()

    def stop(self) -> None:
        """End the iteration. That takes no lock, so a signal's handler may call it."""
        self.stopping = True

    def __iter__(self) -> Iterator[Frame | None]:
        with ExitStack() as stack:
            video = stack.enter_context(self.source.opened())
            self.is_live = video.is_live
            yield from self._live(video, stack.pop_all()) if video.is_live else self._all(video)

    def time_of(self, seconds: float) -> str | None:
        """Return the time of day of a live source's moment, in ISO 8601 with its offset."""
        if not self.is_live:
            return None
        age = max(self.now, self._latest) - seconds  # Frames that come in a burst run ahead.
        moment = datetime.fromtimestamp(time.time() - age, timezone.utc)
        return moment.astimezone().isoformat(timespec="milliseconds")

    def _all(self, video: Video) -> Iterator[Frame]:
        before, step = None, 0.0
        for frame in video.frames():
            if self.stopping:
                return
            self.frames += 1
            if before:
                step = frame.seconds - before.seconds
                yield from self._unseen(_standing(before, frame.seconds))
            if frame.seconds >= self._due - 1e-6:
                self._due = max(self._due + self._gap, frame.seconds + self._gap / 2)
                self.seconds = frame.seconds
                yield frame
            before = frame
        if before:  # No frame ends the last one, so it stands for as long as the one before it.
            end = max(video.end_of(before), before.seconds + step)
            yield from self._unseen(_standing(before, end))

    def _unseen(self, frames: list[Frame]) -> Iterator[Frame]:
        for frame in frames:
            if frame.seconds > self.seconds:
                self.seconds = frame.seconds
                yield frame

    @property
    def now(self) -> float:
        """The seconds since a live source was opened."""
        return time.monotonic() - self._started

    def _live(self, video: Video, stack: ExitStack) -> Iterator[Frame | None]:
        self._started, is_up, last = time.monotonic(), True, None
        self._start_reader(video, stack)
        try:
            while not self.stopping:
                with self._changed:
                    self._changed.wait_for(self._is_wanted, _LONG_SECONDS)
                    found, self._offered = self._offered, []
                    self._changed.notify_all()
                    silence, stands = self.now - self._heard, self._pace.frame_seconds
                    if not found and silence > self._pace.stall_seconds:
                        found = InputError(f"{self.source} has stalled.")
                        self._start_reader(None, ExitStack())
                    elif found and isinstance(found, list):
                        self._due = found[-1].seconds + 0.95 * self._gap
                if isinstance(found, InputError):
                    if is_up:
                        log.warning(f"{found} It is unavailable, and will be tried again.")
                        is_up, last, self.seconds = False, None, max(self.seconds, self.now)
                        yield None
                elif isinstance(found, Exception):
                    raise found
                elif found:
                    if not is_up:
                        log.info(f"{self.source} is back.")
                    yield from self._unseen(found[:-1] if last else [])
                    is_up, last = True, found[-1]
                    self.seconds = max(self.seconds, last.seconds)
                    yield replace(last, seconds=self.seconds)
                elif last and silence < stands:
                    yield from self._unseen([replace(last, seconds=last.seconds + silence)])
        finally:
            self.stopping = True
            assert self._reader
            self._reader.join(1)

    def _is_wanted(self) -> bool:
        found = self._offered
        return isinstance(found, Exception) or bool(found and found[-1].seconds >= self._due)

    def _start_reader(self, video: Video | None, stack: ExitStack) -> None:
        """Read on a new thread. An earlier one ends when FFmpeg returns to it."""
        self._heard = math.inf
        self._reader = threading.Thread(target=self._read, args=(video, stack), daemon=True)
        self._reader.start()

    def _is_reading(self) -> bool:
        return not self.stopping and threading.current_thread() is self._reader

    def _read(self, first: Video | None, stack: ExitStack) -> None:
        """Follow one connection after another, with a growing delay after each that fails."""
        delay = _FIRST_DELAY
        while True:
            frames = self.frames
            ended: Exception = InputError(f"{self.source} has ended.")
            try:
                with stack:
                    video, first = first or stack.enter_context(self.source.opened()), None
                    connected = self.now
                    if video.is_live:  # A playlist that was closed has become a recording.
                        self._follow(video)
            except Exception as error:
                ended = error
            with self._changed:
                if not self._is_reading():
                    return
                self._offered, self._heard = ended, math.inf
                self._changed.notify_all()
            if self.frames > frames and self.now > connected + 2:
                delay = _FIRST_DELAY
            again, delay = self.now + delay, min(2 * delay, _LONGEST_DELAY)
            while self.now < again:
                if self.stopping:
                    return
                time.sleep(0.1)

    def _follow(self, video: Video) -> None:
        """Offer each frame of a connection, dated by the source's clock if it has one."""
        self._heard = arrived = self.now
        before, stamp = None, 0.0
        for frame in self._replays.without(video):
            with self._changed:
                now, pace = self.now, self._pace
                waited, step, stamp = now - arrived, frame.seconds - stamp, frame.seconds
                seconds, offered = max(now, self._latest), list[Frame]()
                if before:
                    if not video.has_clock or step > waited + pace.stall_seconds:
                        step = waited
                    seconds = max(before.seconds + step, now - pace.stall_seconds)
                    seconds = min(seconds, now + _MOST_LEAD)
                    pace.note(now, waited, step, seconds - now)
                    offered = _standing(before, seconds)
                    # A segment's frames come all at once. They pass at twice their speed while the
                    # encoder is busy, so that it sees the whole segment and never falls behind.
                    self._changed.wait_for(lambda: not self._is_wanted(), step / 2 - waited)
                if not self._is_reading():
                    return
                self.frames += 1
                before = replace(frame, seconds=seconds)
                self._offered, self._latest = [*offered, before], seconds
                self._heard = arrived = self.now
                if self._is_wanted():
                    self._changed.notify_all()


class _Replays:
    """Recognises the segment that a playlist still offers after its camera has stopped."""

    def __init__(self) -> None:
        self._key_frames: deque[tuple[int, bytes]] = deque(maxlen=100)
        self._last = 0

    def without(self, video: Video) -> Iterator[Frame]:
        """Yield a connection's frames, less those that an earlier connection gave."""
        if video.container.format.name not in ("hls", "dash"):
            yield from video.frames()
            return
        is_replay = None
        for frame in video.frames():
            stamp = frame.raw.pts or 0
            mark = (stamp, frame.picture(16).tobytes()) if frame.raw.key_frame else None
            is_replay = mark in self._key_frames if is_replay is None else is_replay
            if not (is_replay := is_replay and stamp <= self._last):
                self._key_frames.extend([mark] if mark else [])
                self._last = stamp
                yield frame


def _standing(frame: Frame, until: float) -> list[Frame]:
    """Return a frame that stands for long as it starts and as it ends, and otherwise nothing."""
    is_long = until - frame.seconds > _LONG_SECONDS
    return [frame, replace(frame, seconds=until - 0.001)] if is_long else []
