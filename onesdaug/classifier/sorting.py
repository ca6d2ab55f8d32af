"""Copying classified images into a folder for each answer, as `classify --sort-into` does."""

from __future__ import annotations

import filecmp
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.files import is_writable, key_of, staged

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$')
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST = 60


class Sorter:
    """Copies images into a folder. It never moves or replaces a file."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        if folder.is_file() or not is_writable(folder):
            raise InputError(f"--sort-into needs a folder that can be written, and not {folder}.")
        labels = {*classes, UNKNOWN}
        cases = Counter(label.casefold() for label in labels)
        self._places = {
            label: folder / _folder_name(label, is_unique=cases[label.casefold()] == 1)
            for label in labels
        }
        if links := [place for place in self._places.values() if place.is_symlink()]:
            raise InputError(f"{links[0]} is a link, and may lead out of {folder}. Remove it.")
        self.copied = 0

    def copy(self, image: Path, label: str) -> None:
        """Copy an image to its answer's folder, under a new name if another file has its own."""
        self._places[label].mkdir(parents=True, exist_ok=True)
        for number in count(1):
            name = image.name if number == 1 else f"{image.stem}-{number}{image.suffix}"
            target = self._places[label] / name
            try:
                target.touch(exist_ok=False)  # This claims the name, against another run too.
            except FileExistsError:
                if target.is_file() and filecmp.cmp(image, target, shallow=False):
                    return
                continue
            try:
                with staged(target) as scratch:
                    shutil.copyfile(image, scratch)
                shutil.copystat(image, target)
            except BaseException:
                target.unlink()
                raise
            self.copied += 1
            return


def _folder_name(label: str, *, is_unique: bool) -> str:
    """Return a name that is one folder on any system. Different classes get different ones."""
    plain = _UNSAFE.sub("_", label)[:_LONGEST]
    if plain == label and (is_unique or label == UNKNOWN) and not _DEVICES.fullmatch(label):
        return label
    return f"{plain.replace('.', '_')}-{key_of(label)[:6]}"
