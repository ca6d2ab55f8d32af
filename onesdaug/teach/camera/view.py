"""What the page shows of a running watcher. None of it is worked out until a page asks."""

from __future__ import annotations

import math
import secrets
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import split_part
from onesdaug.inputs.video import Frame
from onesdaug.teach.camera.event_log import EventLog
from onesdaug.teach.camera.lacks import MOVED, SIDE, Look, lacks
from onesdaug.teach.session import Session
from onesdaug.watch.regions import WatchedEnrolment, WatchedRegion
from onesdaug.watch.watcher import Watcher

_MOST_SHOWN = 16
"""How many of the frames that were shown can still be labelled."""
_MOST_COMPARED = 30
"""How many of a class's latest examples are looked at, for what it lacks."""
_ATTENTION_SECONDS, _TURN_SECONDS, _LACKS_SECONDS = 5.0, 1.0, 2.0


class CameraView:
    """One watched enrolment, for its page."""

    def __init__(
        self, watcher: Watcher, enrolment: WatchedEnrolment, session: Session, events: EventLog
    ) -> None:
        self.events, self.source = events, str(watcher.feed.source)
        self._watcher, self._enrolment, self._session = watcher, enrolment, session
        self._shown: dict[str, Frame] = {}
        self._asked_at = self._worked_at = self._compared_at = -math.inf
        self._lacks: list[str] = []
        self._look_of = lru_cache(1000)(self._read_look)
        session.heap.may_work = self._may_work

    def note_attention(self) -> None:
        """Let the frames that wait for labels be encoded, since a page is showing them."""
        self._asked_at = time.monotonic()

    def frame(self, token: str) -> Frame:
        """Return a frame that was shown a moment ago."""
        if not (frame := self._shown.get(token)):
            raise InputError("That frame is no longer kept. Give the label again.")
        return frame

    def now(self) -> dict[str, Any]:
        """Return the newest frame's token, the state of each region, and any notices."""
        watcher, token, taken = self._watcher, None, None
        if frame := watcher.frame:
            shown = self._shown
            known = (name for name, one in shown.items() if one.raw is frame.raw)
            token = next(known, None) or f"live-{secrets.token_hex(6)}"
            self._shown = dict([*(shown | {token: frame}).items()][-_MOST_SHOWN:])
            taken = time.time() - watcher.feed.now + frame.seconds if watcher.feed.is_live else None
        examples = self._session.classifier.enrolment.header.examples
        ids = {(one.label, one.name): one.id for one in examples}
        return {
            "shot": token,
            "taken": taken,
            "regions": [_described(region, ids) for region in self._enrolment.regions],
            "notices": self._notices(frame),
            "has_moved": MOVED in self._lacks,
        }

    def _may_work(self) -> bool:
        """Events come first, but a watcher that is always busy still lets a question through."""
        now = time.monotonic()
        is_free = not self._watcher.is_busy or now > self._worked_at + _TURN_SECONDS
        if may := is_free and now < self._asked_at + _ATTENTION_SECONDS:
            self._worked_at = now
        return may

    def _notices(self, frame: Frame | None) -> list[str]:
        watcher = self._watcher
        if not frame:
            is_away = watcher.feed.frames > 0
            return [f"{self.source} is away. It will be tried again." if is_away else "Connecting…"]
        if time.monotonic() > self._compared_at + _LACKS_SECONDS:
            self._compared_at = time.monotonic()
            self._lacks = lacks(Look.of(frame.picture(2 * SIDE)), self._looks())
        late = ["This machine is not keeping up, so events come late."] * watcher.is_late
        return late + ["The recording has ended."] * watcher.has_ended + self._lacks

    def _looks(self) -> dict[str, list[Look]]:
        enrolment = self._session.classifier.enrolment
        found = ((name, own[-_MOST_COMPARED:]) for name, own in enrolment.listing().items())
        return {name: [*filter(None, (self._look_of(e["id"]) for e in own))] for name, own in found}

    def _read_look(self, id: str) -> Look | None:
        with suppress(InputError):
            if path := self._session.picture_of(id):
                depth = self._session.classifier.reader.bit_depth
                return Look.of(load_image(Path(split_part(path)[0]), depth, SIDE))
        return None


def _described(region: WatchedRegion, ids: dict[tuple[str, str], str]) -> dict[str, object]:
    """Describe a region by the encoder's latest answer, which its state follows after the hold."""
    result = region.result
    return {
        "name": region.name,
        "edges": region.edges,
        "answer": result and result.label,
        "confidence": result and result.confidence,
        "likeliest": [name for name, _ in result.best_scores(6)] if result else [],
        "example": result and ids.get((str(result.nearest_label), str(result.nearest_name))),
    }
