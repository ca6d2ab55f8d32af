"""Writing the encode graph in INT8 for a CPU, and checking it on images that are held out."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, Quantisation, Target
from onesdaug.engines.base import BackendRequest
from onesdaug.engines.compare import probe_error
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.loading import create_backend
from onesdaug.engines.table import backend_info
from onesdaug.export.direct.graphs import Int8, TowerGraph
from onesdaug.export.direct.writing import run_original
from onesdaug.export.forms import save_quantised
from onesdaug.export.precision.comparison import Reference, has_bf16
from onesdaug.export.precision.samples import Samples, spread
from onesdaug.export.precision.schemes import Scheme
from onesdaug.export.written import WHOLE_GRAPH
from onesdaug.models.plain.finding import PlainEncoder

TOLERANCE = 0.2
"""The largest `Reference.error` allowed. It adds 4% to the variance of the features."""
_MOST_HELD_OUT = 8


@dataclass(frozen=True)
class DirectQuantiser:
    """Quantises the encoder of `source`, an unquantised bundle, as `quantise.Quantiser` does."""

    source: Bundle
    target: Target
    scheme: Scheme
    samples: Samples
    encoder: PlainEncoder

    def write(self, graph: Graph, folder: Path) -> Graph:
        """Write the graph in `folder`: in INT8, or in FP32 if INT8 misses the tolerance."""
        progress.update("encode: running the original on the samples")
        _, forward = run_original(self.encoder, [one.load() for one in self.samples.for_ranges])
        held_out = [one.load() for one in spread(self.samples.held_out, _MOST_HELD_OUT)]
        exact, _ = run_original(self.encoder, held_out)
        inputs = [{"image": image[None]} for image in exact.pop("image")]
        reference, probe = Reference(list(inputs), exact), self.source.arrays(graph.probe)

        progress.update("encode: quantising the layers")
        rounded, share = self._save(graph, folder, Int8(forward.seen, self.scheme.outputs_first))
        progress.update("encode: comparing with the original")
        for bf16 in (True, False) if has_bf16(self.target, graph) else (False,):
            found = Quantisation(
                int8_form=self.scheme.int8_form,
                range_images=len(self.samples.for_ranges),
                held_out_images=len(held_out),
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
                on_probe = max(probe_error(run, graph, probe, batch) for batch in (1, 2))
            if error <= TOLERANCE:
                found = found.model_copy(update={"error": error})
                # Another device rounds differently, so its error is of this size and not equal.
                errors = {"error": on_probe, "tolerance": 1.5 * on_probe + 0.03}
                return trial.model_copy(update={"quantisation": found, **errors})
        found = found.model_copy(update={"int8_form": None, "share": 0, "returned": (WHOLE_GRAPH,)})
        return self._save(graph, folder, None)[0].model_copy(update={"quantisation": found})

    def _save(self, graph: Graph, folder: Path, int8: Int8 | None) -> tuple[Graph, float]:
        """Write the files, and return the graph's record with its share of work in INT8."""
        built = TowerGraph(self.encoder.tower.transformer, np.float32, int8)
        record = save_quantised(built.images(self.encoder), graph, self.source, folder)
        return record, built.int8_flop / built.linear_flop
