"""Cross-attention over text and image, with the keys and values computed beforehand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor
from torch.nn import functional

from onesdaug.export.rewrites import BatchLayout


@dataclass(frozen=True)
class AttentionContext:
    """Precomputed keys and values, passed through diffusers' blocks as `encoder_hidden_states`."""

    text: Sequence[Tensor]
    """Key, value, key, value, ... for each layer: (branches, tokens, width)."""
    image: Sequence[Tensor]
    """The image's keys and values, in the same order: (branches x batch, tokens, width)."""
    adapter_scale: Tensor


class TabledAttention:
    """A diffusers processor for cross-attention layer `index`, on precomputed keys and values."""

    def __init__(self, index: int, rows: BatchLayout, *, joint: bool) -> None:
        self.rows = rows
        self.parts = slice(2 * index, 2 * index + 2)
        self.joint = joint

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: AttentionContext,
        attention_mask: None = None,
    ) -> Tensor:
        """Attend to the text and the image, from and to (branches x batch, tokens, width)."""

        def heads(tokens: Tensor) -> Tensor:
            return tokens.to(hidden_states.dtype).unflatten(2, (attn.heads, -1)).transpose(1, 2)

        def for_each_image(by_branch: Tensor) -> Tensor:
            return by_branch[:, None].expand(-1, self.rows.batch, -1, -1).flatten(0, 1)

        context = encoder_hidden_states
        query = heads(attn.to_q(hidden_states))
        text = [heads(for_each_image(part)) for part in context.text[self.parts]]
        image = [heads(part) for part in context.image[self.parts]]
        scale = context.adapter_scale.to(hidden_states.dtype)

        def attend(key: Tensor, value: Tensor) -> Tensor:
            mixed = functional.scaled_dot_product_attention(query, key, value)
            return mixed.transpose(1, 2).flatten(2)

        if self.joint:
            key, value = (torch.cat([t, scale * i], 2) for t, i in zip(text, image, strict=True))
            mixed = attend(key, value)
        else:
            mixed = attend(*text) + scale * attend(*image)
        return attn.to_out[0](mixed)
