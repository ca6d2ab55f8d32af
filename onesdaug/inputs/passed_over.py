"""Counting what a dataset holds besides its examples, so that the user can be told."""

from __future__ import annotations

from collections import Counter
from pathlib import Path


class PassedOver:
    """The number of each kind of thing that was not read, with the first of each."""

    def __init__(self) -> None:
        self.lists: list[Path] = []
        """The files among them that may be lists of labels."""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, object] = {}

    def add(self, kind: str, item: object) -> None:
        """Count one item. `kind` is a plural, such as "files that are not images"."""
        self._counts[kind] += 1
        self._first.setdefault(kind, item)

    def sentences(self) -> list[str]:
        """Return a sentence for each kind."""
        return [
            f"Passed over {kind}: {self._first[kind]}"
            + (f" and {count - 1:,} more." if count > 1 else ".")
            for kind, count in self._counts.items()
        ]
