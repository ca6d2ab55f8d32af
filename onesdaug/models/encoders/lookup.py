"""Finding an encoder with torch's libraries: timm, transformers, a checkpoint or an ONNX file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from torch import nn

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.encoders import timm_models, transformers_models
from onesdaug.models.encoders.adapted import load_adapted
from onesdaug.models.encoders.few_shot import Arch, ConvNet, load_checkpoint
from onesdaug.models.encoders.networks import Blueprint, Encoder
from onesdaug.models.encoders.onnx_models import OnnxEncoder, find_onnx_encoder
from onesdaug.models.encoders.pixels import PixelFormat, find_processor, overridden, stated_pixels
from onesdaug.models.encoders.timm_models import timm_pixels
from onesdaug.models.encoders.transformers_models import processor_pixels
from onesdaug.models.sources import (
    ENCODER_FILES,
    ONNX_FILES,
    TRANSFORMERS_FILES,
    FoundModel,
    ModelSource,
)
from onesdaug.models.weights import seeded


def check_encoder(recipe: EncoderRecipe) -> None:
    """Refuse a timm or transformers model that its config shows to be unusable.

    No weights are downloaded.
    """
    source = ModelSource(recipe.model, "encoder")
    if not (file := source.first("config.json")):
        return
    try:
        _read_config(source, file, recipe)
    except InputError:
        # An ONNX file brings its own architecture, whatever the config beside it names.
        if not source.has(*ONNX_FILES) or source.has(*TRANSFORMERS_FILES):
            raise


def find_encoder(recipe: EncoderRecipe) -> FoundModel[Encoder | OnnxEncoder]:
    """Find the recipe's encoder: an ONNX file, a checkpoint, or a timm or transformers model."""
    check_encoder(recipe)
    source = ModelSource(recipe.model, "encoder")
    weights = source.weights(*ENCODER_FILES)
    if weights.suffix.lower() == ".onnx":
        return find_onnx_encoder(source, weights, recipe)
    if recipe.output:
        raise InputError(
            f"--encoder-output is for ONNX files, and not {source.spec}. Leave it out."
        )
    if source.is_one_file:
        return source.part([weights], lambda: _finished(_load_few_shot(weights), recipe))
    files = source.files("", weights.name)
    config, processor = _read_config(source, files[0], recipe)
    if "architecture" in config:
        return _find_timm(source, files, recipe)

    def load() -> Encoder:
        network, blueprint = transformers_models.load_transformers(source, config, weights)
        pixels = processor_pixels(processor.parent) if processor else stated_pixels(recipe)
        return _finished(Encoder(network, pixels, blueprint), recipe)

    return source.part([*files, processor] if processor else files, load)


@seeded(0)
def random_timm_encoder(recipe: EncoderRecipe) -> Encoder:
    """Build the recipe's timm architecture with seeded random weights."""
    network = timm.create_model(recipe.model.removeprefix("timm/"), num_classes=0)
    stated = dict(network.pretrained_cfg)
    config = {"architecture": stated["architecture"], "pretrained_cfg": stated}
    return _finished(_from_timm(network, config), recipe)


def _finished(encoder: Encoder, recipe: EncoderRecipe) -> Encoder:
    pixels = overridden(encoder.pixels, recipe)
    with torch.no_grad():  # Here a model that cannot take such an image fails with its name.
        encoder.network(torch.zeros(1, 3, *[pixels.preprocessing.crop] * 2))
    return replace(encoder, pixels=pixels)


def _load_few_shot(path: Path) -> Encoder:
    if adapted := load_adapted(path):
        about = adapted.about
        pixels = PixelFormat(about.preprocessing, about.mean, about.std)
        heads, temperature = (
            adapted.heads or None,
            about.teacher.temperature if about.teacher else 1,
        )
        return Encoder(adapted.network, pixels, about.blueprint, heads, temperature, about.classes)
    checkpoint = load_checkpoint(path)
    usage = checkpoint.usage
    pixels = PixelFormat(usage.preprocessing, usage.mean, usage.std)
    kind: Arch = "convnet" if isinstance(checkpoint.network, ConvNet) else "resnet12"
    return Encoder(
        checkpoint.network, pixels, Blueprint(kind=kind), checkpoint.head, usage.temperature
    )


def _read_config(
    source: ModelSource, file: Path, recipe: EncoderRecipe
) -> tuple[dict[str, Any], Path | None]:
    """Return a model's config and its image processor's file, having checked both."""
    config, processor = source.read_json(file), None
    with source.explaining():
        if "architecture" in config:
            timm_models.complete_config(config)
            known = timm_models.states_preprocessing(config)
        else:
            transformers_models.check_config(source, config)
            known = bool(processor := find_processor(source))
        if processor:
            overridden(processor_pixels(processor.parent), recipe)
    if not known:
        stated_pixels(recipe)
    return config, processor


def _find_timm(
    source: ModelSource, files: list[Path], recipe: EncoderRecipe
) -> FoundModel[Encoder]:
    stored = source.read_json(files[0])
    config = timm_models.complete_config(stored)

    def load() -> Encoder:
        encoder = _from_timm(timm_models.load_timm(source, config, files[1:]), config)
        if not timm_models.states_preprocessing(stored):
            encoder = replace(encoder, pixels=stated_pixels(recipe))
        return _finished(encoder, recipe)

    found = source.part(files, load)
    with source.explaining():
        # Release 1 gave random features for these files, so its enrolments must not match.
        renamed = timm_models.is_wrapped(files[1:]) or len(files) > 2
    return found.read_with("every weight") if renamed else found


def _from_timm(network: nn.Module, config: dict[str, Any]) -> Encoder:
    pixels = timm_pixels(resolve_model_data_config(network))
    return Encoder(network.eval(), pixels, Blueprint(kind="timm", config=config))
