"""How library code says what it is doing, without printing."""

from __future__ import annotations


class Progress:
    """Receives reports from a long job. This base class ignores them."""

    def update(self, activity: str, done: int = 0, total: int | None = None) -> None:
        """Report that the job is doing `activity`, and has finished `done` of `total` units."""

    def note(self, message: str) -> None:
        """Report a result that is worth keeping on the screen."""

    def warn(self, message: str) -> None:
        """Report something that the user must not miss."""


SILENT = Progress()
