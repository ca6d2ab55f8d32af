"""The loop: frames in, events out."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.classifier import FewShotClassifier
from onesdaug.engines.host import release_memory
from onesdaug.errors import InputError, option
from onesdaug.fewshot.vectors import unit
from onesdaug.files import stamp_of
from onesdaug.inputs.images.region import box_of
from onesdaug.inputs.video import Frame, VideoSource
from onesdaug.runtime.shared import SharedChain
from onesdaug.watch.events import Event
from onesdaug.watch.feed import Feed
from onesdaug.watch.kept_frames import KeptFrames
from onesdaug.watch.regions import WatchedEnrolment, WatchedRegion
from onesdaug.watch.states import PendingState

log = logging.getLogger(__name__)
_LONGEST_GAP, _LOOKS_A_HOLD = 0.2, 4
_CHECK_GAP, _CHECK_SECONDS, _REFRESH_SECONDS = 1.0, 10.0, 60.0
"""One region is checked at each gap: one that has had no encoder for so long, or a still one."""
_LATE_SECONDS, _WARNING_GAP = 8.0, 600.0
_RELEASE_GAP = 20.0
"""Freed memory goes back to the system this often. A thread's heap would otherwise only grow."""


def check_request(files: Sequence[Path], hold: float) -> None:
    """Refuse what no watcher could do, before any file is opened."""
    if not 0 <= hold <= 86_400:
        raise InputError(f"{option('hold')} is from 0 to 86,400 seconds (got {hold}).")
    if not files or any(":/" in str(file)[2:] for file in files):
        raise InputError("Give the source first, and then one or more enrolments' files.")
    if len({file.stem for file in files}) < len(files):
        raise InputError("Events are named after their files, so give each another name.")


