"""Classical augmentation, the baseline for generated views: the same warp, and colour jitter."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageEnhance

from onesdaug.bundle.recipe import Fit
from onesdaug.inputs.images import identity, square, warped
from onesdaug.runtime.draws import random_warp

JITTER = 0.4


def classical_view(
    image: Image.Image, side: int, seed: int, view: int, fit: Fit = "crop"
) -> Image.Image:
    """Make an image square, warp it with reflected borders, and jitter its colours."""
    random = np.random.default_rng([identity(image), view, seed])
    result = warped(square(image, side, fit), random_warp(random))
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        result = change(result).enhance(random.uniform(1 - JITTER, 1 + JITTER))
    return result
