"""An encoder that is already ONNX, cut down to one image input and one output."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from timm.data import resolve_data_config

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.encoders.pixels import PixelFormat, find_processor, overridden, stated_pixels
from onesdaug.models.encoders.timm_models import timm_pixels
from onesdaug.models.encoders.transformers_models import processor_pixels
from onesdaug.models.sources import FoundModel, ModelSource

log = logging.getLogger(__name__)
_OUTPUTS = ("image_embeds", "features", "embedding", "last_hidden_state", "pooler_output")
"""Output names, by preference. A ViT's pooler is often untrained, so its class token is first."""
_RESHAPES = frozenset("Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze".split())
_PROBABILITIES = ("Softmax", "LogSoftmax", "Sigmoid")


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
    processor, config = find_processor(folder), folder.first("config.json")
    if given_file and not (processor or config) and path.parent.name == "onnx":
        above = ModelSource(str(path.parent.parent), "encoder")
        processor, config = find_processor(above), above.first("config.json")
    with source.explaining():
        InlinePass()(stored)
        output = _choose_output(stored.graph, recipe)
        features = _before_head(output, recipe)
    if features is not output:
        log.info(
            f"encoder: {output.name} is a classifier's output, so the features are "
            f"{features.name}, which its last layer reads"
        )

    def own_pixels(side: int | None) -> PixelFormat:
        if processor:
            return processor_pixels(processor.parent)
        if data := config and source.read_json(config).get("pretrained_cfg"):
            return timm_pixels(resolve_data_config(pretrained_cfg=data))
        return stated_pixels(recipe, side)

    configs = [file for file in (processor, config) if file]
    files = [path, *(folder.file(inner + name) for name in apart), *configs]
    found = source.part(files, lambda: _load(path, own_pixels, recipe))
    # Enrolments that hold the classifier's own output must not match these features.
    return found if features is output else found.read_with(features.name)


def _load(
    path: Path, own_pixels: Callable[[int | None], PixelFormat], recipe: EncoderRecipe
) -> OnnxEncoder:
    model = ir.load(path)
    InlinePass()(model)
    graph = model.graph
    output = _before_head(_choose_output(graph, recipe), recipe)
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
    pixels = overridden(own_pixels(height), recipe)
    if height not in (None, pixels.preprocessing.crop):
        raise InputError(
            f"{path} takes {height} pixels, and its preprocessing gives "
            f"{pixels.preprocessing.crop}. Add --crop {height}."
        )
    return OnnxEncoder(model, pixels, channels_last)


def _choose_output(graph: ir.Graph, recipe: EncoderRecipe) -> ir.Value:
    """Return the value with the features. The recipe may name any that the graph computes."""
    outputs = {str(value.name): value for value in graph.outputs}
    values = {str(value.name): value for node in graph for value in node.outputs} | outputs
    usual = [name for name in _OUTPUTS if name in outputs] + list(outputs) * (len(outputs) == 1)
    name = recipe.output or next(iter(usual), None)
    if name not in values:
        raise InputError(
            f"The encoder {recipe.model} has the outputs {', '.join(outputs)}. Name the one with "
            "the features, with --encoder-output."
        )
    return values[name]


def _before_head(output: ir.Value, recipe: EncoderRecipe) -> ir.Value:
    """Return the input of the last layer if `output` is a classifier's, and otherwise `output`.

    Class scores make poor features. An output that the recipe names is taken as it is.
    """
    last = _last_step(output, _RESHAPES)
    before = _last_step(last.inputs[0], _RESHAPES) if last and last.inputs else None
    in_two_steps = {("Log", "Softmax"), ("Div", "Exp")}
    if last and before and (last.op_type, before.op_type) in in_two_steps:
        logits = before.inputs[0]
    elif last and last.op_type in _PROBABILITIES:
        logits = last.inputs[0]
    else:
        logits = output if output.name == "logits" else None
    if logits is None or recipe.output:
        return output
    head = _last_step(logits, _RESHAPES | {"Add", "Sub"})
    fed = head.inputs[0] if head and head.op_type in ("Gemm", "MatMul", "Conv") else None
    if fed and fed.producer():
        return fed
    raise InputError(
        f"The encoder {recipe.model} gives a classifier's scores, which make poor features, and "
        "its last layer cannot be found. Name an earlier value with --encoder-output, or export "
        "it with no head: with Optimum, that is --task feature-extraction."
    )


def _last_step(value: ir.Value | None, skipping: Collection[str]) -> ir.Node | None:
    """Return the node that computes a value, looking back through the operators in `skipping`."""
    node = value.producer() if value else None
    while node and node.op_type in skipping:
        steps = (step for one in node.inputs if one and (step := one.producer()))
        node = next((step for step in steps if step.op_type != "Constant"), None)
    return node
