"""A source's frames: all of a recording in order, or always the newest of a live one."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from onesdaug.errors import InputError
from onesdaug.inputs.video import SECONDS_TO_OPEN, SECONDS_TO_STALL, Frame, Video, VideoSource

log = logging.getLogger(__name__)
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0


class Feed:
    """Yields a frame at most every `gap` seconds, and None when a live source goes away."""

    def __init__(self, source: VideoSource, gap: float) -> None:
        self.source, self._gap = source, gap
        self.frames = 0
        """The number of frames that have been decoded."""
        self.stopping = False
        """Set it to end the iteration. That takes no lock, so a signal's handler may."""
        self._started = time.monotonic()
        self._arrived = threading.Condition()
        self._newest: Frame | Exception | None = None

    @property
    def seconds(self) -> float:
        """The time since a live source was first opened."""
        return time.monotonic() - self._started

    def __iter__(self) -> Iterator[Frame | None]:
        with ExitStack() as stack:
            video = stack.enter_context(self.source.opened())
            yield from self._live(video, stack.pop_all()) if video.is_live else self._all(video)

    def _all(self, video: Video) -> Iterator[Frame]:
        due = 0.0
        for frame in video.frames():
            if self.stopping:
                return
            self.frames += 1
            if frame.seconds >= due - 1e-6:
                due = max(due + self._gap, frame.seconds + self._gap / 2)
                yield frame

    def _live(self, video: Video, stack: ExitStack) -> Iterator[Frame | None]:
        self._started, is_up, deadline = time.monotonic(), True, SECONDS_TO_OPEN
        reader = threading.Thread(target=self._read, args=(video, stack), daemon=True)
        reader.start()
        try:
            while not self.stopping:
                with self._arrived:
                    self._arrived.wait_for(lambda: self._newest, 0.2)
                    found, self._newest = self._newest, None
                if isinstance(found, Frame):
                    if not is_up:
                        log.info(f"{self.source} is back.")
                    is_up, deadline = True, found.seconds + SECONDS_TO_STALL
                    yield found
                    time.sleep(max(0.0, found.seconds + self._gap - self.seconds))
                elif found and not isinstance(found, InputError):
                    raise found
                elif is_up and (found or self.seconds > deadline):
                    is_up = False
                    cause = found or f"{self.source} has stalled."
                    log.warning(f"{cause} It is unavailable, and will be tried again.")
                    yield None
        finally:
            self.stopping = True
            reader.join(1)

    def _read(self, first: Video | None, stack: ExitStack) -> None:
        """Decode every frame, on a thread of its own, and reconnect with a growing delay."""
        delay = _FIRST_DELAY
        while not self.stopping:
            connected = self.seconds
            try:
                with stack:
                    video, first = first or stack.enter_context(self.source.opened()), None
                    for frame in video.frames():
                        if self.stopping:
                            return
                        self.frames += 1
                        self._offer(replace(frame, seconds=self.seconds))
                        delay = _FIRST_DELAY if self.seconds > connected + 2 else delay
                self._offer(InputError(f"{self.source} has ended."))
            except Exception as error:
                self._offer(error)
            again, delay = self.seconds + delay, min(2 * delay, _LONGEST_DELAY)
            while self.seconds < again and not self.stopping:
                time.sleep(0.1)

    def _offer(self, found: Frame | Exception) -> None:
        with self._arrived:
            self._newest = found
            self._arrived.notify()
