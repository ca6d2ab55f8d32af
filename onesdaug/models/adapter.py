"""IP-Adapter: an image embedding becomes keys and values for each cross-attention layer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from safetensors.torch import load_file
from torch import Tensor, nn

from onesdaug.errors import InputError

IMAGE_TOKENS = 4


def cross_attention_layers(unet: UNet2DConditionModel) -> list[Attention]:
    """The UNet's cross-attention layers in IP-Adapter's order: down, up, and the middle last."""
    blocks = (unet.down_blocks, unet.up_blocks, unet.mid_block)
    return [
        layer
        for block in blocks
        if block is not None
        for name, layer in block.named_modules()
        if name.endswith("attn2")
    ]


class Adapter(nn.Module):
    """The adapter's weights. `state_dict()` has the keys of the published safetensors file."""

    def __init__(self, embedding: int, context: int, widths: Sequence[int], tokens: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.context = context
        self.widths = list(widths)
        self.tokens = tokens
        self.image_proj = nn.ModuleDict(
            {"proj": nn.Linear(embedding, tokens * context), "norm": nn.LayerNorm(context)}
        )
        # Even numbers belong to self-attention layers, which have no adapter weights.
        self.ip_adapter = nn.ModuleDict(
            {str(2 * index + 1): _KeyValue(context, width) for index, width in enumerate(widths)}
        )

    def forward(self, embedding: Tensor) -> Tensor:
        """(batch, embedding) to (batch, tokens, 2 x sum(widths)): key, value, key, value, ..."""
        tokens = self.image_proj["proj"](embedding).unflatten(1, (self.tokens, self.context))
        tokens = self.image_proj["norm"](tokens)
        return torch.cat([part for layer in self.ip_adapter.values() for part in layer(tokens)], -1)

    def nested_state(self) -> dict[str, dict[str, Tensor]]:
        """The layout of the published `.bin` file, which is also what diffusers takes."""
        return {name: child.state_dict() for name, child in self.named_children()}


class _KeyValue(nn.Module):
    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.to_k_ip = nn.Linear(context, width, bias=False)
        self.to_v_ip = nn.Linear(context, width, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.to_k_ip(tokens), self.to_v_ip(tokens)


def load_adapter(path: Path) -> Adapter:
    """Read a `.safetensors` or `.bin` adapter, without running any code from the file."""
    if path.suffix == ".safetensors":
        state = load_file(path)
    else:
        nested = torch.load(path, map_location="cpu", weights_only=True)
        state = {f"{top}.{key}": value for top in nested for key, value in nested[top].items()}
    if "image_proj.proj.weight" not in state:
        raise InputError(
            f"{path} is not a plain IP-Adapter: it has no image_proj.proj.weight. The plus and "
            "face variants are not supported; use ip-adapter_sd15.safetensors."
        )
    projected, embedding = state["image_proj.proj.weight"].shape
    (context,) = state["image_proj.norm.weight"].shape
    layers = sum(key.endswith("to_k_ip.weight") for key in state)
    widths = [len(state[f"ip_adapter.{2 * i + 1}.to_k_ip.weight"]) for i in range(layers)]
    adapter = Adapter(embedding, context, widths, projected // context)
    adapter.load_state_dict(state)
    return adapter


def check_fits(adapter: Adapter, unet: UNet2DConditionModel) -> None:
    widths = [layer.inner_dim for layer in cross_attention_layers(unet)]
    if (adapter.widths, adapter.context) != (widths, unet.config.cross_attention_dim):
        raise InputError(
            f"The adapter was made for another UNet: it has layer widths {adapter.widths} and "
            f"context {adapter.context}, but the generator has {widths} and "
            f"{unet.config.cross_attention_dim}. Give a matching pair with --generator and "
            "--adapter."
        )
