"""An encoder that is already ONNX, cut down to one image input and one output."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from timm.data import resolve_data_config

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.pixels import PixelFormat, overridden, processor_pixels, timm_pixels
from onesdaug.models.sources import FoundModel, ModelSource

_OUTPUTS = ("image_embeds", "features", "embedding", "last_hidden_state", "pooler_output")
"""Output names, by preference. A ViT's pooler is often untrained, so its class token is first."""
_PROCESSOR, _CONFIG = "preprocessor_config.json", "config.json"


@dataclass(frozen=True)
class OnnxEncoder:
    """An ONNX model with one image input and one feature output, and its pixel format."""

    model: ir.Model
    pixels: PixelFormat
    channels_last: bool


def find_onnx_encoder(
    source: ModelSource, path: Path, recipe: EncoderRecipe
) -> FoundModel[OnnxEncoder]:
    """Find an ONNX encoder's external weights and configuration files, ready to be loaded."""
    given_file = path == source.local
    folder = ModelSource(str(path.parent), "encoder") if given_file else source
    inner = "onnx/" if path.parent.name == "onnx" and not given_file else ""
    stored = source.part([], lambda: ir.load(path)).load()
    tensors = (value.const_value for value in stored.graph.initializers.values())
    apart = sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)})
    configs = folder.optional(_PROCESSOR, _CONFIG)
    if given_file and not configs and path.parent.name == "onnx":
        configs = ModelSource(str(path.parent.parent), "encoder").optional(_PROCESSOR, _CONFIG)
    files = [path, *(folder.file(inner + name) for name in apart), *configs]
    return source.part(files, lambda: _load(path, {file.name: file for file in configs}, recipe))


def _load(path: Path, configs: dict[str, Path], recipe: EncoderRecipe) -> OnnxEncoder:
    model = ir.load(path)
    InlinePass()(model)
    graph = model.graph
    output = _choose_output({str(value.name): value for value in graph.outputs}, recipe)
    graph.outputs.clear()
    graph.outputs.append(output)
    RemoveUnusedNodesPass()(model)
    used = [value for value in graph.inputs if value.uses() and not value.is_initializer()]
    shape = list(used[0].shape or [None] * 4) if len(used) == 1 else []
    sizes = [size if isinstance(size, int) else None for size in shape]
    if len(sizes) != 4 or not (sizes[1] in (3, None) or sizes[3] == 3):
        needs = ", ".join(f"{value.name} {value.shape}" for value in used) or "nothing"
        raise ValueError(f"it must take one batch of RGB images, and takes {needs}")
    graph.inputs.clear()
    graph.inputs.append(used[0])
    channels_last = sizes[1] != 3 and sizes[3] == 3
    height, width = sizes[1:3] if channels_last else sizes[2:]
    if height != width:
        raise ValueError(f"it must take square images, and takes {used[0].shape}")
    pixels = overridden(_own_pixels(configs, height, recipe), recipe)
    if height not in (None, pixels.preprocessing.crop):
        raise InputError(
            f"{path} takes {height} pixels, and its preprocessing gives "
            f"{pixels.preprocessing.crop}. Add --crop {height}."
        )
    return OnnxEncoder(model, pixels, channels_last)


def _choose_output(outputs: dict[str, ir.Value], recipe: EncoderRecipe) -> ir.Value:
    usual = [*_OUTPUTS, *(outputs if len(outputs) == 1 else ())]
    name = next((n for n in ([recipe.output] if recipe.output else usual) if n in outputs), None)
    if name is None:
        raise InputError(
            f"The encoder {recipe.model} has the outputs {', '.join(outputs)}. Name the one with "
            "the features, with --encoder-output."
        )
    return outputs[name]


def _own_pixels(configs: dict[str, Path], side: int | None, recipe: EncoderRecipe) -> PixelFormat:
    """Read the pixel format from the model's configuration files, or else from the recipe.

    A graph does not say how its input was normalised, and a wrong guess would go unnoticed.
    """
    config = json.loads(configs[_CONFIG].read_bytes()) if _CONFIG in configs else {}
    if _PROCESSOR in configs:
        return processor_pixels(configs[_PROCESSOR].parent)
    if "pretrained_cfg" in config:
        return timm_pixels(resolve_data_config(pretrained_cfg=config["pretrained_cfg"]))
    side = side or recipe.crop
    if not (recipe.mean and recipe.std and side):
        raise InputError(
            f"The encoder {recipe.model} has no {_PROCESSOR} beside it, so its preprocessing is "
            f"unknown. Give {'' if side else '--crop, '}--mean and --std, for pixels from 0 to 1. "
            "ImageNet's are: --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"
        )
    how = Preprocessing(resize=side, crop=side, filter="bilinear", odd_margin="round")
    return PixelFormat(how, recipe.mean, recipe.std)
