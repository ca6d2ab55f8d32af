"""Telling whether examples show one scene, and whether its light is what sets their classes apart.

An encoder's features hardly show a change of light, so this compares pixels. An enrolment stores no
picture, but only a fingerprint: the signs of 16 x 16 gradients, and 4 x 4 mean colours.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from onesdaug.inputs.images.light import KINDS, Aspect
from onesdaug.inputs.images.resizing import PreparedImage

_SIDE, _CELLS = 16, 4
_GRADIENTS = 2 * _SIDE**2
FINGERPRINT = _GRADIENTS + 3 * _CELLS**2
"""The length of a fingerprint."""
_FLAT = 0.03
"""A smaller step in the logarithm of brightness is no edge."""
_SAME_SCENE, _SAME_CELL = 0.42, 0.5
"""The correlation of edges from which two pictures, or two of their cells, show the same things."""
_OTHER_BRIGHTNESS, _OTHER_COLOUR, _LEAST_CELLS = 0.18, 0.08, 3
"""The light differs if this many such cells differ by these logarithms of a ratio."""
_MOST_COMPARED = 500


def fingerprint(image: PreparedImage) -> np.ndarray:
    """Return the fingerprint of what the encoder sees, as a vector. It goes cell by cell."""
    assert image.for_encoder is not None
    small = Image.fromarray(image.for_encoder).resize((_SIDE, _SIDE), Image.Resampling.BOX)
    levels = np.log(np.asarray(small) + 4.0)
    steps = np.stack([np.diff(levels.mean(-1), axis=axis, append=0) for axis in (0, 1)], -1)
    steps[-1, :, 0] = steps[:, -1, 1] = 0
    steps -= steps.mean((0, 1))
    edges = _by_cell(np.sign(steps) * (np.abs(steps) > _FLAT))
    return np.concatenate([edges.ravel(), _by_cell(levels).mean(1).ravel()], dtype=np.float32)


@dataclass(frozen=True)
class Scenes:
    """What the fingerprints of some examples say of their classes."""

    is_fixed: bool
    """Whether the examples all show one scene, as from a fixed camera."""
    class_aspects: set[Aspect]
    """The aspects of a picture that may be what tells two of the classes apart."""

    @classmethod
    def of(cls, fingerprints: np.ndarray, labels: np.ndarray) -> Scenes:
        """Compare the examples of each pair of classes."""
        fingerprints, labels = fingerprints[:_MOST_COMPARED], labels[:_MOST_COMPARED]
        edges = fingerprints[:, :_GRADIENTS].reshape(len(labels), _CELLS**2, -1)
        colours = fingerprints[:, _GRADIENTS:].reshape(len(labels), -1, 3)
        whole = _unit(fingerprints[:, :_GRADIENTS])
        same = whole @ whole.T > _SAME_SCENE
        aspects = set[Aspect]()
        pairs = {(labels[a], labels[b]) for a, b in np.argwhere(same) if labels[a] < labels[b]}
        for first, second in pairs:
            a, b = np.ix_(labels == first, labels == second)
            unchanged = (_unit(edges[a]) * _unit(edges[b])).sum(-1) > _SAME_CELL
            aspects |= {"position", *_lit_differently(colours[a] - colours[b], unchanged)}
        return cls(len(labels) > 1 and bool(same.mean(1).min() > 0.5), aspects)

    @property
    def safe_kinds(self) -> list[str]:
        """The kinds of light view that cannot make one of the classes look like another."""
        return [name for name, kind in KINDS.items() if not kind.changes & self.class_aspects]


def _lit_differently(ratios: np.ndarray, unchanged: np.ndarray) -> list[Aspect]:
    """Return how the light of the same things differs, in the same way for every pair of examples.

    `ratios` is (examples, others, cells, 3), and `unchanged` marks the cells with the same edges.
    """

    def differs(changes: np.ndarray, limit: float) -> bool:
        counts = (((way * changes > limit) & unchanged).sum(-1) for way in (1, -1))
        return any(count.min() >= _LEAST_CELLS for count in counts)

    brightness = ratios.mean(-1)
    found: dict[Aspect, bool] = {
        "brightness": differs(brightness, _OTHER_BRIGHTNESS),
        "colour": any(differs(ratios[..., n] - brightness, _OTHER_COLOUR) for n in range(3)),
    }
    return [aspect for aspect, is_so in found.items() if is_so]


def _by_cell(grid: np.ndarray) -> np.ndarray:
    """Regroup (side, side, channels) as (cells, pixels of a cell, channels)."""
    size = _SIDE // _CELLS
    return (
        grid.reshape(_CELLS, size, _CELLS, size, -1).swapaxes(1, 2).reshape(_CELLS**2, size**2, -1)
    )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1)
