"""Writing the encode and text graphs in floating point, with their probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from PIL import Image

from onesdaug import progress
from onesdaug.bundle.manifest import FP16_LIMIT, HEALTH, TensorSpec
from onesdaug.export.direct.graphs import TowerGraph
from onesdaug.export.forms import save_forms
from onesdaug.export.written import (
    SENTENCES,
    WHOLE_GRAPH,
    Arrays,
    ExportRequest,
    WrittenGraph,
    refuse_damaged,
)
from onesdaug.inputs.images import fit
from onesdaug.models.plain.finding import PlainEncoder
from onesdaug.models.plain.forward import Forward
from onesdaug.models.plain.towers import Transformer
from onesdaug.models.text_towers import PlainTextTower
from onesdaug.runtime.text import tokenize


def run_original(encoder: PlainEncoder, samples: Sequence[Image.Image]) -> tuple[Arrays, Forward]:
    """Run the NumPy model. Return the graph's input and output, and what the activations were."""
    pixels, forward = encoder.pixels, Forward(encoder.tower.transformer)
    images = np.stack([fit(sample, pixels.preprocessing) for sample in samples])
    normalised = ((images / 255 - pixels.mean) / pixels.std).astype(np.float32)
    with np.errstate(all="ignore"):  # `refuse_damaged` says it better.
        return {"image": images, "features": forward.images(encoder.tower, normalised)}, forward


def write_encoder(
    encoder: PlainEncoder, samples: Sequence[Image.Image], request: ExportRequest
) -> WrittenGraph:
    """Write the graph that turns images into features."""
    progress.update(f"{request.name}: running the original")
    probe, forward = run_original(encoder, samples)
    transformer = encoder.tower.transformer
    written = _write(request, transformer, probe, forward.largest, lambda g: g.images(encoder))
    written.fields.update(preprocessing=encoder.pixels.preprocessing, usage=str(encoder.pixels))
    return written


def write_text(text: PlainTextTower, request: ExportRequest) -> WrittenGraph:
    """Write the graph that turns class names into vectors."""
    progress.update(f"{request.name}: running the original")
    tower, tokens = text.tower, tokenize(text.tokenizer, SENTENCES)
    forward = Forward(tower.transformer)
    probe = {"tokens": tokens, "features": forward.sentences(tower, tokens)}
    written = _write(
        request, tower.transformer, probe, forward.largest, lambda g: g.sentences(tower)
    )
    return WrittenGraph(written.fused, probe, written.fields, tokenizer=text.tokenizer)


def _write(
    request: ExportRequest,
    transformer: Transformer,
    probe: Arrays,
    largest: float,
    build: Callable[[TowerGraph], ir.Model],
) -> WrittenGraph:
    refuse_damaged(request.name, probe)
    progress.update(f"{request.name}: writing ONNX")
    narrow = request.narrow and largest <= FP16_LIMIT
    graph = TowerGraph(transformer, np.float16 if narrow else np.float32)
    fused = save_forms(build(graph), request.path, request.weights)
    specs = {
        name: TensorSpec.model_validate(
            {"dtype": array.dtype.name, "shape": array.shape[1:], "batched": True}
        )
        for name, array in (probe | {HEALTH: probe["features"][:, 0]}).items()
    }
    fields = {
        "outputs": {name: specs.pop(name) for name in ("features", HEALTH)},
        "inputs": specs,
        "tflop": (graph.linear_flop + graph.attention_flop) / 1e12,
        "precision": "fp16" if narrow else "fp32",
        "max_batch": request.max_batch,
        "largest_activation": largest,
        "fp32_parts": (WHOLE_GRAPH,) if request.narrow and not narrow else (),
    }
    return WrittenGraph(fused, probe, fields)
