"""The enrolments that are watched, and what is known of each of their regions."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.classifier import FewShotClassifier
from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN, Result
from onesdaug.inputs.images.region import Region, narrowest
from onesdaug.inputs.video import Frame
from onesdaug.text import storable
from onesdaug.watch.changes import CELLS, has_changed, thumbnail, unlikeness
from onesdaug.watch.events import Event, Listener
from onesdaug.watch.follower import Follower, Scene
from onesdaug.watch.kept_frames import KeptFrames
from onesdaug.watch.student import Student

log = logging.getLogger(__name__)
SURE = 0.8
"""An answer with less confidence is doubtful."""
_STEP = 0.05
"""The least change of confidence that is told."""
_NOVEL = 0.6
"""A frame is unlike the examples from this share of the way to being unknown."""
_LIKELY_SECONDS, _BEGUN_SECONDS = 4.0, 8.0
"""The head start in the encoder's queue of a likely change, and of one that has begun."""


class WatchedEnrolment:
    """An enrolment's file, which is read again whenever it changes."""

    def __init__(
        self,
        file: Path,
        load: Callable[[Path], FewShotClassifier],
        stamp: Callable[[Path], object],
        hold: float,
    ) -> None:
        self.name, self.file, self._load, self._hold = storable(file.stem), file, load, hold
        self.kept: KeptFrames | None = None
        self.has_page = False
        self.regions: list[WatchedRegion] = []
        self.listeners: list[Listener] = []
        self._stamp_of, self._stamp = stamp, stamp(file)
        self._use(load(file))

    @property
    def longest_side(self) -> int:
        """The size to which a frame can be shrunk, for its regions to be compared."""
        return math.ceil(8 * CELLS / min(narrowest(region.edges) for region in self.regions))

    def reload(self) -> None:
        """Use the file anew if it has changed."""
        if (stamp := self._stamp_of(self.file)) == self._stamp:
            return
        self._stamp = stamp
        try:
            self._use(self._load(self.file))
        except InputError as error:
            log.warning(f"{error} Its earlier classes stay in use.")
            return
        if not self.has_page:
            log.info(f"{self.file} has changed, and is now used.")
        for listener in self.listeners:
            listener.on_regions([region.name for region in self.regions])

    def keep_a_frame(self, frame: Frame) -> None:
        """Offer the frame for the region that has had the longest wait, if any wants it kept."""
        if self.kept and (wanting := [one for one in self.regions if one.wants_kept]):
            region = min(wanting, key=lambda one: one.kept_at)
            if region.scene and self.kept.offer(frame, region.name, region.edges):
                region.kept_at, region.scene.was_offered = frame.seconds, True

    def _use(self, classifier: FewShotClassifier) -> None:
        """Drop all that was learnt. A region that is where it was keeps its state."""
        self.classifier, self.student = classifier, Student()
        places: dict[str | None, Region | None] = dict(classifier.regions.items())
        before = {(one.name, one.edges): one for one in self.regions}
        self.regions = [
            before.get(place) or WatchedRegion(self, *place, self._hold)
            for place in (places or {None: classifier.region}).items()
        ]
        for region in self.regions:
            region.answer_again()


