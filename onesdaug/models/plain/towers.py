"""The layers of SigLIP's two towers and of DINOv2, from a config and its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onesdaug.models.plain.tensors import OtherLayoutError, Stored, Tensors

# transformers leaves a default out of `config.json`.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 16,
    "vocab_size": 32000,
    "max_position_embeddings": 64,
}
_DINOV2_DEFAULTS: dict[str, Any] = _DEFAULTS | {
    "hidden_act": "gelu",
    "patch_size": 14,
    "mlp_ratio": 4,
}
_SIGLIP_NAMES = (
    *("layer_norm1", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *("self_attn.out_proj", "layer_norm2"),
)
_DINOV2_NAMES = (
    *("norm1", "attention.attention.query", "attention.attention.key", "attention.attention.value"),
    *("attention.output.dense", "norm2"),
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer, whose weight is (outputs, inputs), or a layer normalisation."""

    name: str
    weight: Stored
    bias: Stored


@dataclass(frozen=True)
class Mlp:
    """A layer normalisation, and two linear layers with a GELU between them."""

    norm: Layer
    up: Layer
    down: Layer
    gain: Stored | None = None
    """DINOv2's LayerScale, which multiplies the result."""


@dataclass(frozen=True)
class Block:
    """Self-attention and then an MLP, each of which is added to its input."""

    norm: Layer
    query: Layer
    key: Layer
    value: Layer
    out: Layer
    gain: Stored | None
    mlp: Mlp


@dataclass(frozen=True)
class Transformer:
    """The blocks of a tower, and the normalisation after them."""

    blocks: list[Block]
    norm: Layer
    width: int
    heads: int
    epsilon: float
    tanh_gelu: bool


@dataclass(frozen=True)
class Pooling:
    """SigLIP's head: one learnt query attends to all patches, and an MLP follows."""

    probe: Stored
    projections: Layer
    """Those of the query, the keys and the values, in one matrix."""
    out: Layer
    mlp: Mlp


@dataclass(frozen=True)
class VisionTower:
    """An image transformer. It has either a class token or a pooling head."""

    patch: int
    patches: Layer
    """Its weight is (width, 3, patch, patch)."""
    stored_positions: Stored
    transformer: Transformer
    class_token: Stored | None = None
    pooling: Pooling | None = None

    def positions(self, side: int) -> np.ndarray:
        """Return (tokens, width) for images of this side, interpolated as transformers does."""
        width = self.transformer.width
        first, grid = np.split(
            self.stored_positions().reshape(-1, width), [int(bool(self.class_token))]
        )
        stored = round(len(grid) ** 0.5)
        matrix, grid = _bicubic(stored, side // self.patch), grid.reshape(stored, stored, width)
        resized = np.einsum("ay,bx,yxc->abc", matrix, matrix, grid, optimize=True)
        return np.concatenate([first, resized.reshape(-1, width)])


@dataclass(frozen=True)
class SiglipText:
    """SigLIP's text tower, which reads its result at the last token."""

    vocabulary: Stored
    positions: Stored
    transformer: Transformer
    projection: Layer
    length: int


def _bicubic(before: int, after: int) -> np.ndarray:
    """Return torch's bicubic resize as a matrix. Unlike Pillow's, it has a = -0.75 and no blur."""
    centres = (np.arange(after) + 0.5) * before / after - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    far = np.abs(taps - centres[:, None])
    shares = np.where(
        far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2
    )
    matrix = np.zeros((after, before), np.float32)
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1).astype(int)), shares)
    return matrix


