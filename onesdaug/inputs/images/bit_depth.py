"""Bringing pixels of more than 8 bits down to 8.

A camera with a 10-, 12- or 14-bit sensor often stores its values unscaled in 16 bits, and the file
does not say so. The depth comes from the user, or from a whole set of such images.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile as StoredImage

from onesdaug.errors import option

LEAST_CERTAIN = 1 << 14
"""The least value which shows that an image fills its 16 bits."""
_DEEP_COLOUR = re.compile(r"(\w+);16([BLN])")
_Tag = ExifTags.Base


def from_integers(values: np.ndarray, bit_depth: int | None) -> Image.Image:
    """Scale grey, RGB or RGBA integers to an 8-bit image. With no depth, they must fill 16."""
    has_alpha = values.ndim == 3 and values.shape[2] == 4
    colours, depth = values[..., :3] if has_alpha else values, int(bit_depth or 16)
    if colours.min() < 0:
        raise ValueError("it has negative pixels")
    if (largest := int(colours.max())) >> depth:
        raise ValueError(
            f"its pixels reach {largest:,}, which is more than {depth} bits hold. If they have "
            f"{largest.bit_length()} or more, say so with {option('bit_depth')}"
        )
    if bit_depth is None and 0 < largest < LEAST_CERTAIN:
        raise ValueError(
            f"it has 16-bit pixels that reach only {largest:,}, so it is dark or its camera "
            f"fills fewer bits. Say how many, as in {option('bit_depth', 12)}, or 16 if it is dark"
        )
    scaled = (values >> (depth - 8)).astype(np.uint8)
    if has_alpha and int(values[..., 3].max()) >> depth:  # Opaque is 65,535 at any depth.
        scaled[..., 3] = values[..., 3] >> 8
    return Image.fromarray(np.ascontiguousarray(scaled))


def stated_depth(image: Image.Image) -> int | None:
    """Return an image's depth if its header settles it. Call it before the pixels load."""
    if getattr(image, "tag_v2", {}).get(_Tag.BitsPerSample) == (12,):
        return 12
    largest = [tile.args[-1] for tile in getattr(image, "tile", []) if tile.codec_name == "ppm"]
    return 16 if largest and largest[0] < 65535 else None  # Pillow scales those to 16 bits.


def from_deep_grey(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Scale a loaded image of 16- or 32-bit grey to 8 bits. Pillow would clip it at 255."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags.get(_Tag.BitsPerSample) == (32,) and tags.get(_Tag.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32)
    grey = from_integers(values, bit_depth)
    if tags.get(_Tag.PhotometricInterpretation) == 0:  # White is zero, which Pillow overlooks.
        grey = grey.point(lambda value: 255 - value)
    if "transparency" in image.info:
        grey.paste(255, mask=Image.fromarray(values == image.info["transparency"]))
    return grey


def is_deep_colour(stored: StoredImage) -> bool:
    """Return whether an image that is not yet loaded has 16-bit colour."""
    return stored.mode in ("RGB", "RGBA") and any(map(_deep_mode, _colour_tiles(stored)))


def from_deep_colour(reopen: Callable[[], StoredImage], bit_depth: int | None) -> Image.Image:
    """Decode 16-bit colour, with the metadata of its file.

    Pillow keeps only the high byte of each value. Told that the bytes are in the other order, it
    gives the low one, so a file with a lower bit depth is decoded again.
    """
    high = reopen()
    high.tile = _colour_tiles(high)
    high.load()
    if bit_depth != 16 and (bit_depth or np.max(high.getextrema()[:3]) < LEAST_CERTAIN >> 8):
        high.paste(from_integers(deep_colour_values(reopen), bit_depth))
    return high


def deep_colour_values(reopen: Callable[[], StoredImage]) -> np.ndarray:
    """Return all 16 bits of a colour image's values."""
    high, low = reopen(), reopen()
    high.tile, low.tile = _colour_tiles(high), [_swapped(tile, low) for tile in _colour_tiles(low)]
    return np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)


def _colour_tiles(stored: StoredImage) -> list[Any]:
    """Return Pillow's decoding steps, with the byte order named wherever values have 16 bits."""
    tags, tiles = getattr(stored, "tag_v2", None), []
    for tile in stored.tile:
        if tile.codec_name == "ppm" and tile.args == ("RGB", 65535):
            tiles.append(tile._replace(codec_name="raw", args="RGB;16B"))
        elif tags and 16 in tags.get(_Tag.BitsPerSample, ()) and len(_raw_mode(tile)) == 1:
            # One plane of a TIFF, which Pillow would read as if it had 8 bits.
            order = "L" if tags.prefix == b"II" else "B"
            tiles.append(_with_raw_mode(tile, f"{_raw_mode(tile)};16{order}"))
        else:
            tiles.append(tile)
    return tiles


def _swapped(tile: Any, stored: StoredImage) -> Any:
    found = _deep_mode(tile)
    planes = getattr(stored, "tag_v2", {}).get(_Tag.PlanarConfiguration) == 2
    if not found or found[1] in ("LA", "RGBa") or (planes and tile.codec_name == "libtiff"):
        raise ValueError("the low bits of its layout cannot be read. Save it as 16-bit RGB PNG")
    little = found[2] == "L" or (found[2] == "N" and sys.byteorder == "little")
    return _with_raw_mode(tile, f"{found[1]};16{'B' if little else 'L'}")


def _deep_mode(tile: Any) -> re.Match[str] | None:
    return _DEEP_COLOUR.fullmatch(_raw_mode(tile))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
