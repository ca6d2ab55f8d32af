"""SigLIP and DINOv2 as weights in safetensors files, which can be exported without torch.

A tensor is read from the disk only when it is used. Anything unusual in a checkpoint's config,
image processor or tensors gives None. transformers then loads it, and names any fault.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that some checkpoints are in.
import numpy as np
from safetensors import safe_open

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.encoders.pixels import (
    PROCESSOR,
    PixelFormat,
    find_processor,
    overridden,
    processor_geometry,
)
from onesdaug.models.sources import FoundModel, ModelSource

Stored = Callable[[], np.ndarray]
"""A function that reads one tensor in FP32."""


class OtherLayoutError(Exception):
    """A checkpoint is not in the published layout of its family."""


class Tensors:
    """The tensors of one tower in some safetensors files. Their names may have a prefix."""

    def __init__(self, files: Sequence[Path], prefix: str) -> None:
        self._places: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for file in files:
            with safe_open(file, "np") as opened:
                for name in opened.keys():  # noqa: SIM118 - it is not a dict.
                    self._places[name] = file, name, tuple(opened.get_slice(name).get_shape())
        own = {n.removeprefix(prefix): p for n, p in self._places.items() if n.startswith(prefix)}
        self._places = own or self._places

    def take(self, name: str, *shape: int) -> Stored:
        """Return the reader of a tensor, which must exist and have this shape."""
        if name not in self._places or self._places[name][2] != shape:
            raise OtherLayoutError(name)
        return partial(_read, *self._places.pop(name)[:2])

    def check_none_left(self, prefix: str) -> None:
        """Raise if a tensor under `prefix` was not taken, as when the config is another model's."""
        for name in self._places:
            if name.startswith(prefix):
                raise OtherLayoutError(name)


def _read(file: Path, name: str) -> np.ndarray:
    with safe_open(file, "np") as opened:  # Closing it each time keeps the file out of memory.
        return opened.get_tensor(name).astype(np.float32, copy=False)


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
class LayerWeights:
    """A linear layer, whose weight is (outputs, inputs), or a layer normalisation."""

    name: str
    weight: Stored
    bias: Stored


@dataclass(frozen=True)
class Mlp:
    """A layer normalisation, and two linear layers with a GELU between them."""

    norm: LayerWeights
    up: LayerWeights
    down: LayerWeights
    gain: Stored | None = None
    """DINOv2's LayerScale, which multiplies the result."""


@dataclass(frozen=True)
class Block:
    """Self-attention and then an MLP, each of which is added to its input."""

    norm: LayerWeights
    query: LayerWeights
    key: LayerWeights
    value: LayerWeights
    out: LayerWeights
    gain: Stored | None
    mlp: Mlp


@dataclass(frozen=True)
class Transformer:
    """The blocks of a tower, and the normalisation after them."""

    blocks: list[Block]
    norm: LayerWeights
    width: int
    heads: int
    epsilon: float
    tanh_gelu: bool


@dataclass(frozen=True)
class Pooling:
    """SigLIP's head: one learnt query attends to all patches, and an MLP follows."""

    probe: Stored
    projections: LayerWeights
    """Those of the query, the keys and the values, in one matrix."""
    out: LayerWeights
    mlp: Mlp


@dataclass(frozen=True)
class VisionTower:
    """An image transformer. It has either a class token or a pooling head."""

    patch: int
    patches: LayerWeights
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
    projection: LayerWeights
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

    def layer(self, name: str, *shape: int) -> LayerWeights:
        take = self.tensors.take
        return LayerWeights(name, take(f"{name}.weight", *shape), take(f"{name}.bias", shape[0]))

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
    projections = LayerWeights(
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


T = TypeVar("T")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_FAMILIES = {
    "siglip": (siglip_vision, "vision_model."),
    "siglip_vision_model": (siglip_vision, "vision_model."),
    "dinov2": (dinov2, "dinov2."),
}
"""By `model_type`: what reads the image tower, and the prefix that its tensors may have."""


@dataclass(frozen=True)
class PlainEncoder:
    """An image tower with its pixel format."""

    tower: VisionTower
    pixels: PixelFormat


def find_plain_encoder(recipe: EncoderRecipe) -> FoundModel[PlainEncoder] | None:
    """Find the recipe's encoder if it is of these families. Its digest is `find_encoder`'s."""
    source = ModelSource(recipe.model, "encoder")
    file = source.first("config.json")
    config = source.read_json(file) if file else {}
    if recipe.output or str(config.get("model_type")) not in _FAMILIES:
        return None
    if source.is_pinned:  # It is known to have this file, so a failure to get it is no absence.
        source.file(PROCESSOR)
    if not (processor := find_processor(source)) or not source.has(*_WEIGHTS):
        return None
    settings = source.read_json(processor)
    with source.explaining():
        if not (own := _pixel_format(settings.get("image_processor", settings))):
            return None
        pixels = overridden(own, recipe)
    read, prefix = _FAMILIES[config["model_type"]]
    files = source.files("", *_WEIGHTS)
    if not (tower := _tower(source, read, config.get("vision_config", config), files, prefix)):
        return None
    if pixels.preprocessing.crop < tower.patch:
        raise InputError(f"This encoder needs an --encoder-size of at least {tower.patch}.")
    return source.part([*files, processor], lambda: PlainEncoder(tower, pixels))


def plain_text_tower(
    source: ModelSource, config: Mapping[str, Any], files: Sequence[Path]
) -> SiglipText | None:
    """Return the text tower in a checkpoint's files, if it is SigLIP's in safetensors."""
    if config["model_type"] != "siglip":
        return None
    return _tower(source, siglip_text, config.get("text_config", {}), files, "text_model.")


def _tower(
    source: ModelSource,
    read: Callable[[Mapping[str, Any], Tensors], T],
    config: Mapping[str, Any],
    files: Sequence[Path],
    prefix: str,
) -> T | None:
    with source.explaining():
        try:
            return read(config, Tensors([f for f in files if f.suffix == ".safetensors"], prefix))
        except OtherLayoutError:
            return None


def _pixel_format(settings: dict[str, Any]) -> PixelFormat | None:
    """Read an image processor that only resizes, crops and normalises, and states all of that."""
    kind = str(settings.get("image_processor_type"))
    steps = {name for name, value in settings.items() if name.startswith("do_") and value}
    needed = {"size", "resample", "image_mean", "image_std"}
    cropping = {"do_center_crop"} if kind.startswith("BitImageProcessor") else set()
    usual = (
        (cropping or kind.startswith("SiglipImageProcessor"))
        and steps - {"do_convert_rgb"} == {"do_resize", "do_rescale", "do_normalize", *cropping}
        and settings.get("rescale_factor") == 1 / 255
        and all(isinstance(settings.get(name), dict | list | int) for name in needed)
    )
    sizes = [settings.get("size"), *[settings.get("crop_size")] * bool(cropping)]
    if not (usual and all(isinstance(one, dict) and len({*one.values()}) == 1 for one in sizes)):
        return None
    sizing = processor_geometry(settings)
    fits = sizing.crop <= sizing.resize and "longest_edge" not in settings["size"]
    return PixelFormat(sizing, settings["image_mean"], settings["image_std"]) if fits else None
