"""A contact sheet: each image beside its warps and views."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from onesdaug.inputs.reader import Reader

ROWS = 50
_TILE, _GAP, _CAPTION = 160, 4, 16


def draw_contact_sheet(
    headings: Sequence[str], rows: Sequence[tuple[str, list[Path]]], reader: Reader
) -> Image.Image:
    """Draw a grid of thumbnails under `headings`. Each row is a caption and its image files."""
    across, down = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new("RGB", (_GAP + across * len(headings), _CAPTION + down * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for column, heading in enumerate(headings):
        pen.text((_GAP + column * across, 2), heading, "black")
    for row, (name, paths) in enumerate(rows):
        top = _CAPTION + row * down
        for column, path in enumerate(paths):
            tile = ImageOps.pad(reader.load(path), (_TILE, _TILE), color="white")
            sheet.paste(tile, (_GAP + column * across, top))
        pen.text((_GAP, top + _TILE + 1), ascii(name)[1:-1], "black")  # The font has only Latin.
    return sheet
