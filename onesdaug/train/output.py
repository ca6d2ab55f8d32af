"""The folder in which `adapt` and `distill` save an encoder, and then export it as a bundle."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onesdaug.bundle.manifest import MANIFEST
from onesdaug.errors import InputError, OnesdaugError, explain


def check_own_folder(out: Path, weights: str, command: str) -> None:
    """Refuse a folder with a bundle that lacks the file `weights`, which `command` writes."""
    if (out / MANIFEST).exists() and not (out / weights).exists():
        raise InputError(f"{out} holds a bundle that `{command}` did not make. Give another --out.")


@contextmanager
def keeping_weights(remedy: str) -> Iterator[None]:
    """Add to an error after the training how to finish without training again."""
    try:
        yield
    except (OnesdaugError, OSError, MemoryError) as error:
        raise OnesdaugError(f"{explain(error)}\n{remedy}") from error
