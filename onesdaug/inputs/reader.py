"""The options that say which images are read, and how."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Integral
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from PIL import Image

from onesdaug import progress
from onesdaug.engines.host import thread_limit
from onesdaug.errors import InputError, option
from onesdaug.inputs.images.bit_depth import LEAST_CERTAIN
from onesdaug.inputs.images.decoding import (
    ImageFile,
    ImageLike,
    as_image,
    content_hash,
    in_memory,
    is_readable_only_once,
    largest_deep_value,
)
from onesdaug.inputs.images.region import Regions

LabelFrom = Literal["folder", "top", "path"]
log = logging.getLogger(__name__)
_NEVER_DEEP = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".heic", ".avif")
_NEAR_THE_TOP = 0.75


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


class Source(NamedTuple):
    """An image that has not been read yet, with what is known about it."""

    image: ImageLike
    label: str | None = None
    name: str | None = None
    """What to call it, if not by its file."""


@dataclass(frozen=True)
class Reader:
    """Chooses, labels and decodes images. Most fields are the flags of the same names."""

    bit_depth: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    label: str | None = None
    label_from: LabelFrom | None = None
    label_column: str | None = None
    file_column: str | None = None
    exact_labels: bool = False
    regions: Regions = field(default_factory=dict, compare=False)
    """What the names in a list's column `region` stand for."""
    videos: bool = field(default=False, compare=False)
    """Whether a video stands for some of its frames."""
    checks_first: bool = field(default=False, compare=False)
    """Whether its sources are files, all of which are decoded before the first is used."""
    skipped: SkippedFiles | None = field(default=None, compare=False)
    """Where to list the files that cannot be read. With None, such a file is an error."""
    remedy: str = field(default="", compare=False)
    """A sentence to end that error with."""

    def __post_init__(self) -> None:
        depth = self.bit_depth
        if depth is not None and not (isinstance(depth, Integral) and 8 <= int(depth) <= 32):
            raise InputError(f"{option('bit_depth')} is from 8 to 32 (got {depth!r}).")

    def load(self, image: ImageLike) -> Image.Image:
        """Decode one image as upright sRGB, or raise `InputError` with the reason."""
        return as_image(image, self.bit_depth)

    def with_depth_of(self, images: Iterable[ImageLike]) -> Reader:
        """Return a copy with the bit depth that these images settle, unless it has one."""
        return self if self.bit_depth else replace(self, bit_depth=depth_of(images))

    def file(self, path: Path) -> ImageFile:
        """Return a file with its digest, by which its features are cached."""
        return ImageFile.at(path, self.bit_depth)

    def files(self, paths: Sequence[Path]) -> list[ImageFile]:
        """Return each file with its digest. None is decoded."""
        files = list[ImageFile]()
        for path in paths:
            progress.update("reading the images", len(files), len(paths))
            files.append(self.file(path))
        return files

    def check(self, paths: Iterable[Path]) -> list[ImageFile]:
        """Return what `files` does, but decode each too, to name a bad one before the long work."""

        def checked(path: Path) -> list[ImageFile]:
            try:
                self.load(content := in_memory(path, self.bit_depth))
            except InputError as error:
                self.skip(path, error)
                return []
            digest = content_hash(content, self.bit_depth)
            return [ImageFile(path.absolute(), digest, self.bit_depth)]

        files = list[ImageFile]()
        with ThreadPoolExecutor(decoding_threads()) as pool:
            for found in pool.map(checked, paths):
                files += found
                progress.update("checking the images", len(files))
        return files

    def skip(self, image: object, error: InputError) -> None:
        """List an image that cannot be read, or raise its error if none may be skipped."""
        if not self.skipped:
            raise InputError(f"{error} {self.remedy}".strip()) from error
        self.skipped.add(image, str(error))

    def without_labels(self) -> Reader:
        """Return a copy without the options that say where a dataset's labels are."""
        return replace(self, label=None, label_from=None, label_column=None, file_column=None)

    def takes(self, relative: PurePath | str) -> bool:
        """Return whether the patterns keep a file, given its path below the folder being read."""
        included = not self.include or _matches(relative, self.include)
        return included and not self.excludes(relative)

    def singles_out(self, relative: PurePath) -> bool:
        """Return whether `include` asks for a file by more than its folder and its extension."""
        other = relative.with_name(f"\0{relative.suffix}")
        return any(_matches(relative, [one]) and not _matches(other, [one]) for one in self.include)

    def excludes(self, relative: PurePath | str) -> bool:
        """Return whether `exclude` names a file or a folder."""
        return _matches(relative, self.exclude)

    @property
    def among(self) -> str:
        """Words to follow "no images" in a message, if patterns may be the cause."""
        return " that --include and --exclude keep" if self.include or self.exclude else ""


DEFAULT_READER = Reader()


def decoding_threads() -> int:
    """Return how many images to decode at once, when all are read before a run."""
    return min(thread_limit() or os.cpu_count() or 1, 4)


def _matches(relative: PurePath | str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches any run of the path's parts, in either case."""
    return any(fnmatchcase(_parts(relative), f"*{_parts(pattern)}*") for pattern in patterns)


def _parts(path: PurePath | str) -> str:
    text = str(path).replace("\\", "/").removeprefix("./").removeprefix("**/")
    return f"/{text.strip('/').lower()}/"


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


def depth_of(images: Iterable[ImageLike]) -> int | None:
    """Return the depth that the brightest pixel of the 16-bit images settles, if there is one.

    Highlights come near the top of a camera's range. A set that stops well short of every usual
    depth may be dark or shallow, and only the user knows which.
    """
    largest = 0
    for image in filter(_may_be_deep, images):
        with suppress(InputError):  # It is reported when it is read.
            largest = max(largest, largest_deep_value(image))
        if largest >= LEAST_CERTAIN:
            return 16
    return next((n for n in (8, 10, 12, 14) if _NEAR_THE_TOP <= largest / 2**n < 1), None)


def _may_be_deep(image: ImageLike) -> bool:
    if isinstance(image, str | os.PathLike):
        return Path(image).suffix.lower() not in _NEVER_DEEP
    return not is_readable_only_once(image)
