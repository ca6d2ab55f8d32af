"""Finding the images in folders, among all else that people and systems leave there."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.files import open_limited
from onesdaug.inputs.reader import DEFAULT_READER, PassedOver, Reader, SkippedFiles
from onesdaug.inputs.video import VideoSource
from onesdaug.installation import install_command

log = logging.getLogger(__name__)
SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)
VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3gp .asf .avi .dav .flv .h264 .h265 .hevc .m2ts .m4v .mjpeg .mjpg .mkv .mov .mp4 "
    ".mpeg .mpg .mts .ts .webm .wmv .y4m".split()
)
_RAW_PHOTOS = (".cr3", ".hif")
"""Photos in a video's container, which FFmpeg would take for videos."""
_BINARY = re.compile(rb"[\0-\x08]")
_LIVE_SECONDS, _LIVE_ENDING = 4.5, re.compile(r"(_hevc|\.heic|\.jpe?g)$")
"""The longest clip of a Live Photo, and what exporting may add to its photo's name."""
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
    if path.suffix.lower() in VIDEO_SUFFIXES or _is_backup(path):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return starts_as_image(file.read(12))
    except OSError:
        return False


def is_video(path: Path) -> bool:
    """Recognise a video by its extension, or else by whether FFmpeg finds one in it."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or suffix in _RAW_PHOTOS:
        return False
    if suffix in VIDEO_SUFFIXES and suffix != ".ts":  # That is also TypeScript's.
        return True
    try:
        with open_limited(path, sys.maxsize) as file:
            start = file.read(512)
    except OSError:
        return False
    if starts_as_image(start) or not _BINARY.search(start):
        return False
    return suffix == ".ts" or _seconds_of_video(path) is not None


def videos_among(files: Sequence[Path], reader: Reader) -> set[Path]:
    """Return a folder's videos that are to be read, which leaves out the clip of a Live Photo.

    Beside photos, they are read only if PyAV is installed.
    """
    if not reader.videos:
        return set()
    videos = {file for file in files if not _is_backup(file) and is_video(file)}
    photos = {file.stem.lower() for file in files if file.suffix.lower() in SUFFIXES}
    if videos and photos and not find_spec("av"):
        log.warning(f"Videos such as {min(videos)} are left out. Run: {install_command('watch')}")
        return set()
    return {video for video in videos if not _is_live_photo(video, photos)}


def kind_passed_over(file: Path, reader: Reader) -> str:
    """Return what a file is that a folder's reading left out, for `PassedOver`."""
    if _is_backup(file) or not is_video(file):
        return "files that are not images"
    return "the clips of Live Photos" if reader.videos and find_spec("av") else "videos"


def _is_backup(path: Path) -> bool:
    """Return whether a name is like `a.jpg.bak` or `a.mp4.part`."""
    *inner, last = [suffix.lower() for suffix in path.suffixes] or [""]
    known = SUFFIXES | VIDEO_SUFFIXES
    return last not in known and any(suffix.rstrip("~") in known for suffix in (*inner, last))


def _is_live_photo(video: Path, photos: set[str]) -> bool:
    """Return whether a video is the few seconds that a phone saved beside one of these photos."""
    stem = video.stem.lower()
    if photos.isdisjoint({stem, _LIVE_ENDING.sub("", stem), video.name.lower()}):
        return False
    return 0 < (_seconds_of_video(video) or 0) <= _LIVE_SECONDS


def _seconds_of_video(path: Path) -> float | None:
    """Return the length that a video states, or 0 if none. Return None if it is no video."""
    if not find_spec("av") or not path.is_file():
        return None
    return _probed(path.absolute(), path.stat().st_mtime_ns)


@lru_cache(100_000)  # A folder is listed several times.
def _probed(path: Path, changed: int) -> float | None:
    try:
        with VideoSource(str(path)).opened() as video:
            return video.stated_seconds or 0.0
    except InputError:
        return None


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
            if reader.skipped or os.path.lexists(folder):  # One that has just gone is no error.
                reader.skip(folder, error)
            continue
        yield folder, [path for path, is_folder in entries if not is_folder]
        inner = [path for path, is_folder in entries if is_folder and not _leads_back(path, folder)]
        pending += reversed([(path, above | {real}) for path in inner if not skips(path)])


def walk(
    path: Path,
    reader: Reader = DEFAULT_READER,
    without: Path | None = None,
    passed: PassedOver | None = None,
) -> Iterator[Path]:
    """Yield a file itself, or the images that the reader keeps under a folder, less `without`."""
    if not os.path.isdir(path):
        yield path
        return
    closed = without and without.resolve()

    def skips(folder: Path) -> bool:
        return folder.resolve() == closed or reader.excludes(folder.relative_to(path))

    for _, files in tree(path, skips, reader):
        videos = videos_among(files, reader)
        for file in files:
            if not reader.takes(file.relative_to(path)):
                continue
            if file in videos or is_image(file):
                yield file
            elif passed:
                passed.add(kind_passed_over(file, reader), file)


def images_under(
    paths: Sequence[Path], reader: Reader = DEFAULT_READER, without: Path | None = None
) -> Iterable[Path]:
    """Return the images of several files and folders, listed anew and lazily on each iteration.

    A path that has none is refused at once. The first whole listing says what it passed over.
    """

    class Listing:
        has_told = False

        def __iter__(self) -> Iterator[Path]:
            passed = None if self.has_told else PassedOver()
            for path in paths:
                yield from walk(path, reader, without, passed)
            if passed and not self.has_told:
                self.has_told = True
                for sentence in passed.sentences():
                    log.info(sentence)

    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Give an image, or a folder of them.")
        # The listing itself reports what is unreadable.
        unheard = SkippedFiles() if reader.skipped else None
        if not any(walk(path, replace(reader, skipped=unheard), without, passed := PassedOver())):
            none = f"There are no images in {path}{reader.among}. Give another folder."
            raise InputError(" ".join([none, *passed.sentences()]))
    return Listing()
