"""Decoding images, and bringing them to the square sizes that the graphs take."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from onesdaug.bundle import Preprocessing
from onesdaug.errors import InputError

SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)


def images_in(folder: Path) -> list[Path]:
    """The image files directly in a folder, by name. Hidden files are left out."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )


def load_image(path: Path) -> Image.Image:
    """The upright RGB picture in a file. Transparent parts are shown on white."""
    try:
        with Image.open(path) as stored:
            return _to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not in an image format that can be read. Convert it to PNG or JPEG, or "
            "leave it out."
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path}: {error}. Replace it or leave it out."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of unknown range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 and not scale it.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels have more than 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit(image: Image.Image, how: Preprocessing) -> np.ndarray:
    """Resize and centre-crop to (crop, crop, 3) bytes."""
    if image.size == (how.resize, how.resize) and how.crop == how.resize:
        return np.asarray(image)
    short = min(image.size)
    width, height = (
        how.resize if how.squash else how.resize * side // short for side in image.size
    )
    left, top = how.offset(width), how.offset(height)
    resample = Image.Resampling[how.filter.upper()]
    if width * height <= 16 * how.resize**2:
        resized = image.resize((width, height), resample)
        return np.asarray(resized.crop((left, top, left + how.crop, top + how.crop)))
    # Of a long strip, only the part that is kept is resized, which can differ by a grey level.
    across, down = image.width / width, image.height / height
    box = (left * across, top * down, (left + how.crop) * across, (top + how.crop) * down)
    box = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
    return np.asarray(image.resize((how.crop, how.crop), resample, box))


def square(image: Image.Image, side: int) -> np.ndarray:
    """The largest centred square of an image, as (side, side, 3) bytes."""
    return fit(image, Preprocessing(resize=side, crop=side))


def identity(image: Image.Image | np.ndarray) -> int:
    """A number that depends on the pixels alone, from which the image's views are drawn."""
    pixels = np.ascontiguousarray(image)
    # SHA-256 would be over a quarter of the runtime's own time for an image.
    digest = xxhash.xxh3_128(f"{pixels.shape[1]}x{pixels.shape[0]}".encode())
    digest.update(pixels.data)
    return digest.intdigest()
