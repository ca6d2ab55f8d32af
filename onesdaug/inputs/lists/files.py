"""Matching the paths in a list to files, although the list may come from another machine."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

from onesdaug.inputs.folders.listing import SUFFIXES, VIDEO_SUFFIXES, walk
from onesdaug.inputs.video.clips import file_of
from onesdaug.text import unescaped


class Match(NamedTuple):
    """The files that a listed path may mean."""

    files: list[Path]
    dropped: int = 0
    """How many of the path's first folders were left off to find them."""


class FileFinder:
    """Finds a listed path by the longest ending of it that is under a folder of images.

    A name may differ from its file's in the encoding of accents. Failing that, it may lack its
    extension, and failing that, differ in case or in a number's leading zeros.
    """

    def __init__(self, listing: Path, images: Path | None) -> None:
        beside = listing.parent
        usual = [beside / "images", beside / ".." / "images", beside / listing.stem, beside]
        self.roots = [images] if images else [root for root in usual if os.path.isdir(root)]
        """The folders that may hold the images, the likeliest first."""
        self._searches = images is not None
        self._entries, self._below = cache(_entries), cache(_below)

    def is_file(self, cell: str, row: Sequence[str]) -> bool:
        """Return whether a cell names a file, with any cell of its row as the class's folder."""
        found = (self.find(root, cell, label) for root in self.roots for label in row[:8])
        return bool(cell) and any(one.files for one in found)

    def find(self, root: Path, name: str, label: str) -> Match:
        """Return the files that `name` may mean. They may be in a folder named `label`.

        A video's frame keeps its time, as in `clip.mp4#t=3.00`, and a region its edges.
        """
        time = name.removeprefix(file_of(name))
        for path in _readings(name.removesuffix(time)):
            if (match := self._find(root, path, label)).files:
                return (
                    match._replace(files=[Path(f"{one}{time}") for one in match.files])
                    if time
                    else match
                )
        return Match([])

    def _find(self, root: Path, name: str, label: str) -> Match:
        forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
        places = (folder / form for form in dict.fromkeys(forms) for folder in (root, root / label))
        if exact := next(filter(os.path.isfile, places), None):
            return Match([exact])
        parts = _parts(name)
        for dropped in range(len(parts)):
            for ending in (parts[dropped:], [label, *parts[dropped:]]):
                if files := self._at(root, ending):
                    return Match(files, dropped * (not _is_from_elsewhere(name)))
        if not (self._searches and parts):
            return Match([])
        folders = [_loose(part) for part in parts[-2::-1]]
        return Match(
            [
                file
                for file in self._below(root).get(_loose(Path(parts[-1]).stem), ())
                if file in self._at(file.parent, parts[-1:])
                and [_loose(one.name) for one in file.parents][: len(folders)] == folders
            ]
        )

    def _at(self, root: Path, parts: Sequence[str]) -> list[Path]:
        found = [root]
        for place, part in enumerate(parts, 1):
            tables = [self._entries(folder, place == len(parts)) for folder in found]
            keys = (0, _joined(part)), (1, _joined(part)), (2, _loose(part))
            found = [
                path for table in tables for path in next(filter(None, map(table.get, keys)), [])
            ]
        return found


def names_an_image(cell: str) -> bool:
    """Return whether a cell, in any of its readings, ends as an image or a video's frame does."""
    return any(map(_has_suffix, _readings(file_of(cell))))


def _has_suffix(path: str) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    return suffix in SUFFIXES or suffix in VIDEO_SUFFIXES


def _readings(name: str) -> Iterator[str]:
    """Yield the paths that a listed name may stand for, the likeliest first.

    A labelling tool gives a URL, perhaps with no host, and may put the file's path in its query.
    """
    if "://" not in name:
        yield name
    if "\\" in name:
        yield unescaped(name)
    if any(mark in name for mark in ("://", "?", "%")):
        address, _, query = name.partition("#")[0].partition("?")
        path = unquote(re.sub(r"^[^/]*://[^/]*", "", address))
        values = [one.partition("=")[2] or one for one in query.split("&")]
        inside = [way(one) for one in values for way in (unquote, unquote_plus)]
        inside = [one for one in inside if _has_suffix(one)]
        # Beside a query that names an image, `/files/1` is the server's route and no file.
        yield from [path] * (_has_suffix(path) or not inside) + inside


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _is_from_elsewhere(name: str) -> bool:
    return name.startswith(("/", "\\", "~")) or ":" in name


def _joined(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    return _joined(name).casefold().lstrip("0") if name[:1].isdigit() else _joined(name).casefold()


def _entries(folder: Path, files: bool) -> dict[tuple[int, str], list[Path]]:
    """Return a folder's files or its subfolders, by each spelling with its rank."""
    found = defaultdict(list)
    try:
        paths = sorted(folder.iterdir())
    except (OSError, ValueError):
        return {}
    for path in (path for path in paths if os.path.isdir(path) != files):
        keys = {(0, _joined(path.name)), (2, _loose(path.name))}
        if files and path.suffix.lower() in SUFFIXES:
            keys |= {(1, _joined(path.stem)), (2, _loose(path.stem))}
        for key in keys:
            found[key].append(path)
    return found


def _below(root: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for image in walk(root):
        found[_loose(image.stem)].append(image)
    return found
