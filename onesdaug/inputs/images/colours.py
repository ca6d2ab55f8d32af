"""Bringing an image's colours to sRGB, or refusing those that cannot be."""

from __future__ import annotations

import io
import itertools
import re
import struct
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# Colour spaces by their codes in ITU-T H.273, which HEIC, AVIF and PNG may give for a profile.
_LIKE_SRGB_PRIMARIES, _LIKE_SRGB_CURVES = (0, 1, 2, 5, 6, 7), (0, 1, 2, 4, 6, 13, 14, 15)
_PRIMARIES, _CURVES = {9: "BT.2020", 11: "DCI-P3", 12: "Display P3"}, {16: "PQ", 18: "HLG"}
_CODES = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
CODES = "nclx_profile"
"""The key of those codes in an image's `info`, as pillow-heif names it."""


def colour_codes(header: bytes) -> dict[str, int]:
    """Return the codes in the first bytes of an AVIF or a PNG, which Pillow does not read."""
    found = _CODES.search(header)
    values = b"".join(filter(None, found.groups())) if found else b""
    return dict(zip(("color_primaries", "transfer_characteristics"), values, strict=False))


def check_colour_space(image: Image.Image) -> None:
    """Raise `ValueError` for HDR, or for a wide gamut that has no ICC profile to convert it by."""
    codes = image.info.get(CODES) or {}
    primaries, curve = codes.get("color_primaries", 1), codes.get("transfer_characteristics", 1)
    ordinary = primaries in _LIKE_SRGB_PRIMARIES and curve in _LIKE_SRGB_CURVES
    if curve in _CURVES or not (ordinary or image.info.get("icc_profile")):
        space = _PRIMARIES.get(primaries, f"primaries {primaries}")
        space += f" with the {_CURVES[curve]} curve of HDR" if curve in _CURVES else ""
        raise ValueError(f"its colour space is {space}, and it must be saved in sRGB first")


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an image to sRGB by its ICC profile.

    As in a browser, a profile that is damaged or is for other channels is ignored.
    """
    if image.mode not in ("RGB", "CMYK", "LAB"):
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGBA")
        image.info.pop("transparency", None)
        image = image.convert("RGB") if image.mode == "RGBA" else image
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return a profile's transform, unless it moves no colour of a grid by more than a level."""
    try:
        stored, target = (
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
        )
        transform = ImageCms.buildTransform(stored, target, mode, "RGB")
    except (OSError, TypeError, ValueError, struct.error, ImageCms.PyCMSError):
        return None
    if mode not in ("RGB", "L"):
        return transform
    levels = bytes(itertools.chain(*itertools.product(range(0, 256, 51), repeat=3)))
    grid = Image.frombytes("RGB", (len(levels) // 3, 1), levels).convert(mode)
    change = np.asarray(transform.apply(grid), int) - np.asarray(grid.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
