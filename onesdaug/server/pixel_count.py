"""Telling from an image's header how much memory its decoding will take."""

from __future__ import annotations

from typing import IO

from PIL.JpegImagePlugin import JpegImageFile

from onesdaug.inputs.bit_depth import is_deep_colour
from onesdaug.inputs.decoding import decoded_pixels
from onesdaug.inputs.opening import open_image
from onesdaug.inputs.region import Region

_PIXEL_BYTES = 14
"""The most memory that a plain pixel takes, with the copies that are made as it is converted."""


def memory_in_pixels(file: IO[bytes], name: str, region: Region | None = None) -> int:
    """Return the memory that decoding takes, as a number of opaque 8-bit pixels."""
    pixels, stored = decoded_pixels(file, name, region), open_image(file, name)
    if isinstance(stored, JpegImageFile):
        # With several scans, every value is held at full size, in two bytes, until the last.
        bands = len(stored.getbands())
        if stored.info.get("progressive") or not _first_scan_has(bands, file):
            pixels += 2 * bands * stored.width * stored.height // _PIXEL_BYTES
        return pixels
    pixels += 2 * max(stored.height - stored.width, 0)  # A strip's rows cost more than its pixels.
    plain = stored.format not in ("WEBP", "AVIF") and stored.mode in ("1", "L", "P", "RGB")
    more_copies = stored.has_transparency_data or is_deep_colour(stored) or not plain
    return 2 * pixels if more_copies else pixels


def _first_scan_has(bands: int, file: IO[bytes]) -> bool:
    """Tell from the length of the scan's header, at whose end opening a JPEG stops reading."""
    file.seek(max(0, file.tell() - 8 - 2 * bands))
    return file.read(2) == b"\xff\xda"
