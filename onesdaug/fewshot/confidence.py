"""Confidence calibration: the one factor that makes a softmax of a head's scores a probability."""

from __future__ import annotations

import math

import numpy as np

from onesdaug.fewshot.vectors import softmax

_PRIOR_SPREAD = 0.5
"""The standard deviation of a factor's logarithm around its estimate, before any image is seen."""
_REACH, _HALVINGS = 6.0, 12


def lead(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return how far the examples score their own class above the other classes, on average."""
    own = scores[np.arange(len(labels)), labels]
    others = (scores.sum(-1) - own) / (scores.shape[-1] - 1)
    found = float(np.mean(own - others))
    return found if found > 1e-12 else 1.0  # Examples that are all alike have no lead to scale by.


def estimated_lead(classes: int) -> float:
    """Return the `lead` that the examples' logits should have, when none can be held out.

    At one shot, the best value was from 5 among two sibling products to 15 among 81 products.
    """
    return 8 + 1.5 * math.log(classes)


def fit_scale(scores: np.ndarray, labels: np.ndarray, estimate: float) -> np.ndarray:
    """Return the most probable factor for held-out scores of (..., images, classes).

    This is temperature scaling (Guo et al., 2017) with a log-normal prior around `estimate`.
    Without the prior, a few images that are all right would make every answer certain.
    """
    own = scores[..., np.arange(len(labels)), labels]
    behind = (estimate * (scores - own[..., None])).astype(np.float32)
    shift, step = np.zeros(scores.shape[:-2], np.float32), _REACH / 2
    for _ in range(_HALVINGS):  # Bisect on the slope of the loss, in the factor's logarithm.
        logits = np.exp(shift)[..., None, None] * behind
        slope = (softmax(logits) * logits).sum((-1, -2)) + shift / _PRIOR_SPREAD**2
        shift, step = shift - step * np.sign(slope), step / 2
    return estimate * np.exp(shift.astype(np.float64))


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (..., images): the negative logarithm of the probability of each image's label."""
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[..., np.arange(len(labels)), labels]
