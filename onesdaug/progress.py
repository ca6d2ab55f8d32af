"""How a long job reports what it is doing, as `logging` records that the command line draws."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LOGGER = logging.getLogger(__name__)
_HIDDEN = ContextVar("hidden", default=False)


def update(activity: str, done: int = 0, total: int | None = None) -> None:
    """Report that the job is doing `activity`, and has finished `done` of `total` units."""
    if not _HIDDEN.get():
        LOGGER.debug(activity, extra={"done": done, "total": total})


@contextmanager
def hidden() -> Iterator[None]:
    """Drop the updates of a block that is only one step of a larger activity."""
    token = _HIDDEN.set(True)
    try:
        yield
    finally:
        _HIDDEN.reset(token)
