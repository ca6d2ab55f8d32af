"""Telling whether a scene has changed, for far less than the encoder would cost."""

from __future__ import annotations

import numpy as np
from PIL import Image

from onesdaug.inputs.images.region import Region, cut_to

CELLS = 32
"""A region is compared as this many cells each way, which is finer than an encoder's patches."""
_LIGHT, _LOCAL = 3, 6
"""The grey levels by which all the cells must move together, or any one alone."""
_MOST_NOISE, _DEVIATIONS = 10, 6
"""Noise is at most this many levels in a cell, and a change stands this far out from it."""
_COPY_SHARE, _COPY_CONTRAST, _LEAST_LEVELS = 0.02, 0.09, 4
"""A near copy has under this share of its cells off by this share of the brightest, or levels."""


def thumbnail(picture: Image.Image, region: Region | None) -> np.ndarray:
    """Return the mean colour of each cell of the region, as (cells, 3)."""
    cells = cut_to(picture, region).resize((CELLS, CELLS), Image.Resampling.BOX)
    return np.asarray(cells, np.int16).reshape(-1, 3)


def has_changed(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether two thumbnails differ by more than a sensor's noise."""
    light = np.median(after - before, 0)
    rest = after - before - light
    # Blocks of 4 x 4 cells have a quarter of the noise, and show a faint change that is wide.
    local, wide = np.abs(rest), np.abs(rest.reshape(CELLS // 4, 4, CELLS // 4, 4, 3).mean((1, 3)))
    noise = 1.48 * float(np.median(local))  # The deviation, by a measure that ignores an object.
    return bool(
        np.abs(light).max() >= _LIGHT
        or noise > _MOST_NOISE
        or local.max() > max(_LOCAL, _DEVIATIONS * noise)
        or wide.max() > max(_LOCAL, _DEVIATIONS * noise / 3)
    )


def is_near_copy(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether two thumbnails show the same, by a measure that shrinks in dim light."""
    brightest = max(np.quantile(one, 0.98) for one in (before, after))
    levels = max(_LEAST_LEVELS, _COPY_CONTRAST * brightest)
    return bool((np.abs(after - before).max(1) > levels).mean() < _COPY_SHARE)


def unlikeness(before: np.ndarray, after: np.ndarray) -> float:
    """Return how far two thumbnails differ in more than their light, from 0 to 1."""
    first, second = ((one - one.mean(0)).ravel() for one in (before, after))
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return min(1.0, 1 - float(first @ second) / max(lengths, 1.0))
