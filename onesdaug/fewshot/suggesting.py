"""Choosing the images that are most worth labelling next.

Each choice is the image that most increases how well the heap is covered by labelled images, which
is MaxHerding (Bae et al., 2024). A doubtful image counts for more, and one of a crowd for less, so
that a common kind or a burst does not hide a rare kind. A near copy of a choice adds no cover.
"""

from __future__ import annotations

import numpy as np

from onesdaug.fewshot.vectors import spread_out, unit

_MOST_COMPARED, _MOST_NOVEL = 1500, 100
"""A larger heap is sampled, and the images that are least like any labelled one are added."""
_SAME = 1e-5
"""Two images are copies if their cosine distance is no more than this."""
WIDTH = 0.5
"""The kernel's width, as a share of the median squared distance between two images."""
CROWDING = 0.5
"""An image's weight falls with this power of the density around it."""
SURE_WEIGHT = 0.1
"""The weight of an image whose answer is certain, where a tie has 1 more."""


def suggest(
    heap: np.ndarray, labelled: np.ndarray, count: int, doubts: np.ndarray | None = None
) -> list[int]:
    """Return up to `count` rows of `heap`, the best first. Both arrays are (images, width).

    `doubts` has a number from 0 to 1 for each row, if there is a classifier yet. An exact copy of a
    labelled or chosen image is never returned.
    """
    if not len(heap):
        return []
    lengths = np.sqrt(np.einsum("ij,ij->i", heap, heap)).clip(1e-12)
    rows = spread_out(len(heap), max(_MOST_COMPARED, 2 * count))
    nearest = ((heap @ unit(labelled).T) / lengths[:, None]).max(1, initial=-1)
    if len(labelled):
        rows = np.union1d(rows, np.argsort(nearest)[:_MOST_NOVEL])
    compared = unit(heap[rows]).astype(np.float32)
    apart = np.maximum(1 - compared @ compared.T, 0)
    width = _kernel_width(apart)
    kernel = np.exp(-apart / width)
    cover = (
        np.exp((nearest[rows] - 1) / width) if len(labelled) else np.zeros(len(rows), np.float32)
    )
    weights = np.square(kernel**2).sum(1) ** -CROWDING
    if doubts is not None:
        weights *= SURE_WEIGHT + doubts[rows]
    free, chosen = nearest[rows] < 1 - _SAME, list[int]()
    gains = np.where(free, np.inf, -1)
    while len(chosen) < count and free.any():
        # A gain only falls, so one that is up to date and still the highest is the best.
        best = int(gains.argmax())
        gains[best] = np.maximum(kernel[best] - cover, 0) @ weights
        if gains[best] >= gains.max():
            chosen.append(int(rows[best]))
            cover, free = np.maximum(cover, kernel[best]), free & (apart[best] > _SAME)
            gains[~free] = -1
    return chosen


def _kernel_width(apart: np.ndarray) -> float:
    some = apart[::7]  # A sample of the rows gives the median closely enough.
    different = some[some > _SAME]
    return WIDTH * float(np.median(different)) if different.size else 1.0
