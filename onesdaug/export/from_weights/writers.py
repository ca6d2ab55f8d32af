"""Writing the encode and text graphs with their probes, and both in INT8 for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from PIL import Image

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import (
    FP16_LIMIT,
    HEALTH,
    TEXT,
    Graph,
    Quantisation,
    Target,
    TensorSpec,
)
from onesdaug.engines.base import BackendRequest
from onesdaug.engines.compare import probe_error
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.loading import create_backend
from onesdaug.engines.table import backend_info
from onesdaug.export.forms import save_forms, save_quantised
from onesdaug.export.from_weights.graphs import Int8, TowerGraph
from onesdaug.export.from_weights.reference import Channels, Forward
from onesdaug.export.quantize.comparison import Reference, has_bf16
from onesdaug.export.quantize.samples import Samples, spread
from onesdaug.export.quantize.schemes import Scheme
from onesdaug.export.store import (
    SENTENCES,
    WHOLE_GRAPH,
    Arrays,
    ExportRequest,
    WrittenGraph,
    refuse_damaged,
)
from onesdaug.inputs.images.resizing import fit
from onesdaug.models.encoders.from_weights import LayerWeights, PlainEncoder, Transformer
from onesdaug.models.encoders.text_towers import PlainTextTower
from onesdaug.runtime.text import PROMPTS, tokenize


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
    in_fp16 = request.in_fp16 and largest <= FP16_LIMIT
    graph = TowerGraph(transformer, np.float16 if in_fp16 else np.float32)
    fused = save_forms(build(graph), request.path, request.weights)
    fields = tensor_fields(probe) | {
        "tflop": (graph.linear_flop + graph.attention_flop) / 1e12,
        "precision": "fp16" if in_fp16 else "fp32",
        "max_batch": request.max_batch,
        "largest_activation": largest,
        "fp32_parts": (WHOLE_GRAPH,) if request.in_fp16 and not in_fp16 else (),
    }
    return WrittenGraph(fused, probe, fields)


def tensor_fields(probe: Arrays) -> dict[str, Any]:
    """Return the inputs and outputs of a graph that gives `features`, from its probe."""
    specs = {
        name: TensorSpec.model_validate(
            {"dtype": array.dtype.name, "shape": array.shape[1:], "batched": True}
        )
        for name, array in (probe | {HEALTH: probe["features"][:, 0]}).items()
    }
    return {"outputs": {name: specs.pop(name) for name in ("features", HEALTH)}, "inputs": specs}


TOLERANCE = 0.2
"""The largest `Reference.error` allowed. It adds 4% to the variance of the features."""
_MOST_HELD_OUT = 8


_NAMES = """apple,empty,door open,car,scratch,glass bottle,sleeping dog,a,
rust on a steel pipe,12 pack,
person at a desk,leaf with brown spots,milk carton,good,ankle boot,full shelf,night,red light,zebra,
a parcel on the doorstep in the rain,cardboard,crack,x 250,orange juice with pulp and no sugar,
closed gate,bird,screw,yellow pepper,dirty,a man who wears a helmet,plastic bag,b7""".split(",")
"""Made-up class names, which balance the text tower's channels. Every fourth is held out."""


@dataclass(frozen=True)
class _Trial:
    """A tower, with what the original made of the samples."""

    transformer: Transformer
    build: Callable[[TowerGraph], ir.Model]
    seen: Mapping[LayerWeights, Channels]
    samples: int
    held_out: Arrays
    """One input, and its `features`."""


@dataclass(frozen=True)
class DirectQuantiser:
    """Quantises the towers of `source`, an unquantised bundle, as `static.Quantiser` does."""

    source: Bundle
    target: Target
    scheme: Scheme
    samples: Samples
    encoder: PlainEncoder
    text: PlainTextTower | None

    def write(self, graph: Graph, folder: Path) -> Graph:
        """Write the graph in `folder`: in INT8, or in FP32 if INT8 misses the tolerance."""
        progress.update(f"{graph.name}: running the original on the samples")
        tower = self._of_names() if graph.name == TEXT else self._of_images()
        (name,), exact = graph.inputs, {"features": tower.held_out["features"]}
        reference = Reference([{name: one[None]} for one in tower.held_out[name]], exact)
        probe = self.source.arrays(graph.probe)

        progress.update(f"{graph.name}: quantising the layers")
        int8 = Int8(tower.seen, self.scheme.outputs_first)
        rounded, share = self._save(tower, graph, folder, int8)
        progress.update(f"{graph.name}: comparing with the original")
        batches = {1, min(2, graph.max_batch)}
        for bf16 in (True, False) if has_bf16(self.target, graph) else (False,):
            found = Quantisation(
                int8_form=self.scheme.int8_form,
                range_images=tower.samples,
                held_out_images=len(reference.inputs),
                error=0,
                tolerance=TOLERANCE,
                share=share,
                returned=(),
                allows_bf16=bf16,
            )
            trial = rounded.model_copy(update={"precision": "int8", "quantisation": found})
            request = BackendRequest(folder, backend_info(self.target).form)
            with closing(create_backend(self.target, request)) as backend:
                run = Engine(Device(backend), trial).run_once
                error = reference.error(run)
                on_probe = max(probe_error(run, graph, probe, batch) for batch in batches)
            if error <= TOLERANCE:
                found = found.model_copy(update={"error": error})
                # Another device rounds differently, so its error is of this size and not equal.
                errors = {"error": on_probe, "tolerance": 1.5 * on_probe + 0.03}
                return trial.model_copy(update={"quantisation": found, **errors})
        found = found.model_copy(update={"int8_form": None, "share": 0, "returned": (WHOLE_GRAPH,)})
        return self._save(tower, graph, folder, None)[0].model_copy(update={"quantisation": found})

    def _of_images(self) -> _Trial:
        encoder, samples = self.encoder, self.samples
        _, forward = run_original(encoder, [one.load() for one in samples.for_ranges])
        held_out = [one.load() for one in spread(samples.held_out, _MOST_HELD_OUT)]
        found = forward.seen, len(samples.for_ranges), run_original(encoder, held_out)[0]
        return _Trial(encoder.tower.transformer, lambda graph: graph.images(encoder), *found)

    def _of_names(self) -> _Trial:
        assert self.text is not None
        tower, forward = self.text.tower, Forward(self.text.tower.transformer)
        sentences = [PROMPTS[n % 3 % 2].format(name.strip()) for n, name in enumerate(_NAMES)]
        tokens = tokenize(self.text.tokenizer, sentences)
        held_out = {"tokens": tokens[::4], "features": forward.sentences(tower, tokens[::4])}
        forward.sentences(tower, rest := np.delete(tokens, np.s_[::4], 0))
        found = forward.seen, len(rest), held_out
        return _Trial(tower.transformer, lambda graph: graph.sentences(tower), *found)

    def _save(
        self, tower: _Trial, graph: Graph, folder: Path, int8: Int8 | None
    ) -> tuple[Graph, float]:
        """Write the files, and return the graph's record with its share of work in INT8."""
        built = TowerGraph(tower.transformer, np.float32, int8)
        record = save_quantised(tower.build(built), graph, self.source, folder)
        return record, built.int8_flop / built.linear_flop
