"""Static quantisation of a graph: calibrate, choose the layers to keep in 8 bits, and write it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, Quantisation, Target
from onesdaug.engines.compare import Arrays, probe_error
from onesdaug.engines.host import release_memory
from onesdaug.engines.table import backend_info
from onesdaug.errors import NumericalError
from onesdaug.export.forms import quiet, save_quantised
from onesdaug.export.quantize.calibration import Runs, record_runs
from onesdaug.export.quantize.comparison import TOLERANCES, Reference, has_bf16, running
from onesdaug.export.quantize.mixed_precision import LayerGroup, Mixer
from onesdaug.export.quantize.samples import Samples, spread
from onesdaug.export.quantize.schemes import Scheme

VERSION = 4
"""Raise it when a change to this package or `from_weights` changes the 8-bit graphs."""
_PROBE_LIMIT = 0.4
"""The largest error allowed on the probe, which is looser than that on the held-out images.

A probe amplifies the UNet's error by guidance, and its photos may be unlike the samples. A broken
engine, at 1 or more, is still far outside this limit.
"""
_BF16_SHARE = 0.5
"""A graph that misses its tolerance drops BF16 if BF16 alone uses more than this share of it."""
# What each part of the work may cost a graph, in TFLOP. Two CPU cores do about 0.1 a second.
_RANGES_BUDGET, _COMPARISON_BUDGET, _RANKING_BUDGET = 60.0, 1.5, 15.0
_LOADING_TFLOP_A_BYTE = 3e-10


@dataclass
class Quantiser:
    """Quantises the graphs of `source`, an unquantised bundle that need not have been saved."""

    source: Bundle
    target: Target
    scheme: Scheme
    samples: Samples

    def write(self, graph: Graph, folder: Path) -> Graph:
        """Write the 8-bit graph in `folder`. The paths in the result are relative to that."""
        assert graph.marked is not None
        range_runs, held_out_runs = (runs[graph.name] for runs in self._runs)
        dtype = ir.DataType.FLOAT16 if graph.precision == "fp16" else ir.DataType.FLOAT
        with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch, quiet():
            progress.update(f"{graph.name}: measuring the quantisation ranges")
            runs = _affordable(range_runs, graph, _RANGES_BUDGET, 4, 1024)
            marked = self.source.path(graph.marked)
            mixer = Mixer.prepare(marked, Path(scratch), runs, self.scheme, dtype)
            search = _Search(self, mixer, graph, range_runs, held_out_runs)
            kept = keep_within_tolerance(mixer.choices, search.excess, search.harm)
            saved = save_quantised(mixer.model(kept), search.describe(kept), self.source, folder)
            release_memory()
        return saved

    @cached_property
    def _runs(self) -> tuple[Runs, Runs]:
        return record_runs(self.source, self.samples)


def _affordable(
    runs: list[Arrays], graph: Graph, budget: float, least: int, most: int
) -> list[Arrays]:
    return spread(runs, min(max(least, int(budget / max(graph.tflop, 1e-9))), most))


class _Search:
    """The measurements that `keep_within_tolerance` needs for one graph."""

    def __init__(
        self,
        quantiser: Quantiser,
        mixer: Mixer,
        graph: Graph,
        range_runs: list[Arrays],
        held_out_runs: list[Arrays],
    ) -> None:
        self._quantiser, self._mixer, self._graph = quantiser, mixer, graph
        self._range_runs = range_runs
        self._held_out_runs = _affordable(held_out_runs, graph, _COMPARISON_BUDGET, 4, 64)
        # Random weights say nothing of a trained model's error, so no layer is given up for them.
        is_random = graph.name in quantiser.source.manifest.random_graphs
        self._tolerance = _PROBE_LIMIT if is_random else TOLERANCES[graph.kind]
        self._error = self._probe_error = 0.0
        # A CPU target is checked on its own kernels, and ONNX Runtime simulates those of a GPU.
        on_cpu = backend_info(quantiser.target).device == "cpu"
        self._backend = quantiser.target if on_cpu else "cpu"
        self._bf16 = has_bf16(self._backend, graph)

    def describe(self, kept: Sequence[LayerGroup]) -> Graph:
        """Return the graph's record with these layers in 8 bits, and the last measured errors.

        Its files are still those of the unquantised graph.
        """
        scheme, samples = self._quantiser.scheme, self._quantiser.samples
        returned = [name for one in self._mixer.choices if one not in kept for name in one.names]
        quantisation = Quantisation(
            int8_form=scheme.int8_form if kept else None,
            range_images=len(samples.for_ranges),
            held_out_images=len(samples.held_out),
            error=self._error if kept else 0,
            tolerance=self._tolerance,
            share=sum(one.share for one in kept),
            returned=tuple(returned),
            allows_bf16=self._bf16,
        )
        changes: dict[str, object] = {"quantisation": quantisation}
        if kept:  # Another device rounds differently, so its error is of this size and not equal.
            tolerance = 1.5 * self._probe_error + 0.03
            changes |= {
                "precision": scheme.precision,
                "error": self._probe_error,
                "tolerance": tolerance,
            }
        return self._graph.model_copy(update=changes)

    def excess(self, kept: Sequence[LayerGroup]) -> float:
        """Return the graph's error divided by its tolerance, with these layers in 8 bits.

        Returning layers to BF16 cannot mend an error that BF16 causes, so then they go to FP32.
        """
        over = self._excess(kept)
        if over > 1 and self._bf16 and self._bf16_error > _BF16_SHARE * self._tolerance:
            self._bf16 = False
            return self._excess(kept)
        return over

    @cached_property
    def _bf16_error(self) -> float:
        """The held-out error of the graph in BF16, with no layer in 8 bits."""
        graph = self._graph.model_copy(update={"precision": "bf16"})
        with running(self._mixer, graph, [], self._backend) as run:
            return self._held_out.error(run)

    def _excess(self, kept: Sequence[LayerGroup]) -> float:
        reference, graph = self._held_out, self._graph
        progress.update(f"{graph.name}: comparing, with {sum(c.share for c in kept):.0%} in 8 bits")
        with running(self._mixer, self.describe(kept), kept, self._backend) as run:
            try:
                error = reference.error(run)
                if error > self._tolerance:
                    return error / self._tolerance
                probe = self._quantiser.source.arrays(graph.probe)
                # Image by image, so that the worst batch that a device may try is covered.
                batches = range(1, min(graph.max_batch, 1 if graph.is_large else 2) + 1)
                on_probe = max(probe_error(run, graph, probe, batch) for batch in batches)
            except NumericalError:
                return math.inf
        self._error, self._probe_error = error, on_probe
        return max(error / self._tolerance, on_probe / _PROBE_LIMIT)

    def harm(self) -> dict[LayerGroup, float]:
        """Estimate the squared error that each layer group adds in 8 bits.

        It uses the images of the quantisation ranges, so that the held-out ones stay a fair test.
        """
        graph, choices = self._graph, self._mixer.choices
        reference = self._reference(_affordable(self._range_runs[1:], graph, 0.1, 2, 8))
        cost = len(reference.inputs) * graph.tflop + graph.weights.size * _LOADING_TFLOP_A_BYTE

        def measure(group: Sequence[LayerGroup]) -> float:
            done = choices.index(group[0])
            progress.update(f"{graph.name}: finding the worst layers", done, len(choices))
            with running(self._mixer, self.describe(group), group, "cpu") as run:
                try:
                    return reference.error(run)
                except NumericalError:
                    return math.inf

        return harm_of(choices, measure, max(1, int(_RANKING_BUDGET / cost)))

    @cached_property
    def _held_out(self) -> Reference:
        return self._reference(self._held_out_runs)

    def _reference(self, runs: Sequence[Arrays]) -> Reference:
        with running(self._mixer, self._graph, [], "cpu") as run:
            return Reference.of(self._graph, runs, run)


Measure = Callable[[Sequence[LayerGroup]], float]
"""A function that gives the error of the graph with these layers in 8 bits."""
_AIM = 0.95
"""The share of the tolerance to aim for. Aiming a little under it saves a round."""


def harm_of(
    choices: Sequence[LayerGroup], measure: Measure, groups: int
) -> dict[LayerGroup, float]:
    """Estimate the squared error that each layer group adds to the graph's output in 8 bits.

    `choices` is cut into `groups` runs of neighbours. Each run is measured alone, and its error is
    shared among its members by the noise that each is expected to add. A small graph can afford a
    run for each member.
    """
    harm: dict[LayerGroup, float] = {}
    for numbers in np.array_split(np.arange(len(choices)), min(groups, len(choices))):
        group = [choices[number] for number in numbers]
        error, noise = min(measure(group), 1e6), sum(one.noise + 1e-30 for one in group)
        harm |= {one: error**2 * (one.noise + 1e-30) / noise for one in group}
    return harm


def keep_within_tolerance(
    choices: Sequence[LayerGroup], excess: Measure, harm: Callable[[], dict[LayerGroup, float]]
) -> list[LayerGroup]:
    """Return the layer groups that can stay in 8 bits within the tolerance, which may be none.

    `excess` gives the error divided by the tolerance. Its last call is on the returned groups,
    unless there are none. Layers leave 8 bits in the order of their harm for each operation that
    they save. `harm` is costly, and is called only if a layer must leave.
    """
    kept = list(choices)
    if not kept or (over := excess(kept)) <= 1:
        return kept
    harms = harm()
    kept.sort(key=lambda one: harms[one] / one.share)
    while kept and over > 1:
        # Squared errors of independent roundings add up, which says how many layers must leave.
        remaining = sum(harms[one] for one in kept)
        wanted = remaining * ((_AIM / over) ** 2 if math.isfinite(over) else 0.25)
        remaining -= harms[kept.pop()]
        while kept and remaining > wanted:
            remaining -= harms[kept.pop()]
        over = excess(kept) if kept else 0
    return kept
