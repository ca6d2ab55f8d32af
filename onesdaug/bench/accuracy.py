"""One-shot accuracy with and without views, on the same episodes of a labelled set of images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.recipe import Settings
from onesdaug.runtime import heads

_EPISODES = 4000
_RESAMPLES = 400
_EPISODES_A_RESAMPLE = 200


@dataclass(frozen=True)
class Gain:
    """In percent."""

    images: int
    plain_accuracy: float
    accuracy: float
    gain: float
    gain_interval: tuple[float, float]
    """95%, from resampling the images: more episodes of the same images would not narrow it."""


def one_shot_gain(features: np.ndarray, labels: np.ndarray, settings: Settings) -> Gain:
    """An episode draws one support image for every class, and all other images are queries."""
    everyone = np.arange(len(features))
    # scores[i][support, query]: without views for i = 0, and with them for i = 1.
    scores = [
        np.ascontiguousarray(
            heads.logits(used, heads.prototypes(used, everyone, settings), settings).T, np.float32
        )
        for used in (features[:, :1], features)
    ]
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    truth = np.unique(labels, return_inverse=True)[1]
    random = np.random.default_rng(settings.seed)

    def accuracies(members: list[np.ndarray], episodes: int) -> np.ndarray:
        supports = np.stack([random.choice(images, episodes) for images in members], 1)
        copies = np.bincount(np.concatenate(members), minlength=len(features))
        weights = np.tile(copies, (episodes, 1))
        np.put_along_axis(weights, supports, 0, 1)  # A support image is never its own query.
        right = [(table[supports].argmax(1) == truth) * weights for table in scores]
        return 100 * np.sum(right, (1, 2)) / max(weights.sum(), 1)

    rounds = _EPISODES // _EPISODES_A_RESAMPLE
    plain, augmented = np.mean(
        [accuracies(classes, _EPISODES_A_RESAMPLE) for _ in range(rounds)], 0
    )
    resampled = [
        accuracies([random.choice(c, len(c)) for c in classes], _EPISODES_A_RESAMPLE)
        for _ in range(_RESAMPLES)
    ]
    low, high = np.percentile(np.diff(resampled), [2.5, 97.5]).tolist()
    return Gain(
        len(features), float(plain), float(augmented), float(augmented - plain), (low, high)
    )
