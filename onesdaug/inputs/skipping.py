"""Going on past images that cannot be read, and listing them afterwards."""

from __future__ import annotations

import logging

from onesdaug.errors import InputError

log = logging.getLogger(__name__)


class SkippedFiles:
    """The unreadable images that a run went on without."""

    def __init__(self) -> None:
        self.files: list[dict[str, str]] = []

    def add(self, path: object, reason: str) -> None:
        """Record an image, and why it cannot be read."""
        self.files.append({"image": str(path), "reason": reason})

    def warning(self) -> str | None:
        """Return a message that lists them, or None if there are none."""
        count = f"{len(self.files)} file{'s' * (len(self.files) > 1)}"
        reasons = [file["reason"] for file in self.files]
        return "\n".join([f"Skipped {count}:", *reasons]) if reasons else None

    def refuse_all(self) -> InputError:
        """List them, and return the error for a run that could read no image at all."""
        log.warning(str(self.warning()))
        return InputError("None of the images can be read. Give others.")