class WatchedRegion:
    """A named region, or the whole of what an enrolment without any looks at."""

    def __init__(
        self, enrolment: WatchedEnrolment, name: str | None, edges: Region | None, hold: float
    ) -> None:
        self.enrolment, self.name, self.edges, self._hold = enrolment, name, edges, hold
        self.kept_at = -math.inf
        self.forget()

    def forget(self) -> None:
        """Start again with no state, as after an outage."""
        self.follower = Follower(self._hold)
        self.scene: Scene | None = None
        self.encoded_at = -math.inf
        self.event: Event | None = None
        """That of its state, with the confidence that the listeners were last told."""

    @property
    def result(self) -> Result[str] | None:
        """The encoder's latest answer, which the frames since then have not contradicted."""
        answered = self.follower.answered
        return answered.result if answered else None

    @property
    def confidence(self) -> float:
        """The probability of its state, by the encoder's latest answer."""
        result, state = self.result, self.follower.tracker.state
        if not result or result.unknown or state in (None, UNKNOWN):
            return 0.0
        return result.confidence if result.label == state else result.scores.get(str(state), 0.0)

    @property
    def wants_kept(self) -> bool:
        """Whether its scene is new, and someone should be asked about it."""
        kept, classifier = self.enrolment.kept, self.enrolment.classifier
        if not (kept and self.scene) or self.scene.was_offered:
            return False
        if not classifier.is_ready:
            return True
        if not (result := self.scene.result):
            return False
        is_novel = kept.is_ours and (result.threshold_margin or 1) < 1 - _NOVEL
        return is_novel or result.confidence < SURE

    def announce(self, event: Event) -> None:
        """Tell the listeners of an event."""
        self.event = event if event.available else None
        for listener in self.enrolment.listeners:
            listener.on_event(event, self.follower.answered, self.edges)

    def announce_confidence(self) -> None:
        """Tell the listeners if the confidence of its state has moved."""
        if self.event and self.result and abs(self.confidence - self.event.confidence) >= _STEP:
            self.event = replace(self.event, confidence=round(self.confidence, 4))
            for listener in self.enrolment.listeners:
                listener.on_confidence(self.event)

    def look(self, frame: Frame, picture: Image.Image, *, anew: bool = False) -> bool:
        """Take a frame with its shrunk picture, and return whether it starts a new scene."""
        cells = thumbnail(picture, self.edges)
        if not anew and self.scene and not has_changed(self.scene.thumbnail, cells):
            return False
        self.scene = Scene(frame, cells)
        return True

    def urgency(self, seconds: float) -> float:
        """Return its place in the encoder's queue. That rises as it waits, so none starves."""
        follower = self.follower
        waited = seconds - max(follower.waits_since, self.encoded_at)
        if not (follower.wanted and (last := follower.answered) and last.result):
            return waited + _BEGUN_SECONDS
        if follower.tracker.state and follower.is_changing:
            return waited + _BEGUN_SECONDS
        likely = unlikeness(last.thumbnail, follower.wanted.thumbnail)
        if follower.wanted.features is not None:
            likely += self.enrolment.student.against(last.result.label, follower.wanted.features)
        return waited + _LIKELY_SECONDS * min(likely, 1.0)

    def encode(self, scene: Scene, picture: Image.Image, seconds: float) -> None:
        """Run the encoder on a scene, given its frame's whole picture."""
        classifier, self.encoded_at = self.enrolment.classifier, seconds
        regions = {self.name: self.edges} if self.name and self.edges else None
        with progress.hidden():
            images = classifier.read([picture], regions=regions)
            if classifier.settings.views:
                self._answer(scene, *classifier.classify(images))
                return
            ((_, scene.encoded),) = classifier.embed(images)
        self._score(scene, scene.encoded)

    def answer_again(self) -> None:
        """Score the last scene that was encoded with a new classifier, which needs no encoder."""
        last, classifier = self.follower.answered, self.enrolment.classifier
        self.scene = last if last is self.scene else None
        if (
            last
            and last.encoded is not None
            and classifier.is_ready
            and not classifier.settings.views
        ):
            self._score(last, last.encoded)
        else:
            self.scene = last = None
        self.follower.restart(last)

    def _score(self, scene: Scene, features: np.ndarray) -> None:
        classifier = self.enrolment.classifier
        self._answer(scene, *classifier.predictor.results([features], classifier.threshold))

    def _answer(self, scene: Scene, result: Result[str]) -> None:
        scene.result = result
        if scene.features is not None and scene.answer:
            self.enrolment.student.learn(scene.features, scene.answer)
