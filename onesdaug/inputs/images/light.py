"""Light views: an example as the same camera might see it at dusk, at night or in hard sun.

Each kind makes the same change to every example, so that it says nothing about the class. Only its
noise differs, and that is seeded by the pixels. Enrolments store one view of each of `KINDS`, so a
change to them needs a new version of that format.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from onesdaug.inputs.images.resizing import PreparedImage, identity

EXAMPLES_A_CLASS = 2
"""How many examples of each class get views, which bounds the cost of a large enrolment."""
Aspect = Literal["brightness", "colour", "position"]


class Kind(NamedTuple):
    """One kind of view: how it is made, and the aspects of a picture that it changes."""

    make: Callable[[Image.Image, np.random.RandomState], Image.Image]
    changes: set[Aspect]


def _dim(picture: Image.Image, random: np.random.RandomState) -> Image.Image:
    return _compressed(_noisy(np.asarray(picture) * [0.36, 0.33, 0.38], 5, random), 75)


def _night(picture: Image.Image, random: np.random.RandomState) -> Image.Image:
    grey = np.asarray(_blurred(picture, 0.005).convert("L"))
    return _compressed(_noisy(0.45 * grey + 6, 7, random), 60)


def _dark(picture: Image.Image, random: np.random.RandomState) -> Image.Image:
    grey, (x, y) = np.asarray(_blurred(picture, 0.011).convert("L")) / 255, _coordinates(picture)
    return _compressed(_noisy(110 * grey**1.4 * (1 - (x**2 + y**2) / 4), 8, random), 45)


def _grainy(picture: Image.Image, random: np.random.RandomState) -> Image.Image:
    return _noisy(0.7 * np.asarray(picture.convert("L")), 16, random)


def _shadow(picture: Image.Image, _: np.random.RandomState) -> Image.Image:
    x, y = _coordinates(picture)
    sunlit = np.clip(12 * (x + 0.6 * y) - 0.7, 0, 1)[..., None]
    light = sunlit * [1.3, 1.25, 1.12] + (1 - sunlit) * [0.48, 0.52, 0.62]
    return _picture(np.asarray(picture) * light)


def _soft(picture: Image.Image, _: np.random.RandomState) -> Image.Image:
    return _compressed(_blurred(picture, 0.012), 25)


def _moved(picture: Image.Image, _: np.random.RandomState) -> Image.Image:
    box = (0.14 * picture.width, 0.12 * picture.height, *picture.size)
    moved = picture.resize(picture.size, Image.Resampling.BICUBIC, box)
    return _picture(np.asarray(moved) * [1.12, 1, 0.85])


KINDS = {
    "dim": Kind(_dim, {"brightness"}),
    "night": Kind(_night, {"brightness", "colour"}),
    "dark": Kind(_dark, {"brightness", "colour"}),
    "grainy": Kind(_grainy, {"brightness", "colour"}),
    "shadow": Kind(_shadow, {"brightness", "colour"}),
    "soft": Kind(_soft, set()),
    "moved": Kind(_moved, {"position", "colour"}),
}


def view_of(image: PreparedImage, kind: str) -> PreparedImage:
    """Make one kind of view of what the encoder sees of an image.

    A small image is changed at its own size, since its camera's noise and JPEG blocks are enlarged
    with it.
    """
    assert image.for_encoder is not None
    seen = Image.fromarray(image.for_encoder)
    width, height = np.minimum(image.size or seen.size, seen.size).tolist()
    random = np.random.RandomState(identity(image.for_encoder) % 2**32)  # Its stream never changes.
    view = KINDS[kind].make(seen.resize((width, height), Image.Resampling.LANCZOS), random)
    return PreparedImage(np.asarray(view.resize(seen.size, Image.Resampling.BICUBIC)), None)


def _picture(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")


def _noisy(levels: np.ndarray, deviation: float, random: np.random.RandomState) -> Image.Image:
    return _picture(levels + random.normal(0, deviation, levels.shape))


def _blurred(picture: Image.Image, share: float) -> Image.Image:
    radius = share * (picture.width * picture.height) ** 0.5
    return picture.filter(ImageFilter.GaussianBlur(radius))


def _compressed(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def _coordinates(picture: Image.Image) -> tuple[np.ndarray, ...]:
    """Return each pixel's x and y, from -1 to 1."""
    return np.meshgrid(np.linspace(-1, 1, picture.width), np.linspace(-1, 1, picture.height))
