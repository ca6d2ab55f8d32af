"""Finding a few-shot encoder of any kind, and loading those that are torch networks."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import resolve_model_data_config
from torch import nn
from transformers import AutoModel, CLIPVisionModelWithProjection

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.adapted import load_adapted
from onesdaug.models.architectures import seeded
from onesdaug.models.blueprints import Blueprint, Pooled
from onesdaug.models.checkpoints import load_checkpoint
from onesdaug.models.fewshot import Arch, ConvNet
from onesdaug.models.onnx_encoders import OnnxEncoder, find_onnx_encoder
from onesdaug.models.pixels import PixelFormat, overridden, processor_pixels, timm_pixels
from onesdaug.models.sources import FoundModel, ModelSource, refuse_missing

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


@dataclass(frozen=True)
class Encoder:
    """A loaded torch encoder, with its pixel format and any heads stored with it."""

    network: nn.Module
    """From normalised pixels (batch, 3, side, side) to features (batch, width)."""
    pixels: PixelFormat
    blueprint: Blueprint
    head: Mapping[str, np.ndarray] | None = None
    """FEAT's weights, or those of the linear heads."""
    temperature: float = 1.0
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The class names of each linear head, by the head's name."""


def find_encoder(recipe: EncoderRecipe) -> FoundModel[Encoder | OnnxEncoder]:
    """Find the recipe's encoder: an ONNX file, a checkpoint, or a timm or transformers model."""
    source = ModelSource(recipe.model, "encoder")
    weights = source.weights(*_WEIGHTS, "model.onnx", "onnx/model.onnx")
    if weights.suffix.lower() == ".onnx":
        return find_onnx_encoder(source, weights, recipe)
    if recipe.output:
        raise InputError(
            f"--encoder-output is for ONNX files, and not {source.spec}. Leave it out."
        )
    load: Callable[[], Encoder]
    if weights == source.local or source.is_url:
        files, load = [weights], partial(_load_few_shot, weights)
    else:
        files = source.files("", *_WEIGHTS)
        config = source.part([], lambda: dict(json.loads(files[0].read_bytes()))).load()
        if "architecture" in config:
            load = partial(_load_timm, weights.parent)
        else:
            files.append(source.file("preprocessor_config.json"))
            load = partial(_load_transformers, weights.parent, config)
    return source.part(files, lambda: _finished(load(), recipe))


@seeded(0)
def random_timm_encoder(recipe: EncoderRecipe) -> Encoder:
    """Build the recipe's timm architecture with seeded random weights."""
    network = timm.create_model(recipe.model.removeprefix("timm/"), num_classes=0)
    return _finished(_from_timm(network, {}), recipe)


def _finished(encoder: Encoder, recipe: EncoderRecipe) -> Encoder:
    pixels = overridden(encoder.pixels, recipe)
    with torch.no_grad():  # Here a model that cannot take such an image fails with its name.
        encoder.network(torch.zeros(1, 3, *[pixels.preprocessing.crop] * 2))
    return replace(encoder, pixels=pixels)


def _load_few_shot(path: Path) -> Encoder:
    if adapted := load_adapted(path):
        about = adapted.about
        pixels = PixelFormat(about.preprocessing, about.mean, about.std)
        return Encoder(adapted.network, pixels, about.blueprint, adapted.heads, 1.0, about.classes)
    checkpoint = load_checkpoint(path)
    usage = checkpoint.usage
    pixels = PixelFormat(usage.preprocessing, usage.mean, usage.std)
    kind: Arch = "convnet" if isinstance(checkpoint.network, ConvNet) else "resnet12"
    return Encoder(
        checkpoint.network, pixels, Blueprint(kind=kind), checkpoint.head, usage.temperature
    )


def _load_timm(folder: Path) -> Encoder:
    network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
    return _from_timm(network, json.loads((folder / "config.json").read_bytes()))


def _from_timm(network: nn.Module, config: dict[str, Any]) -> Encoder:
    pixels = timm_pixels(resolve_model_data_config(network))
    return Encoder(network.eval(), pixels, Blueprint(kind="timm", config=config))


def _load_transformers(folder: Path, config: dict[str, Any]) -> Encoder:
    options = {"dtype": torch.float32, "output_loading_info": True}
    if config.get("model_type") in ("clip", "clip_vision_model"):
        options |= {key: config[key] for key in ("projection_dim",) if key in config}
        model, info = CLIPVisionModelWithProjection.from_pretrained(folder, **options)
        output = "image_embeds"
    else:
        model, info = AutoModel.from_pretrained(folder, trust_remote_code=False, **options)
        output = "pooler_output"
    missing = set(info["missing_keys"])
    # A ViT classifier's checkpoint has no pooler, and its own head reads the class token.
    if pooler := {key for key in missing if key.startswith("pooler.")}:
        model.pooler, output = None, "last_hidden_state"
    refuse_missing(missing - pooler)
    settings = json.loads(model.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
    blueprint = Blueprint(kind="transformers", config=settings, output=output)
    return Encoder(Pooled(model, output).eval(), processor_pixels(folder), blueprint)
