"""The towers' forward pass in NumPy, step by step as published.

Export checks its rearranged graphs against this, and takes the activations' statistics from it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.models.encoders.from_weights import (
    Block,
    LayerWeights,
    Mlp,
    SiglipText,
    Transformer,
    VisionTower,
)

_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
"""Abramowitz and Stegun's formula 7.1.26, which is within 2e-7. NumPy has no erf."""


@dataclass(frozen=True)
class Channels:
    """The statistics of an activation, with a number for each channel."""

    mean: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


class Forward:
    """Runs one tower, and keeps what its activations were."""

    def __init__(self, transformer: Transformer) -> None:
        self._transformer = transformer
        self.largest = 0.0
        """The largest activation so far."""
        self.seen: dict[LayerWeights, Channels] = {}
        """A linear layer's input, and a normalisation's output before its weight and bias."""

    def images(self, tower: VisionTower, pixels: np.ndarray) -> np.ndarray:
        """Map normalised pixels of (batch, side, side, 3) to features of (batch, width)."""
        patch, side = tower.patch, pixels.shape[1]
        count = side // patch
        cut = pixels[:, : count * patch, : count * patch].reshape(-1, count, patch, count, patch, 3)
        x = np.einsum("bypxqc,ocpq->byxo", cut, tower.patches.weight(), optimize=True)
        x = x.reshape(len(x), count**2, -1) + tower.patches.bias()
        if tower.class_token:
            x = np.concatenate([tower.class_token().repeat(len(x), 0), x], 1)
        x = self._blocks(x + tower.positions(side))
        if not (head := tower.pooling):
            return x[:, 0]
        weights, biases = (
            np.split(f(), 3) for f in (head.projections.weight, head.projections.bias)
        )
        given = zip((head.probe().repeat(len(x), 0), x, x), weights, biases, strict=True)
        x = self._linear(head.out, self._attention(*(one @ w.T + b for one, w, b in given)))
        return (x + self._mlp(head.mlp, x))[:, 0]

    def sentences(self, tower: SiglipText, tokens: np.ndarray) -> np.ndarray:
        """Map token numbers of (batch, length) to features of (batch, width)."""
        x = self._blocks(tower.vocabulary()[tokens] + tower.positions())
        return self._linear(tower.projection, x)[:, -1]

    def _blocks(self, x: np.ndarray) -> np.ndarray:
        for block in self._transformer.blocks:
            x = x + self._self_attention(block, x)
            x = x + self._mlp(block.mlp, x)
        return self._norm(self._transformer.norm, x)

    def _self_attention(self, block: Block, x: np.ndarray) -> np.ndarray:
        x = self._norm(block.norm, x)
        mixed = self._attention(
            *(self._linear(a, x) for a in (block.query, block.key, block.value))
        )
        return self._linear(block.out, mixed) * (block.gain() if block.gain else 1)

    def _attention(self, *projected: np.ndarray) -> np.ndarray:
        query, key, value = (
            one.reshape(*one.shape[:2], self._transformer.heads, -1).swapaxes(1, 2)
            for one in projected
        )
        scores = self._measured(query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares @ value / shares.sum(-1, keepdims=True)
        return mixed.swapaxes(1, 2).reshape(projected[0].shape)

    def _mlp(self, mlp: Mlp, x: np.ndarray) -> np.ndarray:
        hidden = self._linear(mlp.up, self._norm(mlp.norm, x))
        hidden = np.stack([self._gelu(one) for one in hidden])  # One image fits the CPU's cache.
        return self._linear(mlp.down, hidden) * (mlp.gain() if mlp.gain else 1)

    def _gelu(self, x: np.ndarray) -> np.ndarray:
        if self._transformer.tanh_gelu:
            return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
        series = np.polyval(np.array(_ERF, np.float32), 1 / (1 + 0.3275911 * np.abs(x) / 2**0.5))
        return 0.5 * x * (1 + np.sign(x) * (1 - series * np.exp(-x * x / 2)))

    def _norm(self, layer: LayerWeights, x: np.ndarray) -> np.ndarray:
        x = self._measured(x) - x.mean(-1, keepdims=True)
        x /= np.sqrt(x.var(-1, keepdims=True) + self._transformer.epsilon)
        return self._kept(layer, x) * layer.weight() + layer.bias()

    def _linear(self, layer: LayerWeights, x: np.ndarray) -> np.ndarray:
        rows = self._kept(layer, x).reshape(-1, x.shape[-1]) @ layer.weight().T + layer.bias()
        return self._measured(rows.reshape(*x.shape[:-1], -1))

    def _kept(self, layer: LayerWeights, x: np.ndarray) -> np.ndarray:
        self.seen[layer] = Channels(x.mean((0, 1)), x.min((0, 1)), x.max((0, 1)))
        return x

    def _measured(self, x: np.ndarray) -> np.ndarray:
        self.largest = max(self.largest, float(x.max()), -float(x.min()))
        return x
