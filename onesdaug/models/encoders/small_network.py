"""The small network that `watch` runs in front of the encoder, as weights that need no torch.

It is timm's MobileNetV3-small (Howard et al., 2019), trained on ImageNet, under Apache-2.0.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from onesdaug.errors import OnesdaugError
from onesdaug.models.sources import FoundModel, ModelSource

log = logging.getLogger(__name__)
_EPSILON = 1e-5


@dataclass(frozen=True)
class Convolution:
    """A convolution with any batch normalisation folded into it."""

    weight: np.ndarray
    bias: np.ndarray


class SmallNetwork:
    """The tensors of a checkpoint, by timm's names."""

    def __init__(self, file: Path) -> None:
        self._tensors = {name: one.astype(np.float32) for name, one in load_file(file).items()}
        if self._tensors["blocks.5.0.conv.weight"].shape != (576, 96, 1, 1):
            raise ValueError("it is not timm's mobilenetv3_small_100")

    def has(self, name: str) -> bool:
        """Return whether it has a layer of this name."""
        return f"{name}.weight" in self._tensors

    def convolution(self, name: str, norm: str | None = None) -> Convolution:
        """Return a layer, with the batch normalisation that follows it."""
        weight = self._tensors[f"{name}.weight"]
        if norm is None:
            return Convolution(weight, self._tensors[f"{name}.bias"])
        scale, shift, mean, variance = (
            self._tensors[f"{norm}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = scale / np.sqrt(variance + _EPSILON)
        return Convolution(weight * gain[:, None, None, None], shift - mean * gain)


def find_small_network(spec: str) -> FoundModel[SmallNetwork] | None:
    """Find the network. It only saves time, so export goes on if the usual one cannot be had."""
    source = ModelSource(spec, "small-network")
    try:
        file = source.weights("model.safetensors")
    except OnesdaugError as error:
        if not source.is_pinned:
            raise
        log.warning(
            f"{str(error).splitlines()[0]} This bundle goes without it, so `watch` will run the "
            "encoder on every change. To add it, export again when it can be downloaded."
        )
        return None
    return source.part([file], lambda: SmallNetwork(file))
