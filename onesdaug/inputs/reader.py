"""The one way in which images are read: from any source, as a lazy stream."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain
from numbers import Integral
from pathlib import Path, PurePath
from typing import Generic, Literal, NamedTuple, TypeVar

from PIL import Image

from onesdaug import progress
from onesdaug.errors import InputError, option
from onesdaug.inputs.decoding import ImageFile, ImageLike, as_image
from onesdaug.inputs.depth_of_set import depth_of
from onesdaug.inputs.read_ahead import read_ahead
from onesdaug.inputs.skipping import SkippedFiles

log = logging.getLogger(__name__)
T = TypeVar("T")
LabelFrom = Literal["folder", "top", "path"]


class Source(NamedTuple):
    """An image that has not been read yet, with what is known about it."""

    image: ImageLike
    label: str | None = None
    name: str | None = None
    """What to call it, if not by its file."""


@dataclass(frozen=True)
class Stream(Generic[T]):
    """Images that are read as they are asked for. It can be iterated once."""

    items: Iterator[T]
    total: int | None = None
    live: bool = False
    """Whether asking for the next may block, as it does on a camera."""

    def __iter__(self) -> Iterator[T]:
        return self.items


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

    def stream(
        self, sources: Iterable[Source | ImageLike], load: Callable[[Source], T]
    ) -> Stream[T]:
        """Give what `load` makes of each source, in order. It raises `InputError` for a bad one.

        With `checks_first`, a bad file is named now, before any model has loaded. If the sources
        are a folder's listing, a file that has been deleted since it was listed is passed over.
        """
        is_listing = self.checks_first and not isinstance(sources, Sized)

        def read(given: Source | ImageLike) -> list[T]:
            source = given if isinstance(given, Source) else Source(given)
            try:
                return [load(source)]
            except InputError as error:
                if is_listing and not self.skipped and _is_gone(source.image):
                    log.warning(f"{source.image!s} has been deleted, so it gets no answer.")
                else:
                    self.skip(source.image, error)
                return []

        if self.checks_first and not self.skipped:
            total, found = read_ahead(sources, read, _name_of)
            return Stream(chain.from_iterable(found), total)
        items = chain.from_iterable(map(read, sources))
        if isinstance(sources, Sized):
            return Stream(items, len(sources))
        return Stream(items, live=not self.checks_first)

    def check(self, paths: Iterable[Path]) -> list[ImageFile]:
        """Return what `files` does, but decode each too, to name a bad one before the long work."""

        def checked(source: Source) -> ImageFile:
            self.load(source.image)
            return self.file(Path(str(source.image)))

        return list(replace(self, checks_first=True).stream(list(paths), checked))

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


def _name_of(given: Source | ImageLike) -> str:
    """Return what tells a file, or a video's frame, from the other sources."""
    return (
        f"{given.label}/{given.name or given.image!s}" if isinstance(given, Source) else str(given)
    )


def _is_gone(image: ImageLike) -> bool:
    return isinstance(image, Path) and not os.path.lexists(image)


def _matches(relative: PurePath | str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches any run of the path's parts, in either case."""
    return any(fnmatchcase(_parts(relative), f"*{_parts(pattern)}*") for pattern in patterns)


def _parts(path: PurePath | str) -> str:
    text = str(path).replace("\\", "/").removeprefix("./").removeprefix("**/")
    return f"/{text.strip('/').lower()}/"
