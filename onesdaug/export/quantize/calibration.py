"""Calibration: the inputs that each graph gets from the sample images, and its layers' statistics.

The statistics are computed inside the graph, since a large graph's activations fill gigabytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import onnx_ir as ir
from typing_extensions import override

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import DENOISING
from onesdaug.bundle.manifest import Graph, Target, upscale_graph
from onesdaug.bundle.onnx_nodes import FLOAT, NodeWriter
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import BackendRequest, Buffers, Launch, Program
from onesdaug.engines.compare import Arrays
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.host import thread_limit
from onesdaug.engines.ort import HUGE_WEIGHTS, CpuBackend, ort, save_memory
from onesdaug.errors import NumericalError
from onesdaug.export.lower_fused_ops import lower
from onesdaug.export.quantize.layers import Layer
from onesdaug.export.quantize.samples import Samples
from onesdaug.inputs.images.resizing import square
from onesdaug.runtime.chain import Chain

_NOISE_LEVELS = (1.0, 0.5, 0.75, 0.25, 0.0)
_SAMPLES_IF_RANDOM = 2
"""The images of each set that go through a UNet whose results are refused anyway."""
_LARGE_STEPS = 3
"""The most denoising steps for each sample with a large UNet, whose CPU steps take seconds."""
Runs = dict[str, list[Arrays]]
"""The inputs of each run, by the graph's name."""


def record_runs(bundle: Bundle, samples: Samples) -> tuple[Runs, Runs]:
    """Run the unquantised chain, and return each graph's inputs for two sets of images.

    The first set is for the quantisation ranges, and the second is held out. A random UNet gives
    latents that no picture has, so then the other graphs are recorded at noise 0.
    """
    found, done = [], 0
    recipe, total = bundle.manifest.recipe, len(samples.for_ranges) + len(samples.held_out)
    can_denoise = DENOISING.isdisjoint(bundle.manifest.random_graphs)
    with closing(_RecordingChain(bundle)) as chain:
        for group in (samples.for_ranges, samples.held_out):
            small: Runs = defaultdict(list)
            chain.runs.clear()
            if not can_denoise:
                for sample, noise in zip(group[:_SAMPLES_IF_RANDOM], _NOISE_LEVELS, strict=False):
                    list(chain.embed([sample.load()], _settings(bundle, noise)))
                for name in chain.runs.keys() - DENOISING:
                    del chain.runs[name]
            for sample, noise in zip(group, cycle(_NOISE_LEVELS if can_denoise else [0.0])):
                progress.update("running the samples through the chain", done, total)
                image, done = sample.load(), done + 1
                list(chain.embed([image], _settings(bundle, noise)))
                for side in recipe.upscaler_sides:  # Whatever the size of the samples.
                    pixels = square(image, side, recipe.view_fit)
                    small[upscale_graph(side)].append({"image": pixels[None]})
            found.append({**chain.runs, **small})
    return found[0], found[1]


def _settings(bundle: Bundle, noise: float) -> Settings:
    """Return the recipe's settings, changed so that every graph and both guidance branches run."""
    recipe, own = bundle.manifest.recipe, bundle.manifest.recipe.defaults
    if not recipe.generates:
        return own
    large = bundle.manifest.graphs["denoise"].is_large
    return own.replace(
        views=1,
        noise=noise,
        steps=min(own.steps or _LARGE_STEPS, _LARGE_STEPS) if large else own.steps,
        guidance=max(own.guidance, 1.01),
        guided_share=1,
        reuse_interval=2 if recipe.generator.feature_reuse else 1,
    )


class _RecordingChain(Chain):
    """A chain that keeps each run's inputs. A huge graph is loaded only until another one runs."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, "cpu", batch_size=1)
        self.runs: Runs = defaultdict(list)
        self._programs: dict[str, Program] = {}
        self._huge: dict[str, CpuBackend] = {}
        """The backend of the huge graph that ran last, by that graph's name."""

    @override
    def close(self) -> None:
        self._unload_huge()
        super().close()

    def record_and_run(self, graph: Graph, buffers: Buffers) -> None:
        """Keep a copy of the inputs in `buffers`, and run the graph on them."""
        runs, inputs = self.runs[graph.name], {}
        for name in graph.inputs:
            array = buffers[name].as_array()
            # The text's keys and values take megabytes, and are the same in every run.
            same = runs and np.array_equal(runs[-1][name], array)
            inputs[name] = runs[-1][name] if same else array.copy()
        runs.append(inputs)
        self._program(graph).bind(buffers)()

    def _program(self, graph: Graph) -> Program:
        if graph.name not in self._huge:
            self._unload_huge()
        if graph.name not in self._programs:
            backend = self.device.backend
            if graph.weights.size > HUGE_WEIGHTS:
                backend = self._huge[graph.name] = self._new_backend()
            self._programs[graph.name] = backend.load(graph)
        return self._programs[graph.name]

    def _unload_huge(self) -> None:
        while self._huge:
            name, backend = self._huge.popitem()
            self._programs.pop(name, None)
            backend.close()

    def _new_backend(self) -> CpuBackend:
        return CpuBackend(BackendRequest(self.bundle.folder, "cpu"))

    @override
    def _open(self, target: Target | None, compile: bool) -> Device:
        return Device(self._new_backend())

    @override
    def _load(self, name: str) -> Engine:
        """Return a recording engine. Skip the probe: export has just checked it on this backend."""
        graph = self.bundle.manifest.graphs[name]
        return Engine(self.device, graph, _Recorder(self, graph))


