"""Learning the encoder's answers from the small network's features, as a stream goes by."""

from __future__ import annotations

import numpy as np
from threadpoolctl import ThreadpoolController

from onesdaug.watch.states import Answer

MOST_SAMPLES = 256
_LENGTH, _NOISE = 0.3, 0.02
"""The cosine distance over which the kernel falls to 1 / e, and the variance of an answer."""
_DEVIATIONS = 1.3
"""It is sure when a label leads by this many of its own standard errors."""
_STEP_BACK, _RECOVERY = 2.0, 0.93
"""The factors on that number after a mistake, and after any other answer of the encoder."""


class Student:
    """A Gaussian process from features of length 1 to the margin of each label.

    It knows at most `MOST_SAMPLES`, and then forgets the one that the others explain best.
    """

    def __init__(self) -> None:
        self._samples: list[tuple[np.ndarray, Answer]] = []
        self._features = self._inverse = self._weights = np.zeros((0, 0))
        self._labels: list[str] = []
        self._caution = 1.0
        self._libraries = ThreadpoolController()

    def learn(self, features: np.ndarray, answer: Answer) -> None:
        """Take an answer of the encoder, and step back if that is not the one that was expected."""
        if self.sure_of(features) not in (None, answer.label):
            self._caution *= _STEP_BACK
        else:
            self._caution = max(1.0, self._caution * _RECOVERY)
        if len(self._samples) == MOST_SAMPLES:
            del self._samples[int(self._inverse.diagonal().argmax())]
        self._samples.append((features, answer))
        self._features = np.array([one for one, _ in self._samples])
        self._labels = sorted({one.label for _, one in self._samples})
        margins = [
            [one.margin * (one.label == n) for n in self._labels] for _, one in self._samples
        ]
        # Once woken, BLAS's other threads would spin on the encoder's cores.
        with self._libraries.limit(limits=1, user_api="blas"):
            kernel = self._kernel(self._features.T) + _NOISE * np.eye(len(margins))
            self._inverse = np.linalg.inv(kernel)
            self._weights = self._inverse @ np.array(margins)

    def sure_of(self, features: np.ndarray) -> str | None:
        """Return the label that the encoder would give, if there is little doubt of it."""
        if not self._samples:
            return None
        kernel = self._kernel(features)
        means, variance = kernel @ self._weights, 1 + _NOISE - kernel @ self._inverse @ kernel
        second, best = np.sort(np.append(means, 0))[-2:]
        is_sure = best - second > self._caution * _DEVIATIONS * np.sqrt(max(variance, _NOISE))
        return self._labels[means.argmax()] if is_sure and means.max() > 0 else None

    def leans_to(self, label: str, other: str, features: np.ndarray) -> bool:
        """Return whether `label` is the likelier of the two, however slightly."""
        means = self._means(features)
        return means.get(label, 0) > means.get(other, 0)

    def against(self, label: str, features: np.ndarray) -> float:
        """Return how far the likeliest other label leads this one, from about -1 to 1."""
        own = (means := self._means(features)).pop(label, 0)
        return max(means.values(), default=0) - own

    def _means(self, features: np.ndarray) -> dict[str, float]:
        if not self._samples:
            return {}
        return dict(
            zip(self._labels, (self._kernel(features) @ self._weights).tolist(), strict=True)
        )

    def _kernel(self, features: np.ndarray) -> np.ndarray:
        return np.exp((self._features @ features - 1).astype(np.float64) / _LENGTH)
