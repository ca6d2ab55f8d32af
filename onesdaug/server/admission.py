"""The slots in the server's queue, some of which are kept for small requests."""

from __future__ import annotations

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.types import Scope

SCOPE_KEY = "onesdaug.slot"
_SMALL_IMAGES, _SMALL_BYTES, _SMALL_PIXELS = 16, 8 << 20, 16_000_000
"""A request that passes any of these is large."""


@dataclass
class RequestQueue:
    """Counts the requests in hand. Only the event loop's thread may use it."""

    most: int
    held: set[QueueSlot] = field(default_factory=set)
    large: set[QueueSlot] = field(default_factory=set)
    large_uploads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


@dataclass(eq=False)
class QueueSlot:
    """One request's slot, from its first byte to its reply."""

    queue: RequestQueue
    arrival: float = field(default_factory=time.monotonic)

    @property
    def is_large(self) -> bool:
        """Whether the request has been found to be large."""
        return self in self.queue.large

    def take(self) -> None:
        """Join the queue, or raise a 503 if it is full."""
        _join(self.queue.held, self, self.queue.most, "The queue is full.")

    def record_size(self, *, images: int = 0, size: int = 0, pixels: int = 0) -> None:
        """Note what the request is now known to hold. A large one may find no room: a 503."""
        if images > _SMALL_IMAGES or size > _SMALL_BYTES or pixels > _SMALL_PIXELS:
            most = self.queue.most - self.queue.most // 4
            _join(self.queue.large, self, most, "The queue is full for requests this large.")

    def throttled(self) -> AbstractAsyncContextManager[None]:
        """Wait to store a piece of the body. Large uploads take turns, to leave the loop free."""
        return self.queue.large_uploads if self.is_large else nullcontext()

    def leave(self) -> None:
        """Give the slot up, if it was taken."""
        self.queue.held.discard(self)
        self.queue.large.discard(self)


def slot_of(scope: Scope) -> QueueSlot:
    """Return the slot that `Guard` gave a request."""
    slot: QueueSlot = scope[SCOPE_KEY]
    return slot


def _join(group: set[QueueSlot], slot: QueueSlot, most: int, full: str) -> None:
    if slot not in group and len(group) >= most:
        raise HTTPException(503, f"{full} Try again shortly.", {"Retry-After": "1"})
    group.add(slot)
