"""From a file, an upload, a Pillow image or an array, to an upright picture in sRGB."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as StoredImage

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.files import open_limited, stamp_of
from onesdaug.inputs.images import bit_depth as deep
from onesdaug.inputs.images.colours import check_colour_space, in_srgb
from onesdaug.inputs.images.formats import load_pixels, open_image, turn_to_upright
from onesdaug.inputs.images.region import Region, cut_to, split_part, stored_box

Encoded = bytes | bytearray | memoryview
ImageLike = str | os.PathLike[str] | Encoded | IO[bytes] | Image.Image | np.ndarray
LEAST_SIDE = 1024
"""A large image is halved, up to three times, while its short side stays at least this."""
FULL_SIZE = limits.JPEG_PIXELS
"""As a `jpeg_side`, it has a JPEG decoded whole."""
STORED_PIXELS = "stored_pixels"
"""The key in a decoded picture's `info` of how many pixels it had before any cut or reduction."""


@dataclass(frozen=True)
class ImageFile:
    """An image's path and digest, so that another machine can check that it sees the same file."""

    path: Path
    digest: bytes
    """Its `content_hash`."""
    bit_depth: int | None = None

    @classmethod
    def at(cls, path: Path, bit_depth: int | None = None) -> ImageFile:
        """Read a file, and record its absolute path and its digest."""
        return cls(path.absolute(), content_hash(in_memory(path, bit_depth), bit_depth), bit_depth)

    def load(self, jpeg_side: int = LEAST_SIDE) -> Image.Image:
        """Decode the image, or raise `InputError` if the file has changed since it was listed."""
        content = in_memory(self.path, self.bit_depth)
        if content_hash(content, self.bit_depth) != self.digest:
            raise InputError(f"{self.path} has changed since this run began. Run it again.")
        return as_image(content, self.bit_depth, jpeg_side)


def content_hash(content: io.BytesIO, bit_depth: int | None) -> bytes:
    """Return a hash of a file and of the bit depth, which together decide the pixels."""
    return xxhash.xxh3_128_digest(content.getvalue(), seed=bit_depth or 0)


def _opened(path: Path, bit_depth: int | None) -> IO[bytes]:
    """Open an image's file, a video's frame such as `clip.mp4#t=3.00`, or a region of either."""
    whole, region = split_part(path)
    if region and not os.path.lexists(path):
        picture = _whole(Path(whole), bit_depth, stamp_of(Path(whole.partition("#t=")[0])))
        cut_to(picture, region).save(part := io.BytesIO(), "BMP")
        return io.BytesIO(part.getvalue())
    video, time, _ = str(path).rpartition("#t=")
    if time and not os.path.lexists(path) and (frame := _frame(path, stamp_of(Path(video)))):
        return io.BytesIO(frame)
    return open_limited(path, limits.IMAGE_BYTES)


@lru_cache(2)  # A picture's regions are read one after another.
def _whole(path: Path, bit_depth: int | None, stamp: tuple[int, ...]) -> Image.Image:
    with _loading(path, bit_depth, FULL_SIZE, None) as loaded:
        return _finished(*loaded._replace(factor=1), None)


@lru_cache(16)  # An image is read for its digest, and then for its pixels.
def _frame(name: Path, stamp: tuple[int, ...]) -> bytes | None:
    from onesdaug.inputs.video.clips import frame_file  # That module needs this one.

    return frame_file(name)


def load_image(
    path: Path,
    bit_depth: int | None = None,
    jpeg_side: int = LEAST_SIDE,
    region: Region | None = None,
) -> Image.Image:
    """Read an image file as upright sRGB, or raise `InputError` with the reason."""
    return as_image(path, bit_depth, jpeg_side, region)


class _Loaded(NamedTuple):
    """An image's pixels as they are stored."""

    image: Image.Image
    stored_pixels: int
    factor: int
    """What is left to reduce it by."""
    bit_depth: int | None


def _loaded(
    file: IO[bytes], name: object, bit_depth: int | None, jpeg_side: int, region: Region | None
) -> _Loaded:
    stored = open_image(file, name)
    pixels, bit_depth = stored.width * stored.height, deep.stated_depth(stored) or bit_depth
    factor = _draft(stored, jpeg_side, region)
    if deep.is_deep_colour(stored):
        loaded = deep.from_deep_colour(partial(open_image, file, name), bit_depth)
    else:
        loaded = load_pixels(stored, file)
    return _Loaded(loaded, pixels, factor, bit_depth)


