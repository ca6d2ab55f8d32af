"""Telling segmentation masks from the photos that they lie beside."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.decoding import load_image, stored_size

_ENDING = re.compile(r"[-_. ](?:(masks?|seg|segmentation|gt)|labels?|anno)$", re.IGNORECASE)
_LOSSY = (".jpg", ".jpeg", ".heic")
_MOST_COLOURS = 32


def masks_among(paths: list[Path]) -> set[Path]:
    """Return the files that have a photo's stem and its shape, and the flat colours of a mask.

    The stem may have an ending such as `_mask`. No file is a mask by its name alone.
    """
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.parent, _ENDING.sub("", path.stem)].append(path)
    found = set[Path]()
    for twins in (twins for twins in by_stem.values() if len(twins) > 1):
        named = [path for path in twins if _ENDING.search(path.stem)]
        flat = [path for path in named or twins if _is_flat(path)]
        photos = [path for path in twins if path not in flat]
        found.update(one for one in flat if any(_has_shape_of(one, photo) for photo in photos))
    return found


def _is_flat(path: Path) -> bool:
    """Return whether a few colours fill nearly all of it. A mask's edges may be smoothed."""
    is_lossy, ending = path.suffix.lower() in _LOSSY, _ENDING.search(path.stem)
    if is_lossy and not (ending and ending[1]):  # A photo of a printed label is flat too.
        return False
    try:
        image = load_image(path, 16)
    except InputError:  # It is reported when it is read as a photo.
        return False
    if is_lossy:  # Compression scatters each colour over the levels near it.
        image = image.point(lambda level: round(level / 17))
    counts = sorted(count for count, _ in image.getcolors(256) or ())
    smoothed = sum(counts[-2:]) > 0.9 * image.width * image.height
    return smoothed or (0 < len(counts) <= _MOST_COLOURS and not is_lossy)


def _has_shape_of(mask: Path, photo: Path) -> bool:
    """Return whether two images have the same proportions, however each is turned."""
    try:
        own, other = (max(size) / min(size) for size in map(stored_size, (mask, photo)))
    except InputError:
        return False
    return math.isclose(own, other, rel_tol=0.02)
