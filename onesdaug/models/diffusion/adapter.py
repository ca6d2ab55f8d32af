"""IP-Adapter: from CLIP's embedding to keys and values for each cross-attention layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.loaders import UNet2DConditionLoadersMixin
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import BY_CONTEXT, FLUX, SD3
from onesdaug.models.weights import load_tensors

IMAGE_TOKENS = 4
_KEY_AND_VALUE = ("to_k_ip", "to_v_ip")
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
    """An IP-Adapter: diffusers' projection to image tokens, and each layer's keys and values."""

    def __init__(self, projection: dict[str, Tensor], widths: Sequence[int]) -> None:
        """`projection` is the `image_proj` of a published file. The layers start untrained."""
        super().__init__()
        self.projection, self.widths = projection, list(widths)
        self.plus = "latents" in projection
        """Whether this is the plus variant, which reads CLIP's patch tokens."""
        self.embedding = projection["proj_in.weight" if self.plus else "proj.weight"].shape[1]
        self.context = len(projection["norm_out.weight" if self.plus else "norm.weight"])
        self.ip_adapter = nn.ModuleDict()
        for index, width in enumerate(widths):
            layer = {name: nn.Linear(self.context, width, bias=False) for name in _KEY_AND_VALUE}
            # Even numbers belong to self-attention layers, which have no adapter weights.
            self.ip_adapter[str(2 * index + 1)] = nn.ModuleDict(layer)
        loader = UNet2DConditionLoadersMixin()
        self.image_proj = loader._convert_ip_adapter_image_proj_to_diffusers(projection, False)

    def forward(self, embedding: Tensor) -> Tensor:
        """Map `embed`'s result to (batch, tokens, 2 x sum(widths)): key, value, key, value, ..."""
        tokens = self.image_proj(embedding)
        parts = [part for layer in self.ip_adapter.values() for part in layer.children()]
        return torch.cat([part(tokens) for part in parts], -1)

    def embed(self, clip: nn.Module, pixels: Tensor) -> Tensor:
        """Run CLIP, and return its embedding or, for plus, its penultimate layer's tokens."""
        if self.plus:
            return clip(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]
        return clip(pixel_values=pixels).image_embeds

    def blank(self, load_clip: Callable[[], Any]) -> Tensor:
        """Return the embedding of the unconditional branch, as in the adapter's own code."""
        if not self.plus:
            return torch.zeros(1, self.embedding)
        clip = load_clip()
        self.check_reads(clip)
        return self.embed(clip, torch.zeros(1, 3, *[clip.config.image_size] * 2))

    def check_reads(self, clip: Any) -> None:
        """Raise `InputError` unless this CLIP's embeddings are as wide as the adapter takes."""
        given = clip.config.hidden_size if self.plus else clip.config.projection_dim
        if given != self.embedding:
            raise InputError(
                f"The adapter takes embeddings of {self.embedding} numbers, but its "
                f"image encoder gives {given}. Give its own with --image-encoder."
            )

    def nested_state(self) -> dict[str, dict[str, Tensor]]:
        """Return the weights nested as in the published `.bin` file, which diffusers takes too."""
        return {"image_proj": self.projection, "ip_adapter": self.ip_adapter.state_dict()}


def flattened(nested: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the weights of an adapter's `.bin` file under the names of its safetensors file."""
    return {f"{top}.{key}": value for top in nested for key, value in nested[top].items()}


def load_adapter(path: Path) -> IpAdapter:
    """Read a `.safetensors` or `.bin` adapter, without running any code from the file."""
    state = load_tensors(path)
    if "image_proj" in state:
        state = flattened(state)
    if any(
        "double_blocks." in key or ("to_k_ip" in key and value.shape[-1] in _TRANSFORMER_CONTEXTS)
        for key, value in state.items()
    ):
        raise InputError(
            f"The adapter {path} was made for {SD3} or {FLUX}. Give an --adapter for Stable "
            "Diffusion 1.5."
        )
    projection, layers = (
        {key.removeprefix(top): value for key, value in state.items() if key.startswith(top)}
        for top in ("image_proj.", "ip_adapter.")
    )
    if projection.keys().isdisjoint({"proj.weight", "latents"}):
        raise InputError(
            f"{path} is not a plain, light or plus IP-Adapter. The full-face and FaceID variants "
            "are not supported. Give --adapter-weights models/ip-adapter_sd15.safetensors."
        )
    keys = {int(key.split(".")[0]): value for key, value in layers.items() if "to_k_ip" in key}
    try:  # diffusers checks the rest of the projection, and names any weight that it lacks.
        adapter = IpAdapter(projection, [len(keys[number]) for number in sorted(keys)])
        missing = sorted(flattened(adapter.nested_state()).keys() - state.keys())
    except KeyError as error:
        missing = [f"image_proj.{error.args[0]}"]
    if missing:
        raise InputError(f"The adapter {path} lacks {missing[0]}. Give a whole --adapter.")
    adapter.ip_adapter.load_state_dict(layers)
    return adapter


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
