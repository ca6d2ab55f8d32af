"""The latest events of one enrolment, each with its frame, in a folder that outlasts a kill."""

from __future__ import annotations

import logging
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from typing_extensions import override

from onesdaug.errors import InputError, explain
from onesdaug.files import remove_abandoned, write_atomically
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.video import Frame
from onesdaug.inputs.video.clips import as_jpeg
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import read_json
from onesdaug.watch.events import Event, Listener
from onesdaug.watch.follower import Scene

log = logging.getLogger(__name__)
MOST_EVENTS, MOST_BYTES = 200, 100 << 20
_MOST_UNWRITTEN = 32
"""If the disk is this far behind, an event is left out, so that the watcher never waits."""
_REMEDY = "Delete it, which loses only the history of events."


class LoggedEvent(Schema):
    """An event, and the frame on which the encoder decided it."""

    frame: str
    """The frame's token, which is also its file's name without the extension."""
    size: int
    event: Event
    edges: Region | None


class _Log(Schema):
    version: Literal[1] = 1
    events: list[LoggedEvent]


class EventLog(Listener):
    """Keeps the last `MOST_EVENTS`, within `MOST_BYTES`. A thread of its own does the writing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "events.json"
        self.events: list[LoggedEvent] = []
        """The oldest first. It is replaced and never changed, so any thread may read it."""
        if self._file.exists():
            refuse_newer(self._file, data := read_json(self._file, _REMEDY), 1)
            self.events = validate(_Log, data, f"{self._file} is damaged. {_REMEDY}").events
        remove_abandoned(folder)
        self._writer, self._room = ThreadPoolExecutor(1), threading.Semaphore(_MOST_UNWRITTEN)
        self._last: tuple[Frame, LoggedEvent] | None = None
        self._has_warned = False

    def close(self) -> None:
        """Wait until every event has been written."""
        self._writer.shutdown()

    @override
    def on_event(self, event: Event, scene: Scene | None, edges: Region | None) -> None:
        if scene and self._room.acquire(blocking=False):
            self._writer.submit(self._try_to_add, event, scene.frame, edges)

    def jpeg(self, token: str) -> bytes:
        """Return the frame of an event that is still kept."""
        if not any(one.frame == token for one in self.events):
            raise InputError("That event is too old, and its frame is no longer kept.")
        return (self._folder / f"{token}.jpg").read_bytes()

    def _try_to_add(self, event: Event, frame: Frame, edges: Region | None) -> None:
        try:
            self._add(event, frame, edges)
            self._has_warned = False
        except OSError as error:
            if not self._has_warned:
                log.warning(f"Events are not being kept in {self._folder}: {explain(error)}")
            self._has_warned = True
        finally:
            self._room.release()

    def _add(self, event: Event, frame: Frame, edges: Region | None) -> None:
        if self._last and self._last[0] is frame:  # Several regions may change in one frame.
            token, size = self._last[1].frame, self._last[1].size
        else:
            token, size = f"event-{secrets.token_hex(6)}", len(jpeg := as_jpeg(frame))
            write_atomically(self._folder / f"{token}.jpg", jpeg)
        self._last = frame, LoggedEvent(frame=token, size=size, event=event, edges=edges)
        events = [*self.events, self._last[1]][-MOST_EVENTS:]
        while (
            len(events) > 1 and sum({one.frame: one.size for one in events}.values()) > MOST_BYTES
        ):
            del events[0]
        write_atomically(self._file, _Log(events=events).model_dump_json())
        self.events, kept = events, {one.frame for one in events}
        for file in self._folder.glob("event-*.jpg"):
            if file.stem not in kept:
                file.unlink()
