"""What the examples' own frames say a classifier lacks: the night, or the camera's present view."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

SIDE = 128
"""The width at which whole frames are compared."""
_DARK, _GREY = 50, 1.0
"""A frame is of the night below this mean level, or with less colour than this, as in infrared."""
_SAME_VIEW = 0.25
"""The correlation of edges from which two frames show the same things in the same places."""
MOVED = (
    "The camera seems to have moved: no example was taken from this view. Put it back, or move the "
    "regions and add new examples."
)


@dataclass(frozen=True, eq=False)
class Look:
    """The little that is needed of a whole frame."""

    aspect: float
    is_night: bool
    edges: np.ndarray
    """Of length 1, unless the frame is blank."""

    @classmethod
    def of(cls, picture: Image.Image) -> Look:
        """Describe a frame."""
        small = picture.resize((SIDE, SIDE * 9 // 16), Image.Resampling.BOX)
        pixels = np.asarray(small, np.float32)
        is_night = pixels.mean() < _DARK or pixels.std(-1).mean() < _GREY
        levels = np.log(np.asarray(small.convert("L").filter(ImageFilter.GaussianBlur(1))) + 8.0)
        steps = np.concatenate([np.diff(levels, axis=axis).ravel() for axis in (0, 1)])
        edges = np.sign(steps) * np.sqrt(np.abs(steps))  # So no one strong edge decides.
        edges -= edges.mean()
        length = max(float(np.linalg.norm(edges)), 1e-6)
        return cls(picture.width / picture.height, bool(is_night), edges / length)


def lacks(now: Look, examples: Mapping[str, Sequence[Look]]) -> list[str]:
    """Return a sentence for each lack, from the looks of each class's examples."""
    said, seen = [], [look for own in examples.values() for look in own]
    # A crop has another shape, and other light has other edges. Neither says where the camera was.
    alike = [
        o for o in seen if abs(o.aspect / now.aspect - 1) < 0.02 and o.is_night == now.is_night
    ]
    if alike and max(float(one.edges @ now.edges) for one in alike) < _SAME_VIEW:
        said.append(MOVED)
    if unseen := [n for n, own in examples.items() if own and not any(o.is_night for o in own)]:
        names = ", ".join(f"“{name}”" for name in unseen[:5]) + " and others" * (len(unseen) > 5)
        when = "It is dark now, so add some." if now.is_night else "Add some after dark."
        said.append(f"There is no example of {names} at night. {when}")
    return said
