"""A transformer's linear layer in INT8, for a graph that scales each token as it runs.

No range is stored, so no image can be clipped. The samples only balance the channels against the
weights (SmoothQuant, Xiao et al., 2023) and correct the bias, for which any photos will do.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.models.plain.forward import Channels

_GELU_LOWEST = -0.17
_GELU_ZERO = 32
"""The byte that stands for 0 after a GELU. Most values are near 0, so it must be exact."""


@dataclass(frozen=True)
class RoundedLayer:
    """A linear layer on an input that is first multiplied by `gain` and moved by `shift`."""

    gain: np.ndarray
    shift: np.ndarray
    zero: int
    """The byte that stands for 0. A token's peak becomes 255."""
    least_peak: float
    """The least that a token's peak is taken to be, so that its lowest value fits too."""
    integers: np.ndarray
    """(outputs, inputs)."""
    steps: np.ndarray
    bias: np.ndarray


def round_layer(
    weight: np.ndarray, bias: np.ndarray, seen: Channels, *, after_gelu: bool
) -> RoundedLayer:
    """Quantise a weight of (outputs, inputs), given the statistics of the layer's input."""
    centre = np.zeros_like(seen.mean) if after_gelu else seen.mean
    peaks = _with_floor(np.maximum(seen.highest - centre, centre - seen.lowest), 0.3)
    strengths = _with_floor(np.sqrt((weight**2).mean(0)), 0.05)
    if after_gelu:  # A channel that the samples left silent may be loud on other images.
        gain = np.sqrt(strengths) / _with_floor(peaks, 1) ** 0.3
        gain = np.minimum(gain / np.median(gain), 1.5)
    else:
        gain = np.sqrt(strengths / peaks)
    scaled = weight / gain
    steps = _steps(scaled)
    integers = np.rint(scaled / steps[:, None])
    # Rounding the weights moves the mean of each output, and the bias takes that back.
    bias = bias + weight @ seen.mean - steps * (integers @ ((seen.mean - centre) * gain))
    zero = _GELU_ZERO if after_gelu else 128
    least = -_GELU_LOWEST * float(gain.max()) * (255 - zero) / zero if after_gelu else 1e-6
    return RoundedLayer(gain, -centre * gain, zero, least, integers.astype(np.int8), steps, bias)


def _steps(weight: np.ndarray) -> np.ndarray:
    """Return the smallest step for each output's weights at which no x86 processor saturates.

    Without VNNI, the products of inputs 2k and 2k + 1 are added in 16 bits. Those inputs reach 255,
    so the two weights may add up to 128, and each is rounded by up to a half.
    """
    pairs = np.add.reduceat(weight, np.arange(0, weight.shape[1], 2), 1)
    peaks = np.maximum(np.abs(weight).max(1), np.abs(pairs).max(1))
    return np.maximum(peaks / 127, 1e-20)


def _with_floor(values: np.ndarray, share_of_median: float) -> np.ndarray:
    return np.maximum(values, max(share_of_median * float(np.median(values)), 1e-12))
