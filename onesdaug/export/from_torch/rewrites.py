"""Changes to a network that leave its output as it was, up to rounding, and do less work."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional

# Which taps of a 3-wide kernel fall on the same source pixel after a nearest x2 upsample.
_TAPS = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])


class TransposedUpsample(nn.Module):
    """A nearest x2 upsample and a 3 x 3 convolution as one 4 x 4 transposed one: 4/9 the work."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(
            plain.in_channels, plain.out_channels, 4, 2, 1, device="meta"
        )
        weight = torch.einsum("ya,oiab,xb->ioyx", _TAPS, plain.weight.detach(), _TAPS)
        self.conv.weight = nn.Parameter(weight.contiguous())
        no_bias = nn.Parameter(weight.new_zeros(plain.out_channels))
        self.conv.bias = no_bias if plain.bias is None else plain.bias

    def forward(self, hidden: Tensor, output_size: None = None) -> Tensor:
        """Map (batch, inputs, height, width) to (batch, outputs, 2 x height, 2 x width)."""
        return self.conv(hidden)


def transpose_upsampling(network: nn.Module) -> None:
    """Replace each nearest x2 upsample and 3 x 3 convolution by a `TransposedUpsample`, in place.

    It finds diffusers' upsampling layers, and such pairs in a `Sequential`, as Real-ESRGAN has.
    """
    for name, module in list(network.named_modules()):
        if isinstance(module, Upsample2D):
            plain = module.interpolate and module.norm is None
            if plain and _is_3x3(getattr(module, "conv", None)):
                network.set_submodule(name, TransposedUpsample(module.conv))
        elif isinstance(module, nn.Sequential):
            for index in range(1, len(module)):
                first, second = module[index - 1], module[index]
                if _doubles(first) and isinstance(second, nn.Conv2d) and _is_3x3(second):
                    module[index - 1], module[index] = nn.Identity(), TransposedUpsample(second)


def _doubles(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Upsample) and (layer.mode, layer.scale_factor) == ("nearest", 2)


def _is_3x3(layer: object) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding_mode, layer.groups) == ((3, 3), "zeros", 1)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
    )


@dataclass
class BatchLayout:
    """How the UNet's batch divides into guidance branches and images. Set anew for each call."""

    branches: int = 2
    batch: int = 1

    def repeat(self, by_image: Tensor) -> Tensor:
        """Copy (batch, ...) for each guidance branch, giving (branches x batch, ...)."""
        return by_image[None].expand(self.branches, *by_image.shape).flatten(0, 1)

    def apart(self, rows: Tensor) -> Tensor:
        """Reshape (branches x batch, ...) to (branches, batch, ...)."""
        return rows.reshape(self.branches, self.batch, *rows.shape[1:])


def share_start(unet: UNet2DConditionModel, rows: BatchLayout) -> None:
    """Compute the layers before the first cross-attention once for both guidance branches.

    The first block then takes a row for each image, and gives a row for each image in each branch.
    Rows are repeated as late as they can be, since TensorRT fuses nothing across such a copy.
    """
    block = unet.down_blocks[0]
    if not getattr(block, "has_cross_attention", False):
        block.register_forward_hook(
            lambda _, args, output: (rows.repeat(output[0]), tuple(map(rows.repeat, output[1])))
        )
        return
    # The modules keep their names and hooks, by which parts of the graph may stay in FP32.
    transformer = block.attentions[0]
    first = transformer.transformer_blocks[0]
    transformer.forward = partial(_branching_transformer, transformer, rows)
    first.forward = partial(_branching_block, first, rows)
    first.attn2.to_q.register_forward_hook(lambda _, args, output: rows.repeat(output))


def _branching_transformer(
    layers: Any, rows: BatchLayout, picture: Tensor, encoder_hidden_states: object, **_: object
) -> tuple[Tensor]:
    """Run diffusers' `Transformer2DModel` on one row per image, giving rows for every branch.

    Its projections may be convolutions or linear layers.
    """
    linear, hidden = layers.use_linear_projection, layers.norm(picture)
    tokens = (hidden if linear else layers.proj_in(hidden)).permute(0, 2, 3, 1).flatten(1, 2)
    tokens = layers.proj_in(tokens) if linear else tokens
    for block in layers.transformer_blocks:
        tokens = block(tokens, encoder_hidden_states=encoder_hidden_states)
    tokens = layers.proj_out(tokens) if linear else tokens
    hidden = tokens.unflatten(1, picture.shape[2:]).permute(0, 3, 1, 2)
    return ((hidden if linear else layers.proj_out(hidden)) + rows.repeat(picture),)


def _branching_block(
    layers: Any, rows: BatchLayout, tokens: Tensor, encoder_hidden_states: object
) -> Tensor:
    """Run diffusers' `BasicTransformerBlock`, repeating the rows per branch at cross-attention."""
    tokens = tokens + layers.attn1(layers.norm1(tokens))
    tokens = rows.repeat(tokens) + layers.attn2(layers.norm2(tokens), encoder_hidden_states)
    return tokens + layers.ff(layers.norm3(tokens))


class _PartlyShared(nn.Module):
    """A convolution that handles its last input channels once, since both branches share them."""

    def __init__(self, plain: nn.Conv2d, shared: int, rows: BatchLayout) -> None:
        super().__init__()
        self.rows, self.sizes = rows, [plain.in_channels - shared, shared]
        self.own, self.shared = deepcopy(plain), deepcopy(plain)
        self.own.weight, self.shared.weight = (
            nn.Parameter(part.contiguous()) for part in plain.weight.detach().split(self.sizes, 1)
        )
        self.shared.bias = None

    def forward(self, hidden: Tensor) -> Tensor:
        """Convolve (branches x batch, channels, height, width) as the plain layer would."""
        own, shared = hidden.split(self.sizes, 1)
        return self.own(own) + self.rows.repeat(self.shared(self.rows.apart(shared)[0]))


def share_last_skip(unet: UNet2DConditionModel, rows: BatchLayout) -> None:
    """Convolve the first layer's output, which the last takes as a skip, once for both branches."""
    last, shared = unet.up_blocks[-1].resnets[-1], unet.conv_in.out_channels
    # Only if no normalisation group mixes shared and unshared channels: all of its channels would
    # then differ between the branches.
    if shared % (last.norm1.num_channels // last.norm1.num_groups) == 0:
        last.conv1 = _PartlyShared(last.conv1, shared, rows)
    last.conv_shortcut = _PartlyShared(last.conv_shortcut, shared, rows)


class _FusedSelfAttention:
    """A diffusers attention processor whose queries, keys and values come from one product."""

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
    ) -> Tensor:
        parts = attn.to_qkv(hidden_states).split([attn.inner_dim] * 3, -1)
        query, key, value = (part.unflatten(2, (attn.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return attn.to_out[0](mixed.transpose(1, 2).flatten(2))


def fuse_projections(unet: UNet2DConditionModel) -> None:
    """Merge each self-attention's query, key and value projections into one product, in place."""
    for name, layer in list(unet.named_modules()):
        if name.endswith("attn1"):
            layer.fuse_projections()
            layer.set_processor(_FusedSelfAttention())
            del layer.to_q, layer.to_k, layer.to_v
