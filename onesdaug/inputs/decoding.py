"""From a file, an upload, a Pillow image or an array, to an upright picture in sRGB."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from PIL import Image, ImageCms, ImageOps, JpegImagePlugin, UnidentifiedImageError

from onesdaug import limits
from onesdaug.errors import InputError, install_command
from onesdaug.files import open_limited
from onesdaug.progress import Progress

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray
LEAST_SIDE = 1024
"""A large image is halved, up to three times, while its short side stays at least this."""
# The formats accepted besides JPEG. Pillow reads many more, some by starting other programs.
_FORMATS = ("PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")


@dataclass(frozen=True)
class ImageFile:
    """An image's path and digest, so that another machine can check that it sees the same file."""

    path: Path
    digest: bytes

    @classmethod
    def at(cls, path: Path) -> ImageFile:
        """Read a file, and record its absolute path and its digest."""
        return cls(path.absolute(), xxhash.xxh3_128_digest(_read(path)))

    def load(self) -> Image.Image:
        """Decode the image, or raise `InputError` if the file has changed since it was listed."""
        data = _read(self.path)
        if xxhash.xxh3_128_digest(data) != self.digest:
            raise InputError(f"{self.path} has changed since this run began. Run it again.")
        return decode(io.BytesIO(data), self.path)


def _read(path: Path) -> bytes:
    with _explained(path), open_limited(path, limits.IMAGE_BYTES) as file:
        return file.read()


def load_image(path: Path) -> Image.Image:
    """Read an image file as upright sRGB, or raise `InputError` with the reason."""
    with _explained(path), open_limited(path, limits.IMAGE_BYTES) as file:
        return decode(file, path)


def decode(file: IO[bytes], name: object) -> Image.Image:
    """Decode an open file to upright sRGB, reducing a large image. `name` is for errors.

    The content decides the format. An animation or a multi-page file gives its first picture.
    """
    with _explained(name), _open(file, name) as stored:
        most = limits.JPEG_PIXELS if stored.format == "JPEG" else limits.PIXELS
        if stored.width * stored.height > most:
            raise ValueError(f"it is {stored.width} x {stored.height}, over {most:,} pixels")
        short, factor = min(stored.size), _reduction(stored)
        if factor > 1 and stored.format == "JPEG":
            stored.draft(None, (stored.width // factor, stored.height // factor))
            factor //= round(short / min(stored.size))
        stored.load()
        ImageOps.exif_transpose(stored, in_place=True)
        return _finished(stored, factor)


def as_image(source: ImageLike) -> Image.Image:
    """Convert a path, a Pillow image or an array to upright sRGB.

    The same pixels give the same picture, however they arrive.
    """
    if isinstance(source, str | os.PathLike):
        return load_image(Path(source))
    with _explained("that was passed"):
        image = source if isinstance(source, Image.Image) else _from_array(source)
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        return _finished(ImageOps.exif_transpose(image), _reduction(image))


def check_images(paths: Iterable[Path], progress: Progress, remedy: str = "") -> int:
    """Decode each image, so that a bad one is named before any model loads. Return their number."""
    count = 0
    for count, path in enumerate(paths, 1):
        progress.update("checking the images", count)
        try:
            load_image(path)
        except InputError as error:
            raise InputError(f"{error} {remedy}".strip()) from error
    return count


def readable(
    paths: Iterable[Path], skipped: Callable[[Path, str], None] | None
) -> Iterator[tuple[Path, Image.Image]]:
    """Yield each path with its decoded image.

    A bad file raises an error, unless there is a `skipped` to call with its path and the reason.
    """
    for path in paths:
        try:
            yield path, load_image(path)
        except InputError as error:
            if skipped is None:
                raise
            skipped(path, str(error))


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is not in an image format that can be read. Convert it to PNG or JPEG, or "
            "leave it out."
        ) from error
    except Exception as error:  # Each of Pillow's decoders has its own ways to reject a file.
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it has over {limits.PIXELS:,} pixels"
        raise InputError(
            f"Cannot read the image {name}: {cause}. Replace it or leave it out."
        ) from error


@cache
def _formats() -> list[str]:
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(file: IO[bytes], name: object) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):  # `Image.open` would refuse a 200-megapixel photo.
        return JpegImagePlugin.JpegImageFile(file)
    if start[4:] in _HEIC_BRANDS and "HEIF" not in _formats():
        raise InputError(f"{name} is HEIC. Convert it to JPEG, or run: {install_command('heic')}")
    return Image.open(file, formats=_formats())


def _from_array(source: object) -> Image.Image:
    if not hasattr(source, "__array__"):
        raise ValueError(f"it is a {type(source).__name__}, not a path, a Pillow image or an array")
    array = np.asarray(source)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (3, 4)):
        raise ValueError(f"its shape is {array.shape}, not (height, width) or (height, width, 3)")
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype.kind in "fb" and ((array >= 0) & (array <= 1)).all():
        array = np.rint(array * 255.0)
    elif array.dtype != np.uint8:
        raise ValueError(f"its pixels are {array.dtype}, not uint8, uint16 or floats from 0 to 1")
    return Image.fromarray(np.ascontiguousarray(array, np.uint8))


def _reduction(image: Image.Image) -> int:
    return next(n for n in (8, 4, 2, 1) if n == 1 or min(image.size) >= n * LEAST_SIDE)


def _finished(image: Image.Image, factor: int) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of unknown range")
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(image, profile)
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image = image.reduce(factor) if factor > 1 else image.copy()
    image.info = {}  # Or the orientation and the profile might be applied again.
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow would clip it at 255."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels have more than 16 bits")
    grey = (values >> 8).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an image to sRGB by its ICC profile.

    As in a browser, a profile that is damaged or is for other channels is ignored.
    """
    if image.mode not in ("RGB", "CMYK", "LAB"):
        image.info.pop("transparency", None)
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGBA")
        image = image.convert("RGB") if image.mode == "RGBA" else image
    try:
        stored = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if stored and "sRGB" not in ImageCms.getProfileDescription(stored):
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, stored, target, outputMode="RGB") or image
    except (OSError, struct.error, ImageCms.PyCMSError):
        pass
    return image if image.mode == "RGB" else image.convert("RGB")
