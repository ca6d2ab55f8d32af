"""The user's choices about which images are read, how, and where their labels come from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from pathlib import PurePath
from typing import Literal

from onesdaug.errors import InputError, option

LabelFrom = Literal["folder", "top", "path"]


def check_bit_depth(depth: object) -> None:
    """Raise `InputError` unless the bit depth is None or a whole number from 8 to 32."""
    if depth is not None and not (isinstance(depth, Integral) and 8 <= int(depth) <= 32):
        raise InputError(f"{option('bit_depth')} is from 8 to 32 (got {depth!r}).")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a folder, a CSV or an episode. Each field is the flag of the same name."""

    bit_depth: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    label: str | None = None
    label_from: LabelFrom | None = None
    label_column: str | None = None
    file_column: str | None = None

    def __post_init__(self) -> None:
        check_bit_depth(self.bit_depth)

    def takes(self, relative: PurePath | str) -> bool:
        """Return whether the patterns keep a file, given its path below the folder being read."""
        included = not self.include or _matches(relative, self.include)
        return included and not self.excludes(relative)

    def excludes(self, relative: PurePath | str) -> bool:
        """Return whether `exclude` names a file or a folder."""
        return _matches(relative, self.exclude)

    @property
    def among(self) -> str:
        """Words to follow "no images" in a message, if patterns may be the cause."""
        return " that --include and --exclude keep" if self.include or self.exclude else ""


DEFAULTS = ReadOptions()


def _matches(relative: PurePath | str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches any run of the path's parts, in either case."""
    return any(fnmatchcase(_parts(relative), f"*{_parts(pattern)}*") for pattern in patterns)


def _parts(path: PurePath | str) -> str:
    text = str(path).replace("\\", "/").removeprefix("./").removeprefix("**/")
    return f"/{text.strip('/').lower()}/"