class _Layout:
    """Takes layers from a checkpoint by name, in the shapes that a config gives."""

    def __init__(self, config: Mapping[str, Any], tensors: Tensors) -> None:
        if config["hidden_act"] not in ("gelu", "gelu_pytorch_tanh"):
            raise OtherLayoutError(config["hidden_act"])
        self.config, self.tensors, self.width = config, tensors, config["hidden_size"]

    def layer(self, name: str, *shape: int) -> Layer:
        take = self.tensors.take
        return Layer(name, take(f"{name}.weight", *shape), take(f"{name}.bias", shape[0]))

    def mlp(self, prefix: str, norm: str, gain: Stored | None = None) -> Mlp:
        width, inner = self.width, self.config["intermediate_size"]
        return Mlp(
            self.layer(prefix + norm, width),
            self.layer(f"{prefix}mlp.fc1", inner, width),
            self.layer(f"{prefix}mlp.fc2", width, inner),
            gain,
        )

    def block(self, prefix: str, names: tuple[str, ...]) -> Block:
        width = self.width
        first, second = (
            self.tensors.take(f"{prefix}layer_scale{n}.lambda1", width)
            if names is _DINOV2_NAMES
            else None
            for n in (1, 2)
        )
        query, key, value, out = (self.layer(prefix + name, width, width) for name in names[1:5])
        norm, mlp = self.layer(prefix + names[0], width), self.mlp(prefix, names[5], second)
        return Block(norm, query, key, value, out, first, mlp)

    def transformer(self, prefix: str, names: tuple[str, ...], norm: str) -> Transformer:
        config = self.config
        blocks = [self.block(f"{prefix}.{n}.", names) for n in range(config["num_hidden_layers"])]
        self.tensors.check_none_left(prefix)
        return Transformer(
            blocks,
            self.layer(norm, self.width),
            self.width,
            config["num_attention_heads"],
            config["layer_norm_eps"],
            config["hidden_act"] != "gelu",
        )

    def side(self, name: str) -> int:
        """Return the side of a square, which a config gives as a number or as [height, width]."""
        sides = set(np.ravel(self.config[name]).tolist())
        if len(sides) != 1:
            raise OtherLayoutError(name)
        return sides.pop()

    @property
    def patch_count(self) -> int:
        return (self.side("image_size") // self.side("patch_size")) ** 2


def siglip_vision(config: Mapping[str, Any], tensors: Tensors) -> VisionTower:
    """Return SigLIP's image tower, from its `vision_config`."""
    layout = _Layout(_DEFAULTS | dict(config), tensors)
    width, patch, take = layout.width, layout.side("patch_size"), tensors.take
    projections = Layer(
        "head.attention.in_proj",
        take("head.attention.in_proj_weight", 3 * width, width),
        take("head.attention.in_proj_bias", 3 * width),
    )
    return VisionTower(
        patch,
        layout.layer("embeddings.patch_embedding", width, 3, patch, patch),
        take("embeddings.position_embedding.weight", layout.patch_count, width),
        layout.transformer("encoder.layers", _SIGLIP_NAMES, "post_layernorm"),
        pooling=Pooling(
            take("head.probe", 1, 1, width),
            projections,
            layout.layer("head.attention.out_proj", width, width),
            layout.mlp("head.", "layernorm"),
        ),
    )


def dinov2(config: Mapping[str, Any], tensors: Tensors) -> VisionTower:
    """Return DINOv2."""
    config = _DINOV2_DEFAULTS | dict(config)
    width = config["hidden_size"]
    layout = _Layout({**config, "intermediate_size": int(width * config["mlp_ratio"])}, tensors)
    patch = layout.side("patch_size")
    return VisionTower(
        patch,
        layout.layer("embeddings.patch_embeddings.projection", width, 3, patch, patch),
        tensors.take("embeddings.position_embeddings", 1, 1 + layout.patch_count, width),
        layout.transformer("encoder.layer", _DINOV2_NAMES, "layernorm"),
        class_token=tensors.take("embeddings.cls_token", 1, 1, width),
    )


def siglip_text(config: Mapping[str, Any], tensors: Tensors) -> SiglipText:
    """Return SigLIP's text tower, from its `text_config`."""
    layout = _Layout(_DEFAULTS | dict(config), tensors)
    width, length = layout.width, layout.config["max_position_embeddings"]
    return SiglipText(
        tensors.take("embeddings.token_embedding.weight", layout.config["vocab_size"], width),
        tensors.take("embeddings.position_embedding.weight", length, width),
        layout.transformer("encoder.layers", _SIGLIP_NAMES, "final_layer_norm"),
        layout.layer("head", config.get("projection_size") or width, width),
        length,
    )
