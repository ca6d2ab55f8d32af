"""The networks that `distill` makes: an encoder, perhaps beside CLIP, under one linear layer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD


class Projected(nn.Module):
    """A network with a linear layer that maps its features into a teacher's space."""

    def __init__(self, network: nn.Module, width: int, teacher_width: int) -> None:
        super().__init__()
        self.network = network
        self.projection = nn.Linear(width, teacher_width)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to (batch, the teacher's width)."""
        return self.projection(self.network(pixels))


class WithConditioner(nn.Module):
    """An encoder and IP-Adapter's CLIP, which both look at the encoder's picture."""

    def __init__(
        self,
        encoder: nn.Module,
        clip: nn.Module,
        *,
        side: int,
        clip_side: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        """`side`, `mean` and `std` are the encoder's."""
        super().__init__()
        self.encoder = encoder
        self.clip = clip
        own_mean, own_std, clip_mean, clip_std = (
            torch.tensor(one).view(-1, 1, 1)
            for one in (mean, std, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        )
        self.register_buffer("scale", own_std / clip_std)
        self.register_buffer("shift", (own_mean - clip_mean) / clip_std)
        # As a matrix, because TensorRT refuses an antialiased `Resize`.
        eye = torch.eye(side)[None, None]
        matrix = functional.interpolate(eye, (clip_side, side), mode="bicubic", antialias=True)
        self.register_buffer("resize", None if side == clip_side else matrix[0, 0])

    def forward(self, pixels: Tensor) -> Tensor:
        """Map the encoder's normalised pixels to its features, followed by CLIP's embedding."""
        seen = pixels * self.get_buffer("scale") + self.get_buffer("shift")
        if self.resize is not None:
            matrix = self.get_buffer("resize")
            seen = matrix @ seen @ matrix.T
        return torch.cat([self.encoder(pixels), self.clip(seen)], -1)
