"""How an encoder wants its pixels: read from its own library, or given in the recipe."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from timm.data import create_transform
from torch import Tensor
from transformers import AutoImageProcessor

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.schema import validate


@dataclass(frozen=True)
class PixelFormat:
    """The resize, crop and normalisation that an encoder expects of its input."""

    preprocessing: Preprocessing
    mean: Sequence[float]
    std: Sequence[float]
    """Like `mean`, for each channel of pixels in [0, 1]."""
    own_transform: Callable[[Image.Image], Tensor] | None = None
    """The preprocessing of the model's own library, which export checks ours against."""

    def __str__(self) -> str:
        how = self.preprocessing
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{how.filter} resize to {how.resize}, crop {how.crop}, mean {mean}, std {std}"


def overridden(own: PixelFormat, recipe: EncoderRecipe) -> PixelFormat:
    """Return a model's own pixel format with the recipe's overrides applied.

    A new crop with no new resize keeps the whole short side.
    """
    if not (recipe.resize or recipe.crop or recipe.filter or recipe.mean or recipe.std):
        return own
    before = own.preprocessing
    crop = recipe.crop or before.crop
    resize = recipe.resize or (before.resize if crop == before.crop else crop)
    if resize < crop:
        raise InputError(f"A crop of {crop} does not fit --resize {resize}. Give a smaller --crop.")
    changes = {"resize": resize, "crop": crop, "filter": recipe.filter or before.filter}
    return PixelFormat(
        before.model_copy(update=changes), recipe.mean or own.mean, recipe.std or own.std
    )


def timm_pixels(data: Mapping[str, Any]) -> PixelFormat:
    """Return the pixel format that a timm data configuration describes."""
    channels, height, width = data["input_size"]
    if (channels, height) != (3, width) or data["crop_mode"] not in ("center", "squash"):
        raise ValueError(
            "only square RGB input with a centre or squash crop is supported, and it takes "
            f"{data['input_size']} with a {data['crop_mode']} crop"
        )
    preprocessing = Preprocessing(
        resize=math.floor(height / data["crop_pct"]),
        crop=height,
        squash=data["crop_mode"] == "squash",
        filter=data["interpolation"],
        odd_margin="round",
    )
    return PixelFormat(preprocessing, data["mean"], data["std"], create_transform(**data))


def processor_pixels(folder: Path) -> PixelFormat:
    """Read the pixel format from the `preprocessor_config.json` of a transformers model."""
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    settings = processor.to_dict()
    normalised = settings.get("do_normalize", False)
    return PixelFormat(
        _processor_geometry(settings),
        settings["image_mean"] if normalised else (0.0, 0.0, 0.0),
        settings["image_std"] if normalised else (1.0, 1.0, 1.0),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )


def _processor_geometry(settings: dict[str, Any]) -> Preprocessing:
    size = settings["size"]
    resize = crop = size.get("shortest_edge") or size["height"]
    squash = not size.get("shortest_edge")
    if settings.get("crop_pct") and not squash:  # ConvNeXt's processor, which ResNet shares.
        squash = crop >= 384
        resize = crop if squash else int(crop / settings["crop_pct"])
    elif settings.get("do_center_crop"):
        crop = settings["crop_size"]["height"]
    geometry = {
        "resize": resize,
        "crop": crop,
        "squash": squash,
        "filter": Image.Resampling(settings["resample"]).name.lower(),
    }
    return validate(Preprocessing, geometry, "The encoder's preprocessing")
