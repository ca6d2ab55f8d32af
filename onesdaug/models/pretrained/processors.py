"""A pixel format as timm or transformers states it, with their own code to check ours by."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from timm.data import create_transform
from transformers import AutoImageProcessor

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.models.pixels import PixelFormat, processor_geometry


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
    """Read the pixel format from the image processor in a transformers model's folder."""
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    settings = processor.to_dict()
    normalised = settings.get("do_normalize", False)
    return PixelFormat(
        processor_geometry(settings),
        settings["image_mean"] if normalised else (0.0, 0.0, 0.0),
        settings["image_std"] if normalised else (1.0, 1.0, 1.0),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )
