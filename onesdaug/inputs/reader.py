"""The options that say which images are read, and how."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Integral
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from PIL import Image

from onesdaug import progress
from onesdaug.engines.host import thread_limit
from onesdaug.errors import InputError, option
from onesdaug.inputs.decoding import ImageFile, ImageLike, as_image, content_hash, in_memory
from onesdaug.inputs.depth_of_set import depth_of
from onesdaug.inputs.skipping import SkippedFiles

LabelFrom = Literal["folder", "top", "path"]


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
                self.load(content := in_memory(path))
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
