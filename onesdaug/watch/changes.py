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
