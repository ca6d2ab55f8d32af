"""SmoothQuant (Xiao et al., 2023): moving an activation's outlier channels into the weights.

Each input channel is divided by a factor and its weights are multiplied by it. The product is the
same, and one range then suits all channels. The strength is chosen for each layer, as the one whose
rounding errors in the activation and in the weights add up to the least.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onesdaug.export.precision.ranges import ChannelRanges
from onesdaug.export.precision.schemes import Scheme

_STRENGTHS = (0.3, 0.5, 0.7, 0.85)
_WORTHWHILE = 0.8
"""The share of the error that smoothing must get below, as it costs a pass over the activation."""


@dataclass(frozen=True)
class Smoothing:
    """The SmoothQuant factors chosen for an activation, and the expected rounding noise."""

    factors: np.ndarray | None
    """A divisor for each input channel, or None if the layer is better left as it is."""
    noise: float
    """The variance that rounding is expected to add to a row, summed over the output channels."""


def choose_smoothing(
    source: ChannelRanges, weights: Sequence[np.ndarray], scheme: Scheme
) -> Smoothing:
    """Return the smoothing with the least expected rounding noise, or none if it gains too little.

    `weights` are (outputs, inputs, taps), for each layer that reads the activation.
    """
    peaks = np.concatenate([np.abs(one).max(2) for one in weights])
    energy = sum(np.einsum("oit,oit->i", one, one) for one in weights)
    if scheme.precision == "fp8":  # Its error is relative to each value, so no scaling changes it.
        return Smoothing(None, float(energy @ (source.variance + source.mean**2)) * 2**-10)
    taps = max(one.shape[2] for one in weights)

    def noise(factors: np.ndarray) -> float:
        lowest = min(0, (source.lowest / factors).min())
        highest = max(0, (source.highest / factors).max())
        step = (2 * max(-lowest, highest) if scheme.symmetric else highest - lowest) / 255
        weight_steps = (peaks * factors.astype(np.float32)).max(1) / scheme.largest_weight
        of_activation = step**2 * (factors**2 @ energy)
        # The mean's share of the weights' error goes into the bias, so only the variance counts.
        of_weights = (weight_steps @ weight_steps) * (source.variance / factors**2).sum() * taps
        return float(of_activation + of_weights) / 12

    plain = Smoothing(None, noise(np.ones(len(source.mean))))
    options = (Smoothing(f, noise(f)) for f in _candidates(source.largest, peaks.max(0)))
    best = min(options, key=lambda option: option.noise)
    return best if best.noise < _WORTHWHILE * plain.noise else plain


def _candidates(activations: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    activations, weights = with_floor(activations), with_floor(weights)
    for strength in _STRENGTHS:
        for factors in (activations**strength / weights ** (1 - strength), activations**strength):
            yield factors / np.median(factors)  # Values keep their usual size, which FP16 needs.


def with_floor(peaks: np.ndarray) -> np.ndarray:
    """Raise the smallest channel peaks to a floor.

    A channel that was nearly silent on the samples may not be later, and so needs room.
    """
    return np.maximum(peaks, max(peaks.max() * 1e-3, float(np.median(peaks)) * 0.1, 1e-12))
