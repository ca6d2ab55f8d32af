"""The part of every picture that a classifier looks at."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real

from PIL import Image

from onesdaug.errors import InputError, option

Region = tuple[float, float, float, float]
"""The left, top, right and bottom edges, as fractions of the upright picture."""
PARTS = 1_000_000
"""Edges are worked out in whole millionths, so that a packed model rounds them alike."""
_Turn = Image.Transpose


def checked_region(edges: Iterable[float] | None) -> Region | None:
    """Return a region that a user gave, or None for the whole picture. Refuse an empty one."""
    if edges is None:
        return None
    edges = tuple(edges) if isinstance(edges, Iterable) else (edges,)
    are_numbers = len(edges) == 4 and all(isinstance(edge, Real) for edge in edges)
    if not (are_numbers and all(0 <= edges[n] < edges[n + 2] <= 1 for n in (0, 1))):
        raise InputError(
            f"{option('region')} is the left, top, right and bottom edges, as fractions from 0 to "
            f"1, such as 0.25 0 0.75 0.5 (got {' '.join(map(str, edges))})."
        )
    left, top, right, bottom = map(float, edges)
    return None if edges == (0, 0, 1, 1) else (left, top, right, bottom)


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