@dataclass
class _Recorder(Program):
    chain: _RecordingChain
    graph: Graph

    @override
    def bind(self, buffers: Buffers) -> Launch:
        return partial(self.chain.record_and_run, self.graph, buffers)


@dataclass(frozen=True)
class ChannelRanges:
    """Statistics of one activation over all runs. Each array has a number for each channel."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    rows: float
    """The mean number of pixels or tokens in one run."""

    @property
    def largest(self) -> np.ndarray:
        """The largest absolute value of each channel."""
        return np.maximum(self.highest, -self.lowest)


Ranges = Mapping[tuple[str, bool], ChannelRanges]
"""Statistics by an activation's name and by whether its layer is a convolution."""


def key_of_value(value: ir.Value | None, layer: Layer) -> tuple[str, bool]:
    """Return the key in `Ranges` of an input or output of `layer`."""
    assert value is not None
    return str(value.name), layer.is_convolution


def measure_ranges(
    marked: Path, layers: Sequence[Layer], runs: Iterable[Mapping[str, np.ndarray]]
) -> Ranges:
    """Return the statistics of each layer's input and output over `runs`.

    It runs the graph at `marked`, in which `layers` are found by name.
    """
    widths = {key_of_value(layer.result, layer): layer.shape[0] for layer in layers}
    for layer in layers:
        groups = layer.node.attributes.get_int("group", 1)
        widths[key_of_value(layer.node.inputs[0], layer)] = layer.shape[1] * groups
    session, names = _instrumented(marked, widths)
    totals: list[np.ndarray] = []
    count = 0
    for count, inputs in enumerate(runs, 1):  # noqa: B007
        found = [array.astype(np.float64) for array in session.run(names, dict(inputs))]
        for total, one in zip(totals, found, strict=False):
            one[:2], one[2:] = np.maximum(total[:2], one[:2]), total[2:] + one[2:]
        totals = found
    if not all(np.isfinite(total).all() for total in totals):
        raise NumericalError(
            f"The {marked.name.partition('.')[0]} graph gives NaN or infinity on the samples. "
            "Check that model's weights, or export with a --precision of more than 8 bits."
        )
    return {
        key: ChannelRanges(
            -negated,
            highest,
            sums / rows,
            np.maximum(squares / rows - (sums / rows) ** 2, 0),
            rows[0] / count,
        )
        for key, (negated, highest, sums, squares, rows) in zip(widths, totals, strict=True)
    }


def _instrumented(
    marked: Path, widths: Mapping[tuple[str, bool], int]
) -> tuple[ort.InferenceSession, list[str]]:
    """Return a session with an added output of statistics for each activation, and their names."""
    model = ir.load(marked)
    values, names = ir.convenience.create_value_mapping(model.graph), list[str]()
    next_nodes = dict(pairwise([None, *model.graph]))  # A graph's input has no producer.
    for (name, is_convolution), width in widths.items():
        op = NodeWriter(model.graph, before=next_nodes.get(values[name].producer()))
        names.append(f"ranges.{len(names)}")
        op.output(_statistics(op, values[name], width, is_convolution), names[-1], [5, width])
    lower(model, "cpu")
    ir.passes.common.NameFixPass()(model)
    path = marked.with_suffix(".ranges.onnx")
    ir.save(model, path)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_limit()
    weights = (value.const_value for value in model.graph.initializers.values())
    save_memory(options, sum(weight.nbytes for weight in weights if weight is not None))
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]), names


def _statistics(op: NodeWriter, value: ir.Value, width: int, is_convolution: bool) -> ir.Value:
    """Add nodes that give (5, width): negated minimum, maximum, sum, sum of squares and count."""
    value = op("Cast", value, to=FLOAT)
    if is_convolution:
        value = op("Transpose", value, perm=[0, 2, 3, 1])
    rows = op("Reshape", value, [-1, width])
    count = op("Cast", op("Shape", rows, end=1), to=FLOAT)
    parts = [
        op("Neg", op("ReduceMin", rows, [0])),
        op("ReduceMax", rows, [0]),
        op("ReduceSum", rows, [0]),
        op("ReduceSum", op("Mul", rows, rows), [0]),
        op("Expand", count, [1, width]),
    ]
    return op("Concat", *parts, axis=0)
