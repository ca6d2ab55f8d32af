"""The places in the server's queue, some of which are kept for small requests."""

from __future__ import annotations

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.types import Scope

SCOPE_KEY = "onesdaug.place"
_SMALL_IMAGES, _SMALL_BYTES, _SMALL_PIXELS = 16, 8 << 20, 16_000_000
"""A request that passes any of these is large."""


@dataclass
class Places:
    """Counts the requests in hand. Only the event loop's thread may use it."""

    most: int
    held: set[Place] = field(default_factory=set)
    large: set[Place] = field(default_factory=set)
    large_uploads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


@dataclass(eq=False)
class Place:
    """One request's place, from its first byte to its reply."""

    places: Places
    arrival: float = field(default_factory=time.monotonic)

    @property
    def is_large(self) -> bool:
        """Whether the request has been found to be large."""
        return self in self.places.large

    def take(self) -> None:
        """Join the queue, or raise a 503 if it is full."""
        _join(self.places.held, self, self.places.most, "The queue is full.")

    def weigh(self, *, images: int = 0, size: int = 0, pixels: int = 0) -> None:
        """Note what the request is now known to hold. A large one may find no room: a 503."""
        if images > _SMALL_IMAGES or size > _SMALL_BYTES or pixels > _SMALL_PIXELS:
            most = self.places.most - self.places.most // 4
            _join(self.places.large, self, most, "The queue is full for requests this large.")

    def turn(self) -> AbstractAsyncContextManager[None]:
        """Wait to store a piece of the body. Large uploads take turns, to leave the loop free."""
        return self.places.large_uploads if self.is_large else nullcontext()

    def leave(self) -> None:
        """Give the place up, if it was taken."""
        self.places.held.discard(self)
        self.places.large.discard(self)


def place_of(scope: Scope) -> Place:
    """Return the place that `Guard` gave a request."""
    place: Place = scope[SCOPE_KEY]
    return place


def _join(group: set[Place], place: Place, most: int, full: str) -> None:
    if place not in group and len(group) >= most:
        raise HTTPException(503, f"{full} Try again shortly.", {"Retry-After": "1"})
    group.add(place)
