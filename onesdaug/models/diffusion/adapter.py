"""IP-Adapter's two projections from CLIP to image tokens, with the published weight names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn import functional

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import BY_CONTEXT, FLUX, SD3
from onesdaug.models.weights import load_tensors

IMAGE_TOKENS = 4
_TRANSFORMER_CONTEXTS = (2432, 4096)
"""The widths of the image tokens in the adapters of Stable Diffusion 3.5 and of Flux."""


def cross_attention_layers(unet: UNet2DConditionModel) -> list[Attention]:
    """Return the UNet's cross-attention layers in IP-Adapter's order: down, up, then middle."""
    blocks = (unet.down_blocks, unet.up_blocks, unet.mid_block)
    return [
        layer
        for block in blocks
        if block is not None
        for name, layer in block.named_modules()
        if name.endswith("attn2")
    ]


class IpAdapter(nn.Module):
    """An IP-Adapter's weights. `state_dict()` has the keys of the published safetensors file."""

    def __init__(self, image_proj: Projection | Resampler, widths: Sequence[int]) -> None:
        super().__init__()
        self.image_proj = image_proj
        self.context = context = image_proj.context
        self.widths = list(widths)
        # Even numbers belong to self-attention layers, which have no adapter weights.
        self.ip_adapter = nn.ModuleDict(
            {str(2 * index + 1): _KeyValue(context, width) for index, width in enumerate(widths)}
        )

    @property
    def plus(self) -> bool:
        """Whether this is the plus variant, which reads CLIP's patch tokens."""
        return isinstance(self.image_proj, Resampler)

    def forward(self, embedding: Tensor) -> Tensor:
        """Map `embed`'s result to (batch, tokens, 2 x sum(widths)): key, value, key, value, ..."""
        tokens = self.image_proj(embedding)
        return torch.cat([part for layer in self.ip_adapter.values() for part in layer(tokens)], -1)

    def embed(self, clip: nn.Module, pixels: Tensor) -> Tensor:
        """Run CLIP, and return its embedding or, for plus, its penultimate layer's tokens."""
        if self.plus:
            return clip(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]
        return clip(pixel_values=pixels).image_embeds

    def blank(self, load_clip: Callable[[], Any]) -> Tensor:
        """Return the embedding of the unconditional branch, as in the adapter's own code."""
        if not self.plus:
            return torch.zeros(1, self.image_proj.embedding)
        clip = load_clip()
        self.check_reads(clip)
        return self.embed(clip, torch.zeros(1, 3, *[clip.config.image_size] * 2))

    def check_reads(self, clip: Any) -> None:
        """Raise `InputError` unless this CLIP's embeddings are as wide as the adapter takes."""
        given = clip.config.hidden_size if self.plus else clip.config.projection_dim
        if given != self.image_proj.embedding:
            raise InputError(
                f"The adapter takes embeddings of {self.image_proj.embedding} numbers, but its "
                f"image encoder gives {given}. Give its own with --image-encoder."
            )

    def nested_state(self) -> dict[str, dict[str, Tensor]]:
        """Return the weights nested as in the published `.bin` file, which diffusers takes too."""
        return {name: child.state_dict() for name, child in self.named_children()}


