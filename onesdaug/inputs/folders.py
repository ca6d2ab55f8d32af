"""Finding the images in folders, among all else that people and systems leave there."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.skipping import SkippedFiles
from onesdaug.installation import install_command

log = logging.getLogger(__name__)
SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)
VIDEO_SUFFIXES = frozenset(".3gp .avi .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .webm .wmv".split())
_SYSTEM_FOLDERS = {
    *"__MACOSX __pycache__ lost+found $RECYCLE.BIN $Recycle.Bin RECYCLER".split(),
    *"@eaDir @tmp #recycle #snapshot @Recycle @Recently-Snapshot @__thumb".split(),  # Of a NAS.
    *("System Volume Information", "Network Trash Folder", "Temporary Items"),
}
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


def is_image(path: Path) -> bool:
    """Recognise an image by its extension, or else its first bytes. `a.jpg.bak` does not count."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if any(suffix.lower().rstrip("~") in SUFFIXES for suffix in path.suffixes):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return starts_as_image(file.read(12))
    except OSError:
        return False


def is_video(path: Path) -> bool:
    """Recognise a video by its extension."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def videos_among(files: Sequence[Path], reader: Reader) -> set[Path]:
    """Return a folder's videos that are to be read, which leaves out the clip of a Live Photo.

    Beside photos, they are read only if PyAV is installed.
    """
    if not (reader.videos and (videos := set(filter(is_video, files)))):
        return set()
    photos = {file.stem for file in files if file.suffix.lower() in SUFFIXES}
    videos = {video for video in videos if video.stem not in photos}
    if videos and photos and not find_spec("av"):
        log.warning(f"Videos such as {min(videos)} are left out. Run: {install_command('watch')}")
        return set()
    return videos


def starts_as_image(start: bytes) -> bool:
    """Return whether a file's first 12 bytes are those of a common image format."""
    return bool(_SIGNATURE.match(start))


def _leads_back(folder: Path, within: Path) -> bool:
    return folder.is_symlink() and within.resolve().is_relative_to(folder.resolve())


def images_in(folder: Path) -> list[Path]:
    """Return the image files directly in a folder, sorted by name."""
    files = (folder / name for name, is_folder in _entries(folder) if not is_folder)
    return list(filter(is_image, files))


def tree(
    root: Path, skips: Callable[[Path], bool], reader: Reader = DEFAULT_READER
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder with its files, depth first and by name, less the subfolders to skip.

    A folder that cannot be listed is an error, unless the reader skips what it cannot read.
    """
    pending = [(root, frozenset[Path]())]
    while pending:
        folder, above = pending.pop()
        if (real := folder.resolve()) in above:  # Links can also make a loop between them.
            continue
        try:
            entries = [(folder / name, is_folder) for name, is_folder in _entries(folder)]
        except InputError as error:
            reader.skip(folder, error)
            continue
        yield folder, [path for path, is_folder in entries if not is_folder]
        inner = [path for path, is_folder in entries if is_folder and not _leads_back(path, folder)]
        pending += reversed([(path, above | {real}) for path in inner if not skips(path)])


def walk(
    path: Path, reader: Reader = DEFAULT_READER, without: Path | None = None
) -> Iterator[Path]:
    """Yield a file itself, or the images that the reader keeps under a folder, less `without`."""
    if not os.path.lexists(path) and not reader.skipped:
        raise InputError(f"{path} does not exist. Give an image, or a folder of them.")
    if not os.path.isdir(path):
        yield path
        return
    closed = without and without.resolve()

    def skips(folder: Path) -> bool:
        return folder.resolve() == closed or reader.excludes(folder.relative_to(path))

    for _, files in tree(path, skips, reader):
        videos = videos_among(files, reader)
        taken = (file for file in files if reader.takes(file.relative_to(path)))
        yield from (file for file in taken if file in videos or is_image(file))


def images_under(
    paths: Sequence[Path], reader: Reader = DEFAULT_READER, without: Path | None = None
) -> Iterable[Path]:
    """Return the images of several files and folders, listed anew and lazily on each iteration.

    A path that has none is refused at once.
    """

    class Listing:
        def __iter__(self) -> Iterator[Path]:
            return (image for path in paths for image in walk(path, reader, without))

    for path in paths:
        # The listing itself reports what is unreadable.
        unheard = SkippedFiles() if reader.skipped and os.path.lexists(path) else None
        if next(walk(path, replace(reader, skipped=unheard), without), None) is None:
            raise InputError(f"There are no images in {path}{reader.among}. Give another folder.")
    return Listing()