class Watcher:
    """Follows one source with one or more enrolments. Iterating gives the events.

    A region's frame goes as far as it must: to a comparison of pixels, to the small network, and
    then to the encoder. Other threads may read the attributes.
    """

    def __init__(
        self,
        source: str,
        files: Sequence[Path],
        chain: SharedChain,
        load: Callable[[Path], FewShotClassifier],
        hold: float = 1.0,
        doubtful: Path | None = None,
        stamp: Callable[[Path], object] = stamp_of,
    ) -> None:
        """`load` gives a file's classifier, and is called again whenever its `stamp` changes."""
        check_request(files, hold)
        self.enrolments = [WatchedEnrolment(file, load, stamp, hold) for file in files]
        for one in self.enrolments:
            one.kept = KeptFrames(doubtful, one.name) if doubtful else None
        self._chain, self._gap = chain, min(_LONGEST_GAP, hold / _LOOKS_A_HOLD)
        self.feed = Feed(VideoSource(source), self._gap)
        self.frame: Frame | None = None
        """The newest, unless the source is away."""
        self.encoded = 0
        """How many times the encoder has run."""
        self.is_busy = self.is_late = False
        """Whether a region waits for the encoder, and whether one has waited for too long."""
        self.has_ended = False
        """Whether a recording has been followed to its end."""
        self._picture = lru_cache(3)(Frame.picture)
        self._checked_at, self._released_at, self._warned_at = 0.0, 0.0, -math.inf

    @property
    def regions(self) -> list[WatchedRegion]:
        """Those of every enrolment that can classify."""
        return [r for one in self.enrolments if one.classifier.is_ready for r in one.regions]

    def __iter__(self) -> Iterator[Event]:
        with self._chain.locked() as chain:
            chain.load(self.enrolments[0].classifier.settings)
        for frame in self.feed:
            self.frame = frame
            yield from self._take(frame) if frame else self._outage()
            if self.feed.is_live and self.feed.now > self._released_at + _RELEASE_GAP:
                self._released_at = self.feed.now
                release_memory()
        if not self.feed.stopping:
            yield from self._decide(math.inf, is_last=True)
            for region in self.regions:
                if state := region.follower.tracker.finish():
                    yield self._event(region, state)
            self.has_ended = True
        for one in self.enrolments:
            if one.kept:
                one.kept.wait()

    def _take(self, frame: Frame) -> Iterator[Event]:
        deadline = time.monotonic() + self._gap if self.feed.is_live else math.inf
        for one in self.enrolments:
            one.reload()
        checked = self._due_for_check(frame.seconds)
        for one in self.enrolments:
            self._look(one, frame, checked)
        if checked and checked.scene:
            checked.encode(checked.scene, self._picture(frame), frame.seconds)
            self.encoded += 1
        yield from self._decide(deadline)
        self._note_lateness(frame.seconds)
        for region in self.regions:
            region.announce_confidence()
        for one in self.enrolments:
            one.keep_a_frame(frame)
            if one.kept and not self.feed.is_live:  # A file gives the same frames on every run.
                one.kept.wait()

    def _look(self, one: WatchedEnrolment, frame: Frame, checked: WatchedRegion | None) -> None:
        """Give each region the frame, with the small network's features if it has changed."""
        is_whole = one.longest_side >= max(frame.size)
        picture = self._picture(frame) if is_whole else frame.picture(one.longest_side)
        changed = [r for r in one.regions if r.look(frame, picture, anew=r is checked)]
        if not one.classifier.is_ready:
            return
        if changed and (side := self._chain.bundle.small_side):
            boxes = [box_of(region.edges, picture.size) for region in changed]
            crops = [picture.resize((side, side), Image.Resampling.BILINEAR, box) for box in boxes]
            with self._chain.locked() as chain:
                features = unit(chain.small_features(np.array(crops)))
            for region, vector in zip(changed, features, strict=True):
                assert region.scene is not None
                region.scene.features = vector
        for region in one.regions:
            assert region.scene is not None
            region.follower.add(frame.seconds, region.scene)

    def _due_for_check(self, seconds: float) -> WatchedRegion | None:
        """Return the region whose turn it is for the encoder, whatever the quicker tests say."""

        def is_due(region: WatchedRegion) -> bool:
            is_still = region.scene and region.scene.result
            age = seconds - region.encoded_at
            return (_REFRESH_SECONDS if is_still else _CHECK_SECONDS) <= age < math.inf

        if seconds < self._checked_at + _CHECK_GAP or not (due := [*filter(is_due, self.regions)]):
            return None
        self._checked_at = seconds
        return min(due, key=lambda region: region.encoded_at)

    def _decide(self, deadline: float, *, is_last: bool = False) -> Iterator[Event]:
        """Run the encoder where it is wanted, the most urgent first, and at least once if it is."""
        regions, seconds = self.regions, self.feed.seconds
        for region in regions:
            yield from self._advance(region, is_last)
        while wanting := [region for region in regions if region.follower.wanted]:
            self.is_busy = True
            region = wanting[0]
            if self.feed.is_live:
                region = max(wanting, key=lambda one: one.urgency(seconds))
            yield from self._advance(region, is_last)  # The student may have learnt it meanwhile.
            if scene := region.follower.wanted:
                region.encode(scene, self._picture(scene.frame), seconds)
                self.encoded += 1
                yield from self._advance(region, is_last)
                if time.monotonic() > deadline:
                    break
        self.is_busy = any(region.follower.wanted for region in regions)

    def _advance(self, region: WatchedRegion, is_last: bool) -> Iterator[Event]:
        for state in region.follower.advance(region.enrolment.student, is_last=is_last):
            yield self._event(region, state)

    def _event(self, region: WatchedRegion, state: PendingState | None) -> Event:
        """Tell the listeners of a new state, or of an outage, and return its event."""
        since = state.since if state else self.feed.seconds
        what = (state.label, round(state.confidence, 4)) if state else ("unavailable", 0.0)
        where = region.name, self.feed.time_of(since)
        event = Event(region.enrolment.name, round(since, 3), *what, bool(state), *where)
        region.announce(event)
        return event

    def _outage(self) -> Iterator[Event]:
        for region in self.regions:
            region.forget()
            yield self._event(region, None)

    def _note_lateness(self, seconds: float) -> None:
        late = self.feed.now - min((r.follower.waits_since for r in self.regions), default=math.inf)
        self.is_late = self.feed.is_live and late > _LATE_SECONDS
        if self.is_late and seconds > self._warned_at + _WARNING_GAP:
            self._warned_at = seconds
            log.warning(
                f"This machine is not keeping up: a region has waited {late:.0f} s for the "
                "encoder. Events come late, and a short state may be missed. Watch fewer regions, "
                "or add examples of what is being seen."
            )