class _KeyValue(nn.Module):
    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.to_k_ip = nn.Linear(context, width, bias=False)
        self.to_v_ip = nn.Linear(context, width, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, tokens, context) to keys and values, each of (batch, tokens, width)."""
        return self.to_k_ip(tokens), self.to_v_ip(tokens)


def load_adapter(path: Path) -> IpAdapter:
    """Read a `.safetensors` or `.bin` adapter, without running any code from the file."""
    state = load_tensors(path)
    if "image_proj" in state:
        state = {f"{top}.{key}": value for top in state for key, value in state[top].items()}
    if any(
        "double_blocks." in key or ("to_k_ip" in key and value.shape[-1] in _TRANSFORMER_CONTEXTS)
        for key, value in state.items()
    ):
        raise InputError(
            f"The adapter {path} was made for {SD3} or {FLUX}. Give an --adapter for Stable "
            "Diffusion 1.5."
        )
    try:
        adapter = _sized_for(state, path)
        missing = sorted(adapter.state_dict().keys() - state.keys())
    except KeyError as error:
        missing = list(error.args)
    if missing:
        raise InputError(f"The adapter {path} lacks {missing[0]}. Give a whole --adapter.")
    adapter.load_state_dict(state)
    return adapter


def _sized_for(state: dict[str, Tensor], path: Path) -> IpAdapter:
    image_proj: Projection | Resampler
    if "image_proj.proj.weight" in state:
        projected, embedding = state["image_proj.proj.weight"].shape
        (context,) = state["image_proj.norm.weight"].shape
        image_proj = Projection(embedding, context, projected // context)
    elif "image_proj.latents" in state:
        image_proj = Resampler(
            embedding=state["image_proj.proj_in.weight"].shape[1],
            context=len(state["image_proj.proj_out.weight"]),
            tokens=state["image_proj.latents"].shape[1],
            width=state["image_proj.latents"].shape[2],
            inner=len(state["image_proj.layers.0.0.to_q.weight"]),
            depth=sum(key.endswith(".to_kv.weight") for key in state),
        )
    else:
        raise InputError(
            f"{path} is not a plain, light or plus IP-Adapter. The full-face and FaceID variants "
            "are not supported. Give --adapter-weights models/ip-adapter_sd15.safetensors."
        )
    layers = sum(key.endswith("to_k_ip.weight") for key in state)
    widths = [len(state[f"ip_adapter.{2 * i + 1}.to_k_ip.weight"]) for i in range(layers)]
    return IpAdapter(image_proj, widths)


def fit_to(adapter: IpAdapter, unet_config: dict[str, Any]) -> IpAdapter:
    """Drop the adapter's layers that a UNet pruned like BK-SDM lacks, and check that it fits.

    Such a UNet keeps the first layers of each block, the last one too on the way up, and perhaps no
    middle block.
    """
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(unet_config)
    downs, ups = (
        [len(block.attentions) for block in blocks if hasattr(block, "attentions")]
        for blocks in (unet.down_blocks, unet.up_blocks)
    )
    depth, rest = divmod(len(adapter.widths) - 1 - len(ups), max(len(downs) + len(ups), 1))
    same_family = adapter.context == unet.config.cross_attention_dim
    if same_family and not rest and len(cross_attention_layers(unet)) < len(adapter.widths):
        kept = [block * depth + i for block, count in enumerate(downs) for i in range(count)]
        for block, count in enumerate(ups):
            start = len(downs) * depth + block * (depth + 1)
            kept += [*range(start, start + count - 1), start + depth]
        kept += [len(adapter.widths) - 1] * hasattr(unet.mid_block, "attentions")
        layers = list(adapter.ip_adapter.values())
        adapter.widths = [adapter.widths[i] for i in kept]
        adapter.ip_adapter = nn.ModuleDict({str(2 * n + 1): layers[i] for n, i in enumerate(kept)})
    check_fits(adapter, unet)
    return adapter


def check_fits(adapter: IpAdapter, unet: UNet2DConditionModel) -> None:
    """Raise `InputError` unless the adapter's widths match the UNet's cross-attention layers."""
    widths = [layer.inner_dim for layer in cross_attention_layers(unet)]
    context = unet.config.cross_attention_dim
    if (adapter.widths, adapter.context) != (widths, context):
        family = BY_CONTEXT.get(adapter.context)
        named = f", that of {family}" if family and adapter.context != context else ""
        raise InputError(
            f"The adapter was made for another UNet{named}: it has layer widths "
            f"{adapter.widths} and context {adapter.context}, but the generator has {widths} and "
            f"{context}. Give a matching pair with --generator and --adapter."
        )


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
