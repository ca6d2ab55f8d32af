"""Telling segmentation masks from the photos that they lie beside."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.decoding import load_image

_ENDING = re.compile(r"[-_. ](masks?|seg|segmentation|gt|labels?|anno)$", re.IGNORECASE)
_MOST_COLOURS = 32


def masks_among(paths: list[Path]) -> set[Path]:
    """Return the files that share a photo's stem, and are named as masks or have few colours."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.parent, _ENDING.sub("", path.stem)].append(path)
    found = set[Path]()
    for twins in (twins for twins in by_stem.values() if len(twins) > 1):
        named = [path for path in twins if _ENDING.search(path.stem)]
        masks = named or [path for path in twins if _has_few_colours(path)]
        found.update(masks if len(masks) < len(twins) else ())
    return found


def _has_few_colours(path: Path) -> bool:
    """Return whether a few colours fill nearly all of it. A mask's edges may be smoothed."""
    if path.suffix.lower() in (".jpg", ".jpeg", ".heic"):
        return False
    try:
        image = load_image(path, 16)
    except InputError:  # It is reported when it is read as a photo.
        return False
    counts = sorted(count for count, _ in image.getcolors(256) or ())
    smoothed = sum(counts[-2:]) > 0.9 * image.width * image.height
    return 0 < len(counts) <= _MOST_COLOURS or smoothed
