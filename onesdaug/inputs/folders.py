"""Finding the images in folders, among all else that people and systems leave there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onesdaug.errors import InputError

SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# The first bytes of image files. TIFF's are left out because raw camera files share them, and
# BMP's because a text file can begin with them.
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|....ftyp(avif|heic|heix|mif1)", re.DOTALL
)


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """Return a folder's sorted names, less hidden ones, and whether each is a folder."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())
                for entry in entries
                if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS
            )
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Check the path and its permissions."
        ) from error


def _is_image(path: Path) -> bool:
    """Recognise an image by its extension, or else its first bytes. `a.jpg.bak` does not count."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if any(suffix.lower().rstrip("~") in SUFFIXES for suffix in path.suffixes):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return False


def _leads_back(folder: Path, within: Path) -> bool:
    return folder.is_symlink() and within.resolve().is_relative_to(folder.resolve())


def images_in(folder: Path) -> list[Path]:
    """Return the image files directly in a folder, sorted by name."""
    files = (folder / name for name, is_folder in _entries(folder) if not is_folder)
    return list(filter(_is_image, files))


def subfolders(folder: Path) -> list[Path]:
    """Return a folder's subfolders, sorted by name, less links that lead back up the tree."""
    found = (folder / name for name, is_folder in _entries(folder) if is_folder)
    return [path for path in found if not _leads_back(path, folder)]


def walk(path: Path, without: Path | None = None) -> Iterator[Path]:
    """Yield a file itself, or a folder's images and then its subfolders', skipping `without`."""
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Give an image, or a folder of them.")
    if not os.path.isdir(path):
        yield path
        return
    pending = [(path, frozenset([without.resolve()] if without else []))]
    while pending:
        folder, closed = pending.pop()
        if (real := folder.resolve()) in closed:  # Links can also make a loop between them.
            continue
        for name, is_folder in _entries(folder):
            if not is_folder and _is_image(folder / name):
                yield folder / name
        pending += [(inner, closed | {real}) for inner in reversed(subfolders(folder))]


def images_under(paths: Sequence[Path], without: Path | None = None) -> Iterable[Path]:
    """Return the images of several files and folders, listed anew and lazily on each iteration.

    A path that has none is refused at once.
    """

    class Listing:
        def __iter__(self) -> Iterator[Path]:
            return (image for path in paths for image in walk(path, without))

    for path in paths:
        if next(walk(path, without), None) is None:
            raise InputError(f"There are no images in {path}. Give another folder.")
    return Listing()
