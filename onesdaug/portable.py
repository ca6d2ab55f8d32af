"""Storing a path in a file that may be copied elsewhere, without saying whose machine made it."""

from __future__ import annotations

import os
from pathlib import Path

from onesdaug.files import DATA

_BESIDE, _SHIPPED, _HOME = "here:", "onesdaug:", "~/"


def portable(path: str, folder: Path) -> str:
    """Return how a file in `folder` stores a path. Anything but an absolute path stays as it is.

    The path becomes relative to the package's data, the home folder, or else `folder`.
    """
    if not os.path.isabs(path):
        return path
    given, folder = Path(os.path.abspath(path)), Path(os.path.abspath(folder))
    home = Path(os.path.expanduser("~"))
    if given.is_relative_to(shipped := os.path.abspath(DATA)):
        return _SHIPPED + given.relative_to(shipped).as_posix()
    if given.is_relative_to(home) and not given.is_relative_to(folder):
        return _HOME + given.relative_to(home).as_posix()
    if given.anchor != folder.anchor:  # Another drive, on Windows.
        return _BESIDE + given.name
    return _BESIDE + Path(os.path.relpath(given, folder)).as_posix()


def located(stored: str, folder: Path) -> str:
    """Undo `portable` for a file that is now in `folder`."""
    for prefix, base in ((_BESIDE, folder), (_SHIPPED, DATA), (_HOME, os.path.expanduser("~"))):
        if stored.startswith(prefix):
            return os.path.abspath(os.path.join(base, stored.removeprefix(prefix)))
    return stored


def bare(name: str) -> str:
    """Return the last part of an absolute path, and any other name as it is."""
    return Path(name).name if os.path.isabs(name) else name
