"""A transformers checkpoint: a vision model, or the image tower of CLIP or SigLIP."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_MAPPING,
    AutoImageProcessor,
    AutoModel,
    CLIPVisionModel,
    CLIPVisionModelWithProjection,
    SiglipVisionModel,
    __version__,
)

from onesdaug.errors import InputError
from onesdaug.models.encoders.networks import Blueprint, Pooled
from onesdaug.models.encoders.pixels import PixelFormat, processor_geometry
from onesdaug.models.sources import ModelSource
from onesdaug.models.weights import load_and_report

_CLIP, _SIGLIP = ("clip", "clip_vision_model"), ("siglip", "siglip_vision_model")
_WITHOUT_PROJECTION = {"CLIPVisionModel", "CLIPForImageClassification"}
_NAFLEX = (
    "is a NaFlex SigLIP 2, which takes a list of patches and not a picture. Give one of a fixed "
    "resolution, such as google/siglip2-base-patch16-224."
)
_REFUSED = {
    "vit_mae": "is a ViT-MAE, which hides patches at random and has no pooled output. Give timm's "
    "form of it, such as timm/vit_base_patch16_224.mae.",
    "siglip2": _NAFLEX,
    "siglip2_vision_model": _NAFLEX,
}


def check_config(source: ModelSource, config: dict[str, Any]) -> None:
    """Raise `InputError` if the config is of a model that cannot turn an image into features."""
    kind = config.get("model_type")
    if kind in (*_CLIP, *_SIGLIP):
        return
    if kind in _REFUSED:
        raise InputError(f"The encoder {source.spec} {_REFUSED[kind]}")
    if not kind:
        cause = "has a config.json that is neither timm's nor transformers'"
    elif kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_MAPPING:
        cause = f"is a {kind} model, which transformers {__version__} does not build by itself"
    else:
        built = MODEL_MAPPING[CONFIG_MAPPING[kind]]
        takes = inspect.signature((built[0] if isinstance(built, tuple) else built).forward)
        if "pixel_values" not in takes.parameters:
            cause = f"is a {kind} model, which takes no images"
        elif "input_ids" in takes.parameters:
            cause = f"is a {kind} model, which takes text too. Only CLIP and SigLIP are taken apart"
        else:
            return
    raise InputError(
        f"The encoder {source.spec} {cause}. Give another --encoder, or an ONNX file that maps "
        "images to features."
    )


def load_transformers(
    source: ModelSource, config: dict[str, Any], weights: Path
) -> tuple[Pooled, Blueprint]:
    """Load a model as a network from pixels to features, with the blueprint that rebuilds it."""
    output = "pooler_output"
    if config["model_type"] in _CLIP:
        width = {key: config[key] for key in ("projection_dim",) if key in config}
        model, report = load_and_report(CLIPVisionModelWithProjection, weights, **width)
        saved_without = _WITHOUT_PROJECTION.intersection(config.get("architectures") or ())
        if saved_without and "visual_projection.weight" in report.missing:
            model, report = load_and_report(CLIPVisionModel, weights)
        else:
            output = "image_embeds"
    elif config["model_type"] in _SIGLIP:
        model, report = load_and_report(SiglipVisionModel, weights)
    else:
        model, report = load_and_report(AutoModel, weights, trust_remote_code=False)
    # A ViT classifier's checkpoint has no pooler, and its own head reads the class token.
    pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
    if pooler and pooler <= set(report.missing):
        model.pooler, output, report = None, "last_hidden_state", report.excusing(pooler)
    report.check(source, weights)
    report.warn_of_unused(source, weights, model)
    settings = json.loads(model.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
    blueprint = Blueprint(kind="transformers", config=settings, output=output)
    return Pooled(model, output).eval(), blueprint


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
