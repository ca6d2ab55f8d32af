"""Copying classified images into a folder for each answer, as `classify --sort-into` does.

A hidden record in the folder lists the copies that were made. Each is listed before it gets its
name, and gets its name only once it is whole, so a run may be killed at any moment.
"""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.files import PARTIAL_SUFFIX, is_writable, key_of, locked, staged, write_atomically
from onesdaug.inputs.images.decoding import ImageFile
from onesdaug.schema import refuse_newer

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_RECORD = ".onesdaug-sorted"
_HEADER = json.dumps({"version": FORMAT_VERSION})
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$')
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST = 60


class _Copy(NamedTuple):
    """One line of the record. The copy is ours only while the file there has this digest."""

    folder: str
    file: str
    original: str
    """The name of the image's own file. The copy's may have a number added."""
    digest: str


class Sorter:
    """Keeps one copy of each image in its answer's folder. It moves only its own copies."""

    def __init__(
        self, root: Path, folders: dict[str, str], earlier: list[_Copy], record: IO[str]
    ) -> None:
        self.copied = self.moved = 0
        self._root, self._folders, self._record = root, folders, record
        self._unseen: dict[str, list[_Copy]] = defaultdict(list)
        """By digest, the copies from earlier runs of the images that this run has yet to sort."""
        for copy in earlier:
            self._unseen[copy.digest].append(copy)
        self._present: set[tuple[str, str, str | None]] = set()
        """The folder, original name and digest of each file that is known to be in place."""
        self._tried: Counter[tuple[str, str]] = Counter()
        """For a folder and an original name, how many of its numbered forms are taken."""

    def place(self, image: Path, label: str) -> None:
        """Put an image's copy in its answer's folder, and take our copies out of the others."""
        if not (digest := _digest(image)):
            log.warning(f"{image} is gone, so it is not copied.")
            return
        folder = self._folders[label]
        for copy in self._unseen.pop(digest, ()):
            self._bring(copy, folder)
        if target := self._claim(folder, image.name, digest):
            whole = self._root / f"{_RECORD}{PARTIAL_SUFFIX}"
            with staged(whole) as scratch:
                shutil.copyfile(image, scratch)
            shutil.copystat(image, whole)
            whole.rename(target)
            self.copied += 1

    def _bring(self, copy: _Copy, folder: str) -> None:
        """Move an earlier copy to this folder, unless it has been changed or is there already."""
        path, place = self._root / copy.folder / copy.file, self._root / folder
        if path.is_symlink() or path.parent.is_symlink() or _digest(path) != copy.digest:
            return
        if place.exists() and place.samefile(path.parent):  # Some disks ignore a name's case.
            self._present.add((folder, copy.original, copy.digest))
            return
        if target := self._claim(folder, copy.original, copy.digest):
            path.rename(target)
        else:
            path.unlink()
        self.moved += 1

    def _claim(self, folder: str, original: str, digest: str) -> Path | None:
        """Record a free name for a copy and return its path, or None if the folder has one."""
        stem, suffix = os.path.splitext(original)
        while (folder, original, digest) not in self._present:
            self._tried[folder, original] += 1
            number = self._tried[folder, original]
            path = self._root / folder / (f"{stem}-{number}{suffix}" if number > 1 else original)
            if not os.path.lexists(path):
                self._record.write(_line(_Copy(folder, path.name, original, digest)))
                self._record.flush()
                self._present.add((folder, original, digest))
                path.parent.mkdir(exist_ok=True)
                return path
            self._present.add((folder, original, _digest(path)))
        return None


@contextmanager
def sorting_into(root: Path, classes: Sequence[str]) -> Iterator[Sorter]:
    """Yield a sorter for this folder, once no other run is sorting into it."""
    if root.is_file() or not is_writable(root):
        raise InputError(f"--sort-into needs a folder that can be written, and not {root}.")
    labels = {*classes, UNKNOWN}
    cases = Counter(label.casefold() for label in labels)
    folders = {one: _folder_name(one, is_unique=cases[one.casefold()] == 1) for one in labels}
    if links := [root / name for name in folders.values() if (root / name).is_symlink()]:
        raise InputError(f"{links[0]} is a link, and may lead out of {root}. Remove it.")
    busy, file = f"Waiting for another run that is sorting into {root}.", root / f"{_RECORD}.jsonl"
    with locked(root / f"{_RECORD}.lock", busy, abandoned=f"*{_RECORD}*", waits=True):
        earlier = _read(file)
        with file.open("a", encoding="ascii") as record:
            yield (sorter := Sorter(root, folders, earlier, record))
        if earlier:
            _tidy(file, rewrite=bool(sorter.moved), folders={copy.folder for copy in earlier})


def _read(record: Path) -> list[_Copy]:
    """Return the last line about each path. A line that was cut short or damaged is left out."""
    if not record.exists():
        write_atomically(record, _HEADER)
    copies = {}
    for line in record.read_bytes().splitlines():
        try:
            fields = json.loads(line)
        except ValueError:
            continue
        refuse_newer(record, fields, FORMAT_VERSION)
        if isinstance(fields, list) and len(fields) == 4 and all(map(_is_name, fields)):
            copies[fields[0], fields[1]] = _Copy(*fields)
    return list(copies.values())


def _tidy(record: Path, *, rewrite: bool, folders: set[str]) -> None:
    """Remove the folders that our copies have left empty, and then the lines of moved copies."""
    for folder in folders:
        with suppress(OSError):  # It is not empty.
            (record.parent / folder).rmdir()
    if rewrite:
        kept = [one for one in _read(record) if (record.parent / one.folder / one.file).exists()]
        write_atomically(record, _HEADER + "".join(map(_line, kept)))


def _line(copy: _Copy) -> str:
    return f"\n{json.dumps(copy)}"  # The break comes first, in case the last line was cut short.


def _is_name(field: object) -> bool:
    return isinstance(field, str) and field not in ("", "..") and Path(field).name == field


def _digest(path: Path) -> str | None:
    """Return a hash of a file's bytes, or None if there is no such file that can be read."""
    try:
        return ImageFile.at(path).digest.hex()
    except InputError:
        return None


def _folder_name(label: str, *, is_unique: bool) -> str:
    """Return a name that is one folder on any system. Different classes get different ones."""
    plain = _UNSAFE.sub("_", label)[:_LONGEST]
    if plain == label and (is_unique or label == UNKNOWN) and not _DEVICES.fullmatch(label):
        return label
    return f"{plain.replace('.', '_')}-{key_of(label)[:6]}"
