"""Classical augmentation, the baseline for generated views: the same warp, and colour jitter."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageEnhance

from onesdaug.runtime.draws import random_warp
from onesdaug.runtime.images import identity, square

JITTER = 0.4


def classical_view(image: Image.Image, side: int, seed: int, view: int) -> Image.Image:
    """Of the image's largest centred square, with reflected borders."""
    random = np.random.default_rng([identity(image), view, seed])
    padded = np.pad(square(image, side), [(side, side), (side, side), (0, 0)], "symmetric")
    half = side / 2
    from_pixels = np.array([[1 / half, 0, -1], [0, 1 / half, -1], [0, 0, 1]])
    to_padded = np.array([[half, 0, side + half], [0, half, side + half], [0, 0, 1]])
    warp = to_padded @ random_warp(random) @ from_pixels
    result = Image.fromarray(padded).transform(
        (side, side),
        Image.Transform.PERSPECTIVE,
        (warp / warp[2, 2]).ravel()[:8].tolist(),
        Image.Resampling.BILINEAR,
    )
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        result = change(result).enhance(random.uniform(1 - JITTER, 1 + JITTER))
    return result
