"""The loop: frames in, events out."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.errors import InputError, option
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.files import stamp_of
from onesdaug.inputs.images.region import narrowest
from onesdaug.inputs.video import Frame, VideoSource
from onesdaug.runtime.shared import SharedChain
from onesdaug.text import storable
from onesdaug.watch.changes import CELLS, has_changed, thumbnail
from onesdaug.watch.doubtful import SURE, DoubtfulFrames
from onesdaug.watch.feed import Feed
from onesdaug.watch.states import Answer, PendingState, StateTracker

log = logging.getLogger(__name__)
_LONGEST_GAP, _LOOKS_A_HOLD = 0.2, 4
_REFRESH_SECONDS = 60.0
"""A scene is encoded this often even if it seems not to have changed."""


@dataclass(frozen=True)
class Event:
    """The start of a state."""

    name: str
    """The enrolment's file name, without its extension."""
    seconds: float
    """When the state began, in seconds into the source."""
    label: str
    """A class, "unknown", or "unavailable"."""
    confidence: float
    """The mean probability of the best class while the state was held. It is 0 if unavailable."""
    available: bool = True
    """False if a live source has gone away or stalled."""


class _Subject:
    """One enrolment that is watched: its classifier, the scene that it last saw, and its state."""

    def __init__(
        self,
        file: Path,
        load: Callable[[Path], FewShotClassifier],
        hold: float,
        doubtful: Path | None,
    ) -> None:
        self.name, self._file, self._load, self._hold = storable(file.stem), file, load, hold
        self._stamp, self.classifier = stamp_of(file), load(file)
        self._doubtful = DoubtfulFrames(doubtful, self.name) if doubtful else None
        self.encoded = 0
        self.forget()

    def forget(self) -> None:
        """Start again with no state, as after an outage."""
        self.tracker = StateTracker(self._hold)
        self._seen: tuple[float, np.ndarray, Answer] | None = None

    def look(self, frame: Frame, picture: Callable[[], Image.Image]) -> PendingState | None:
        """Take a frame, and return a new state if one has now lasted."""
        self._reload()
        region, seen = self.classifier.region, self._seen
        scene = thumbnail(frame.picture(math.ceil(8 * CELLS / narrowest(region))), region)
        if not seen or frame.seconds - seen[0] > _REFRESH_SECONDS or has_changed(seen[1], scene):
            with progress.hidden():
                (result,) = self.classifier.classify([picture()])
            self.encoded += 1
            seen = self._seen = frame.seconds, scene, Answer.of(result)
        answer = seen[2]
        if self._doubtful and (answer.label == UNKNOWN or answer.confidence < SURE):
            self._doubtful.offer(picture, region, frame.seconds)
        return self.tracker.observe(frame.seconds, answer)

    def _reload(self) -> None:
        if (stamp := stamp_of(self._file)) == self._stamp:
            return
        self._stamp = stamp
        try:
            self.classifier, self._seen = self._load(self._file), None
            log.info(f"{self._file} has changed, and is now used.")
        except InputError as error:
            log.warning(f"{error} Its earlier classes stay in use.")


class Watcher:
    """Follows one source with one or more enrolments. Iterating gives the events."""

    def __init__(
        self,
        source: str,
        files: Sequence[Path],
        chain: SharedChain,
        hold: float,
        threshold: object = None,
        doubtful: Path | None = None,
    ) -> None:
        if not 0 <= hold <= 86_400:
            raise InputError(f"{option('hold')} is from 0 to 86,400 seconds (got {hold}).")
        if not files or any(":/" in str(file)[2:] for file in files):
            raise InputError("Give the source first, and then one or more enrolments' files.")
        if len({file.stem for file in files}) < len(files):
            raise InputError("Events are named after their files, so give each another name.")

        def load(file: Path) -> FewShotClassifier:
            return open_classifier(chain, file, threshold=threshold).check_ready()

        self._subjects = [_Subject(file, load, hold, doubtful) for file in files]
        self._chain = chain
        self.feed = Feed(VideoSource(source), min(_LONGEST_GAP, hold / _LOOKS_A_HOLD))

    @property
    def names(self) -> list[str]:
        """The name that each enrolment has in its events."""
        return [subject.name for subject in self._subjects]

    @property
    def encoded(self) -> int:
        """How many times the encoder has run."""
        return sum(subject.encoded for subject in self._subjects)

    def __iter__(self) -> Iterator[Event]:
        with self._chain.locked() as chain:
            chain.load(self._subjects[0].classifier.settings)
        for frame in self.feed:
            picture = cache(partial(Frame.picture, frame)) if frame else None
            for subject in self._subjects:
                if not (frame and picture):
                    subject.forget()
                    yield Event(
                        subject.name, round(self.feed.seconds, 3), "unavailable", 0.0, False
                    )
                elif state := subject.look(frame, picture):
                    yield _event(subject, state)
        for subject in self._subjects:
            if not self.feed.stopping and (state := subject.tracker.finish()):
                yield _event(subject, state)


def _event(subject: _Subject, state: PendingState) -> Event:
    return Event(subject.name, round(state.since, 3), state.label, round(state.confidence, 4))
