"""IP-Adapter's two projections from CLIP to image tokens, with the published weight names."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_WIDTH = 64


class Projection(nn.Module):
    """The linear projection of the plain and light IP-Adapters."""

    def __init__(self, embedding: int, context: int, tokens: int) -> None:
        super().__init__()
        self.embedding, self.context = embedding, context
        self.proj = nn.Linear(embedding, tokens * context)
        self.norm = nn.LayerNorm(context)

    def forward(self, embedding: Tensor) -> Tensor:
        """Map (batch, embedding) to image tokens of (batch, tokens, context)."""
        return self.norm(self.proj(embedding).unflatten(1, (-1, self.context)))


class Resampler(nn.Module):
    """The projection of the plus IP-Adapter, in which learnt tokens attend to CLIP's patches."""

    def __init__(
        self, embedding: int, context: int, tokens: int, width: int, inner: int, depth: int
    ) -> None:
        super().__init__()
        self.embedding, self.context = embedding, context
        self.latents = nn.Parameter(torch.randn(1, tokens, width) / width**0.5)
        self.proj_in = nn.Linear(embedding, width)
        self.layers = nn.ModuleList(_Layer(width, inner) for _ in range(depth))
        self.proj_out = nn.Linear(width, context)
        self.norm_out = nn.LayerNorm(context)

    def forward(self, patches: Tensor) -> Tensor:
        """Map (batch, patches, embedding) to image tokens of (batch, tokens, context)."""
        patches, tokens = self.proj_in(patches), self.latents.repeat(patches.shape[0], 1, 1)
        for layer in self.layers:
            tokens = layer(patches, tokens)
        return self.norm_out(self.proj_out(tokens))


class _Layer(nn.ModuleList):
    def __init__(self, width: int, inner: int) -> None:
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        feed_forward = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)
        super().__init__([_Attention(width, inner), feed_forward])

    def forward(self, patches: Tensor, tokens: Tensor) -> Tensor:
        """Update (batch, tokens, width) from patches of (batch, patches, width)."""
        tokens = tokens + self[0](patches, tokens)
        return tokens + self[1](tokens)


class _Attention(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.to_q = nn.Linear(width, inner, bias=False)
        self.to_kv = nn.Linear(width, 2 * inner, bias=False)
        self.to_out = nn.Linear(inner, width, bias=False)

    def forward(self, patches: Tensor, tokens: Tensor) -> Tensor:
        """Attend to the patches and the tokens together, giving (batch, tokens, width)."""
        tokens = self.norm2(tokens)
        key, value = self.to_kv(torch.cat([self.norm1(patches), tokens], 1)).chunk(2, -1)
        heads = [
            part.unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for part in (self.to_q(tokens), key, value)
        ]
        mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        return self.to_out(mixed.transpose(1, 2).flatten(2))
