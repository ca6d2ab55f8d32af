"""Reading the named regions of a picture, from a CSV file or as Python gives them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.images.region import Regions, with_region
from onesdaug.inputs.lists.rows import rows_of
from onesdaug.text import read_text

GivenRegions = Mapping[str, Iterable[float]] | str | os.PathLike[str]
"""The edges of each region by its name, or the path of a regions file."""
_COLUMNS = ("name", "left", "top", "right", "bottom")
_FORM = f"Give a CSV whose first row is {','.join(_COLUMNS)}."


def regions_of(given: GivenRegions | None) -> Regions | None:
    """Check the regions that a user gave, or read their file. None stays None."""
    if isinstance(given, str | os.PathLike):
        return _read(Path(given))
    if not isinstance(given, Mapping | None):
        raise InputError("regions is a dict of edges by name, or the path of a CSV file.")
    regions: Regions = {}
    for name, edges in (given or {}).items():
        regions = with_region(regions, str(name), edges)
    return None if given is None else regions


def _read(path: Path) -> Regions:
    text = read_text(path, _FORM)
    for mark in ",;\t|":
        rows = rows_of(text, mark, path)
        lowered = ([cell.lower() for cell in row] for _, row in rows)
        if header := next((row for row in lowered if {*_COLUMNS} <= {*row}), None):
            break
    else:
        raise InputError(f"{path} has no such header. {_FORM}")
    if twice := [column for column in _COLUMNS if header.count(column) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}. Remove one.")
    regions: Regions = {}
    for line, row in rows:
        if [cell.lower() for cell in row] == header:  # Two files were joined.
            continue
        name, *edges = ((row + [""] * len(header))[header.index(one)] for one in _COLUMNS)
        try:
            if len(row) > len(header):
                raise InputError(
                    f"There are more cells than headings. Put a cell that has {mark!r} in quotes."
                )
            regions = with_region(regions, name, map(_fraction, edges))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not regions:
        raise InputError(f"{path} has no region. Add a row for each below its header.")
    return regions


def _fraction(cell: str) -> float:
    """Read an edge as a spreadsheet may save it: with a decimal comma, or as a percentage."""
    try:
        return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise InputError(f"An edge is a fraction from 0 to 1 (got {cell!r}).") from None