def stored_size(path: Path) -> tuple[int, int]:
    """Return the width and height in an image file's header."""
    with _explained(path), open_limited(path, limits.IMAGE_BYTES) as file:
        return open_image(file, path).size


def decoded_pixels(
    file: IO[bytes], name: object, region: Region | None = None, jpeg_side: int = LEAST_SIDE
) -> int:
    """Return how many pixels `as_image` would hold in memory, from the file's header alone."""
    with _explained(name):
        stored = open_image(file, name)
        _draft(stored, jpeg_side, region)
    file.seek(0)
    return stored.width * stored.height


def as_image(
    source: ImageLike,
    bit_depth: int | None = None,
    jpeg_side: int = LEAST_SIDE,
    region: Region | None = None,
) -> Image.Image:
    """Convert a path, a file's bytes, an open file, a Pillow image or an array, to upright sRGB.

    The same pixels give the same picture, however they arrive. The content decides the format, and
    an animation or a multi-page file gives its first picture. `bit_depth` says how many bits of a
    16- or 32-bit image are used. Without it, pixels that use few are refused. A large image is
    reduced, and `jpeg_side` takes the place of `LEAST_SIDE` for a JPEG, which is quicker to decode
    at a smaller size. With a `region`, only that part is given, and its own size decides how far it
    is reduced.
    """
    with _loading(source, bit_depth, jpeg_side, region) as loaded:
        return _finished(*loaded, region)


def as_regions(
    source: ImageLike, bit_depth: int | None, regions: Sequence[Region]
) -> Iterator[Image.Image]:
    """Decode an image once, at its full size, and yield each of these regions of it."""
    with _loading(source, bit_depth, FULL_SIZE, None) as loaded:
        for region in regions:
            yield _finished(*loaded, region)


@contextmanager
def _loading(
    source: Any, bit_depth: int | None, jpeg_side: int, region: Region | None
) -> Iterator[_Loaded]:
    """Yield the pixels of any kind of source. A failure in the block names it too."""
    name = file_name(source) or ("<bytes>" if is_file_content(source) else "that was passed")
    with _explained(name), ExitStack() as stack:
        file = None
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(_opened(Path(source), bit_depth))
        elif is_file_content(source):
            file = in_memory(source)
        elif isinstance(source, StoredImage) and deep.is_deep_colour(source) and not source.tell():
            file = source.fp  # Loading it would lose its low bytes.
        if file:
            yield _loaded(file, name, bit_depth, jpeg_side, region)
            return
        image = source if isinstance(source, Image.Image) else _from_array(source, bit_depth)
        if not (pixels := image.width * image.height):
            raise ValueError("it has no pixels")
        bit_depth = deep.stated_depth(image) or bit_depth
        image.load()
        yield _Loaded(image, pixels, _reduction(image.size), bit_depth)


def is_file_content(source: object) -> bool:
    """Return whether `source` is an image file's bytes, or a file object that gives them."""
    return isinstance(source, Encoded) or hasattr(source, "read")


def is_readable_only_once(source: object) -> bool:
    """Return whether `source` is a file object that cannot seek, such as a pipe."""
    return hasattr(source, "read") and not getattr(source, "seekable", bool)()


def file_name(source: object) -> str | None:
    """Return the path of an image that is a path or was opened from one."""
    path = getattr(source, "name", None) if is_file_content(source) else source
    return os.fspath(path) if isinstance(path, str | os.PathLike) else None


def in_memory(source: Any, bit_depth: int | None = None) -> io.BytesIO:
    """Return all of a file's bytes, from its start if it can seek. The file is left open.

    A path that names a region gives that cut out, for which `bit_depth` is needed.
    """
    if isinstance(source, str | os.PathLike):
        with _explained(path := Path(source)), _opened(path, bit_depth) as file:
            data = io.BytesIO(file.read())
        data.name = str(path)  # For messages.
        return data
    if isinstance(source, io.TextIOBase):
        raise InputError("An image's file was opened as text. Open it with the mode 'rb'.")
    with _explained(file_name(source) or "<bytes>"):
        if isinstance(source, Encoded):
            data = io.BytesIO(source)
        elif isinstance(source, io.BytesIO):
            data = source
        else:
            if hasattr(source, "seekable") and source.seekable():
                source.seek(0)
            data = io.BytesIO()
            while data.tell() <= limits.IMAGE_BYTES and (block := source.read(1 << 20)):
                data.write(block)
        if data.seek(0, os.SEEK_END) > limits.IMAGE_BYTES:
            raise ValueError(f"it has over {limits.IMAGE_BYTES >> 20:,} MiB")
    return data


