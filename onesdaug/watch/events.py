"""An event, and what may listen to one enrolment's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onesdaug.inputs.images.region import Region
from onesdaug.watch.follower import Scene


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
    region: str | None = None
    """The named region that it is in, if there are any."""
    time: str | None = None
    """For a live source, when the state began, in ISO 8601 with its offset."""


class Listener:
    """Is told what happens, on the watcher's thread. Each method does nothing unless overridden."""

    def on_regions(self, names: Sequence[str | None]) -> None:
        """Take the names of the regions, or None if there are none, as the enrolment changes."""

    def on_event(self, event: Event, scene: Scene | None, edges: Region | None) -> None:
        """Take an event, with the scene that decided it unless it is an outage."""

    def on_confidence(self, event: Event) -> None:
        """Take a region's last event again, now that the confidence of that state has moved."""
