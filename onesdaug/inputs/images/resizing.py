"""Bringing an image to the square sizes that the graphs take."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import Fit, Recipe
from onesdaug.bundle.settings import Settings
from onesdaug.inputs.images.decoding import LEAST_SIDE

BORDER_LEVEL = 128


@dataclass(frozen=True)
class ViewSource:
    """An image made square for the generator, on the host while the device is busy."""

    identity: int
    pixels: np.ndarray
    """A square of the generator's size, or of an upscaler's."""


def source_of(image: Image.Image, recipe: Recipe) -> ViewSource:
    """Make an image square, at the generator's size or, if it is small, the nearest upscaler's."""
    own = min(image.size) if recipe.view_fit == "crop" else max(image.size)
    sides, side = recipe.upscaler_sides, recipe.generator.size
    if sides and own <= recipe.small_side:
        side = min(sides, key=lambda side: (abs(side - own), -side))
    pixels = square(image, side, recipe.view_fit)
    return ViewSource(identity(pixels if image.size == (side, side) else image), pixels)


@dataclass(frozen=True)
class PreparedImage:
    """An image resized for the encoder and the generator. It is small, whatever its file."""

    for_encoder: np.ndarray | None
    source: ViewSource | None
    discarded: float = 0.0
    """The share of the image that the encoder or the generator does not see."""
    size: tuple[int, int] | None = None
    """The width and height that it had, at which its light views are made."""


def prepare(
    bundle: Bundle, image: Image.Image, settings: Settings, *, original: bool = True
) -> PreparedImage:
    """Resize an image for the graphs. It needs no device, and any thread may call it."""
    recipe, sizing = bundle.manifest.recipe, bundle.preprocessing
    views_crop = settings.views and recipe.view_fit == "crop"
    return PreparedImage(
        fit(image, sizing) if original else None,
        source_of(image, recipe) if settings.views else None,
        max(
            sizing.discarded(image.size), 1 - min(image.size) / max(image.size) if views_crop else 0
        ),
        image.size,
    )


def least_jpeg_side(bundle: Bundle, share: float = 1) -> int:
    """Return the short side that a JPEG with no views is decoded at: twice the encoder's, or more.

    `share` is the part of that side which the encoder gets to see.
    """
    return min(max(math.ceil(2 * bundle.preprocessing.resize / share), 448), LEAST_SIDE)


def fit(image: Image.Image, sizing: Preprocessing) -> np.ndarray:
    """Resize, and then crop or pad, to (crop, crop, 3) bytes."""
    if image.size == (sizing.resize, sizing.resize) and sizing.crop == sizing.resize:
        return np.asarray(image)
    resample = Image.Resampling[sizing.filter.upper()]
    if sizing.pad:  # `ImageOps.pad` fails on a strip so thin that its short side rounds to nothing.
        width, height = (max(1, round(sizing.crop * side / max(image.size))) for side in image.size)
        padded = Image.new("RGB", (sizing.crop, sizing.crop), (BORDER_LEVEL,) * 3)
        corner = round((sizing.crop - width) / 2), round((sizing.crop - height) / 2)
        padded.paste(image.resize((width, height), resample), corner)
        return np.asarray(padded)
    short = min(image.size)
    width, height = (
        sizing.resize if sizing.squash else sizing.resize * side // short for side in image.size
    )
    left, top = sizing.offset(width), sizing.offset(height)
    if width * height <= 16 * sizing.resize**2:
        resized = image.resize((width, height), resample)
        return np.asarray(resized.crop((left, top, left + sizing.crop, top + sizing.crop)))
    # Of a long strip, only the part that is kept is resized, which can differ by a grey level.
    across, down = image.width / width, image.height / height
    box = (left * across, top * down, (left + sizing.crop) * across, (top + sizing.crop) * down)
    box = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
    return np.asarray(image.resize((sizing.crop, sizing.crop), resample, box))


def square(image: Image.Image, side: int, kind: Fit = "crop") -> np.ndarray:
    """Return (side, side, 3) bytes: the image's largest centred square, or all of it."""
    return fit(
        image, Preprocessing(resize=side, crop=side, squash=kind == "squash", pad=kind == "pad")
    )


def to_jpeg(picture: Image.Image, longest: int) -> bytes:
    """Return a JPEG for people to look at, with no side longer than `longest`."""
    if max(picture.size) > longest:
        (picture := picture.copy()).thumbnail((longest, longest))
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def warped(picture: np.ndarray, warp: np.ndarray) -> Image.Image:
    """Warp a square picture by a homography, as the `perturb` graph does to about a grey level."""
    side, half = len(picture), len(picture) / 2
    padded = np.pad(picture, [(side, side), (side, side), (0, 0)], "symmetric")
    from_pixels = np.array([[1 / half, 0, -1], [0, 1 / half, -1], [0, 0, 1]])
    to_padded = np.array([[half, 0, side + half], [0, half, side + half], [0, 0, 1]])
    matrix = to_padded @ warp @ from_pixels
    return Image.fromarray(padded).transform(
        (side, side),
        Image.Transform.PERSPECTIVE,
        (matrix / matrix[2, 2]).ravel()[:8].tolist(),
        Image.Resampling.BILINEAR,
    )


def identity(image: Image.Image | np.ndarray) -> int:
    """Return a 128-bit hash of an image's pixels alone, which seeds its views."""
    pixels = np.ascontiguousarray(image)
    # SHA-256 would be over a quarter of the runtime's own time for an image.
    digest = xxhash.xxh3_128(f"{pixels.shape[1]}x{pixels.shape[0]}".encode())
    digest.update(pixels.data)
    return digest.intdigest()
