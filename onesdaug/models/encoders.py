"""Few-shot encoders from timm and transformers, each with its own preprocessing."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel, CLIPVisionModelWithProjection

from onesdaug.bundle import Preprocessing
from onesdaug.errors import InputError
from onesdaug.models.architectures import seeded
from onesdaug.models.sources import Part, Source, refuse_missing
from onesdaug.schema import validate


@dataclass(frozen=True)
class Encoder:
    network: nn.Module
    """From normalised pixels (batch, 3, side, side) to features (batch, width)."""
    preprocessing: Preprocessing
    mean: Sequence[float]
    std: Sequence[float]
    """Of pixels in [0, 1]."""
    own_transform: Callable[[Image.Image], Tensor]
    """The preprocessing of the model's own library, which export checks ours against."""


def find_encoder(spec: str) -> Part[Encoder]:
    source = Source(spec, "encoder")
    files = source.files(
        "", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
    )
    try:
        config = json.loads(files[0].read_bytes())
    except ValueError as error:
        raise InputError(f"{files[0]} is not valid JSON ({error}). Copy it again.") from error
    folder = files[0].parent
    if "architecture" in config:
        return source.part(files, lambda: _load_timm(folder))
    files.append(source.file("preprocessor_config.json"))
    return source.part(files, lambda: _load_transformers(folder, config))


@seeded(0)
def random_timm_encoder(hub_id: str) -> Encoder:
    return _from_timm(timm.create_model(hub_id.removeprefix("timm/"), num_classes=0))


def _load_timm(folder: Path) -> Encoder:
    return _from_timm(timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0))


def _from_timm(network: nn.Module) -> Encoder:
    data = resolve_model_data_config(network)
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
    return Encoder(
        network.eval(), preprocessing, data["mean"], data["std"], create_transform(**data)
    )


class _Pooled(nn.Module):
    """One vector an image from a transformers model."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model = model
        self.output = output

    def forward(self, pixels: Tensor) -> Tensor:
        value = self.model(pixel_values=pixels)[self.output]
        return value[:, 0] if self.output == "last_hidden_state" else value.flatten(1)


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

    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    settings = processor.to_dict()
    normalised = settings.get("do_normalize", False)
    encoder = Encoder(
        _Pooled(model, output).eval(),
        _processor_geometry(settings),
        settings["image_mean"] if normalised else (0.0, 0.0, 0.0),
        settings["image_std"] if normalised else (1.0, 1.0, 1.0),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )
    with torch.no_grad():  # Here a model that is no image encoder fails with its name attached.
        side = encoder.preprocessing.crop
        encoder.network(torch.zeros(1, 3, side, side))
    return encoder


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
