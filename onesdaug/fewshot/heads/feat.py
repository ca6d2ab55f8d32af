"""FEAT (Ye et al., 2020): ProtoNet, with self-attention among the prototypes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.prototype import FittedPrototypes, PrototypeHead
from onesdaug.fewshot.vectors import softmax


@dataclass(frozen=True, kw_only=True)
class FeatHead(PrototypeHead):
    """Moves each prototype by one attention layer, which was trained with the encoder."""

    name: ClassVar[str] = "feat"
    attention: Mapping[str, np.ndarray]
    """The layer's weights, under the names of FEAT's checkpoints."""

    @classmethod
    @override
    def from_bundle(cls, bundle: Bundle, settings: Settings) -> Head:
        shared = settings.model_dump(include={"metric", "temperature", "original_weight"})
        return cls(attention=bundle.head_weights(), **shared)

    @override
    def merge_support(self, features: np.ndarray) -> np.ndarray:
        """Return each image's merged features, followed by their attention query and value.

        The projections are linear, so they can run once an image and not once an episode.
        """
        merged, weights = self.merge(features), self.attention
        flat = merged.reshape(-1, merged.shape[-1])
        query = flat @ (weights["w_qs.weight"].T @ weights["w_ks.weight"])
        value = flat @ (weights["fc.weight"] @ weights["w_vs.weight"]).T + weights["fc.bias"]
        return np.hstack([flat, query, value]).reshape(*merged.shape[:-1], -1)

    @override
    def fit_means(self, means: np.ndarray) -> FittedPrototypes:
        means, query, value = np.split(means, 3, -1)
        summed = means + softmax(query @ means.swapaxes(-1, -2) / means.shape[-1] ** 0.5) @ value
        centred = summed - summed.mean(-1, keepdims=True)
        normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5)
        points = normal * self.attention["layer_norm.weight"] + self.attention["layer_norm.bias"]
        return FittedPrototypes(self, points)