def largest_deep_value(source: ImageLike) -> int:
    """Return the brightest value of a 16-bit image that does not state its depth, and else 0."""
    with _explained(file_name(source) or "that was passed"), ExitStack() as stack:
        image: Any = source
        file = (
            source.fp if isinstance(source, StoredImage) and deep.is_deep_colour(source) else None
        )
        if isinstance(source, str | os.PathLike):
            whole = Path(source if os.path.lexists(source) else split_part(source)[0])
            file = stack.enter_context(open_limited(whole, limits.IMAGE_BYTES))
        elif is_file_content(source):
            file = in_memory(source)
        if file:
            image = open_image(file, "")
        if isinstance(image, Image.Image) and deep.stated_depth(image):
            return 0
        if file and deep.is_deep_colour(image):
            image = deep.deep_colour_values(partial(open_image, file, ""))
        elif isinstance(image, Image.Image) and not image.mode.startswith("I"):
            return 0
        values = np.asarray(image)
        if values.dtype.kind not in "iu" or values.itemsize == 1:
            return 0
        if not (isinstance(image, Image.Image) or values.dtype.name == "uint16"):
            return 0
        return int((values[..., :3] if values.ndim == 3 else values).max())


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


def _from_array(source: object, bit_depth: int | None) -> Image.Image:
    if not hasattr(source, "__array__"):
        raise ValueError(f"it is a {type(source).__name__}, not a path, bytes, a file or an image")
    array = np.asarray(source)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (3, 4)):
        raise ValueError(f"its shape is {array.shape}, not (height, width) or (height, width, 3)")
    if not array.size:
        raise ValueError("it has no pixels")
    wide_integers = array.dtype.kind in "iu" and array.itemsize > 1
    if array.dtype.name == "uint16" or (wide_integers and bit_depth):
        return deep.from_integers(array, bit_depth)
    if array.dtype.kind in "fb" and ((array >= 0) & (array <= 1)).all():
        array = np.rint(array * 255.0)
    elif array.dtype != np.uint8:
        raise ValueError(f"its pixels are {array.dtype}, not uint8, uint16 or floats from 0 to 1")
    return Image.fromarray(np.ascontiguousarray(array, np.uint8))


def _reduction(size: tuple[int, int], least: int = LEAST_SIDE) -> int:
    return next(n for n in (8, 4, 2, 1) if n == 1 or min(size) >= n * least)


def _draft(stored: StoredImage, side: int, region: Region | None) -> int:
    """Have a large JPEG decoded at a smaller size. Return the factor that is left to reduce by."""
    if stored.format not in ("JPEG", "MPO"):
        return _reduction(stored.size)
    left, top, right, bottom = stored_box(region, stored.size, turn_to_upright(stored))
    short, factor = min(stored.size), _reduction((right - left, bottom - top), side)
    if factor > 1 and (stored.format == "JPEG" or side < LEAST_SIDE):
        stored.draft(None, (stored.width // factor, stored.height // factor))
        factor //= round(short / min(stored.size))
    return factor


def _finished(
    image: Image.Image, pixels: int, factor: int, bit_depth: int | None, region: Region | None
) -> Image.Image:
    """Return a loaded image as a new one: cut, upright, in 8-bit sRGB, on white and reduced."""
    profile, turn = image.info.get("icc_profile"), turn_to_upright(image)
    check_colour_space(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of unknown range")
    if image.mode.startswith("I"):
        image = deep.from_deep_grey(image, bit_depth)
    if region:
        image = image.crop(stored_box(region, image.size, turn))
        factor = _reduction(image.size)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = in_srgb(image, profile)
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    if turn is not None:
        image = image.transpose(turn)
    image = image.reduce(factor) if factor > 1 else image.copy()
    image.info = {STORED_PIXELS: pixels}  # The orientation and profile must not be applied again.
    return image
