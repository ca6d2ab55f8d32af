"""Confidence calibration: the one factor that makes a softmax of a head's scores a probability."""

from __future__ import annotations

import math

import numpy as np

from onesdaug.fewshot.vectors import class_means, softmax

_PRIOR_SPREAD = 0.5
"""The standard deviation of a factor's logarithm around its estimate, before any image is seen."""
_MOST_PULL = 1.0
"""The prior's greatest slope below the estimate, so that a few wrong answers lower the scores."""
_REACH, _HALVINGS = 6.0, 12
_WELL_APART, _USUAL_UNEVENNESS = 0.5, 0.13


def mean_margin(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return how far the examples score their own class above the other classes, on average."""
    own = scores[np.arange(len(labels)), labels]
    others = (scores.sum(-1) - own) / (scores.shape[-1] - 1)
    found = float(np.mean(own - others))
    return found if found > 1e-12 else 1.0  # Identical examples have no margin to scale by.


def balanced_margin(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the `mean_margin` with every class weighted alike."""
    classes, numbered = np.unique(labels, return_inverse=True)
    return mean_margin(class_means(scores, numbered), classes)


def expected_margin(classes: int, apart: np.ndarray | None = None) -> float:
    """Return the `mean_margin` that the examples' logits should have, when none can be held out.

    At one shot, the best value was from 4 between two sibling products to 24 among distinct animals
    and things. `apart` is the distance of each pair of classes, where unrelated pictures are 1
    apart. Pairs that are all about as far apart show that chance likenesses are small.
    """
    margin = 6 + 2 * math.log(classes)
    if apart is None or apart.mean() <= 0:
        return margin
    if classes > 2:
        evenness = _USUAL_UNEVENNESS * apart.mean() / max(apart.std(ddof=1), 1e-9)
        margin *= np.clip(evenness ** (1 - 2 / classes), 0.8, 2)
    return float(margin * np.clip(apart.mean() / _WELL_APART, 0.75, 1))


def fit_scale(scores: np.ndarray, labels: np.ndarray, estimate: float) -> np.ndarray:
    """Return the most probable factor for held-out scores of (..., images, classes).

    This is temperature scaling (Guo et al., 2017) with classes weighted alike, and a prior around
    `estimate`. Without the prior, a few images that are all right would make every answer certain.
    """
    own, weights = scores[..., np.arange(len(labels)), labels], 1 / np.bincount(labels)[labels]
    weights *= len(labels) / weights.sum()
    behind = (estimate * (scores - own[..., None])).astype(np.float32)
    shift, step = np.zeros(scores.shape[:-2], np.float32), _REACH / 2
    for _ in range(_HALVINGS):  # Bisect on the slope of the loss, in the factor's logarithm.
        logits = np.exp(shift)[..., None, None] * behind
        prior = np.maximum(shift / _PRIOR_SPREAD**2, -_MOST_PULL)
        slope = (softmax(logits) * logits).sum(-1) @ weights + prior
        shift, step = shift - step * np.sign(slope).astype(np.float32), step / 2
    return estimate * np.exp(shift.astype(np.float64))


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (..., images): the negative logarithm of the probability of each image's label."""
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[..., np.arange(len(labels)), labels]
