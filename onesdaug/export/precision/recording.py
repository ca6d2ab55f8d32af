"""Recording each graph's inputs while the sample images run through the real chain."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
from typing_extensions import override

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, Target, upscale_graph
from onesdaug.bundle.random_weights import DENOISING
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import BackendRequest, Buffers, Launch, Program
from onesdaug.engines.compare import Arrays
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.ort import HUGE_WEIGHTS, CpuBackend
from onesdaug.export.precision.samples import Samples
from onesdaug.inputs.images import square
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
