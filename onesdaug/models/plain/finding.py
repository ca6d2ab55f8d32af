"""Recognising a SigLIP or DINOv2 checkpoint that can be exported without torch.

Anything unusual in its config, image processor or tensors gives None. transformers then loads it,
and names any fault.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.pixels import (
    PROCESSOR,
    PixelFormat,
    find_processor,
    overridden,
    processor_geometry,
)
from onesdaug.models.plain import towers
from onesdaug.models.plain.tensors import OtherLayoutError, Tensors
from onesdaug.models.sources import FoundModel, ModelSource

T = TypeVar("T")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_FAMILIES = {
    "siglip": (towers.siglip_vision, "vision_model."),
    "siglip_vision_model": (towers.siglip_vision, "vision_model."),
    "dinov2": (towers.dinov2, "dinov2."),
}
"""By `model_type`: what reads the image tower, and the prefix that its tensors may have."""


@dataclass(frozen=True)
class PlainEncoder:
    """An image tower with its pixel format."""

    tower: towers.VisionTower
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
) -> towers.SiglipText | None:
    """Return the text tower in a checkpoint's files, if it is SigLIP's in safetensors."""
    if config["model_type"] != "siglip":
        return None
    return _tower(source, towers.siglip_text, config.get("text_config", {}), files, "text_model.")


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
