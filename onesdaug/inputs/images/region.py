"""The part of every picture that a classifier looks at, or its several named parts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Real

from PIL import Image

from onesdaug import limits
from onesdaug.errors import InputError, option
from onesdaug.text import class_name

Region = tuple[float, float, float, float]
"""The left, top, right and bottom edges, as fractions of the upright picture."""
Regions = dict[str, Region]
"""Regions by name, each of which gets an answer of its own."""
WHOLE: Region = (0.0, 0.0, 1.0, 1.0)
PARTS = 1_000_000
"""Edges are worked out in whole millionths, so that a packed model rounds them alike."""
_Turn = Image.Transpose
_PART = re.compile(r"#region=((?:\d+\.?\d*,){3}\d+\.?\d*)$")


def checked_region(edges: Iterable[float] | None, what: str = "") -> Region | None:
    """Return a region that a user gave, or None for the whole picture. Refuse an empty one."""
    if edges is None:
        return None
    edges = tuple(edges) if isinstance(edges, Iterable) else (edges,)
    are_numbers = len(edges) == 4 and all(isinstance(edge, Real) for edge in edges)
    if not (are_numbers and all(0 <= edges[n] < edges[n + 2] <= 1 for n in (0, 1))):
        raise InputError(
            f"{what or option('region')} is the left, top, right and bottom edges, as fractions "
            f"from 0 to 1, such as 0.25 0 0.75 0.5 (got {' '.join(map(str, edges))})."
        )
    left, top, right, bottom = map(float, edges)
    return None if edges == (0, 0, 1, 1) else (left, top, right, bottom)


def with_region(regions: Regions, name: str, edges: Iterable[float]) -> Regions:
    """Return a copy with one more named region, or raise `InputError` if it is invalid."""
    name = class_name(" ".join(name.split()))
    if not (0 < len(name) <= limits.NAME_LENGTH):
        raise InputError(f"Give each region a name of 1 to {limits.NAME_LENGTH} characters.")
    if name.casefold() in map(str.casefold, regions):
        raise InputError(f"Two regions are named {name!r}. Rename one.")
    if len(regions) >= limits.REGIONS:
        raise InputError(f"There may be up to {limits.REGIONS} regions. Split them.")
    return regions | {name: checked_region(edges, f"The region {name!r}") or WHOLE}


def part_name(picture: object, region: Region | None) -> str:
    """Return the name by which a region of a picture is read as an image of its own."""
    edges = ",".join(f"{edge:.6f}".rstrip("0").rstrip(".") for edge in region or ())
    return f"{picture}#region={edges}" if region else str(picture)


def split_part(name: object) -> tuple[str, Region | None]:
    """Undo `part_name`."""
    if not (found := _PART.search(str(name))):
        return str(name), None
    return str(name)[: found.start()], checked_region(map(float, found[1].split(","))) or WHOLE


def box_of(region: Region | None, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the region's edges in a picture of this width and height. It has a pixel or more."""
    left, top, right, bottom = (
        (round(edge * PARTS) * side + PARTS // 2) // PARTS
        for edge, side in zip(region or (0, 0, 1, 1), size * 2, strict=True)
    )
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def stored_box(
    region: Region | None, size: tuple[int, int], turn: Image.Transpose | None
) -> tuple[int, int, int, int]:
    """Return the region's edges in a picture of this size that `turn` has yet to make upright."""
    swaps = turn in (_Turn.TRANSPOSE, _Turn.ROTATE_270, _Turn.TRANSVERSE, _Turn.ROTATE_90)
    width, height = size
    left, top, right, bottom = box_of(region, (height, width) if swaps else size)
    if swaps:
        left, top, right, bottom = top, left, bottom, right
    if turn in (_Turn.FLIP_LEFT_RIGHT, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_90):
        left, right = width - right, width - left
    if turn in (_Turn.FLIP_TOP_BOTTOM, _Turn.ROTATE_180, _Turn.TRANSVERSE, _Turn.ROTATE_270):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom


def cut_to(image: Image.Image, region: Region | None) -> Image.Image:
    """Return the part of the picture that is in the region."""
    return image.crop(box_of(region, image.size)) if region else image


def narrowest(region: Region | None) -> float:
    """Return the smaller of the region's width and height, as a fraction of the picture's."""
    return min(region[2] - region[0], region[3] - region[1]) if region else 1.0
