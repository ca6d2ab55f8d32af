"""Running the samples through the real chain, to learn what each graph is given."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from itertools import cycle

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, upscale_graph
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import Buffers, Launch, Program
from onesdaug.engines.compare import Arrays
from onesdaug.engines.device import Engine
from onesdaug.export.precision.samples import Samples
from onesdaug.inputs.images import square
from onesdaug.progress import Progress
from onesdaug.runtime.chain import Chain

_NOISE_LEVELS = (1.0, 0.5, 0.75, 0.25)
_LARGE_STEPS = 3
"""A large UNet takes seconds a step on the CPU, so it crosses each noise level in this many."""
Runs = dict[str, list[Arrays]]
"""By a graph's name, its inputs in each run."""


def record_runs(bundle: Bundle, samples: Samples, progress: Progress) -> tuple[Runs, Runs]:
    """Run the unquantised chain on the images for the ranges, then on the held-out ones."""
    found, done = [], 0
    recipe, total = bundle.manifest.recipe, len(samples.for_ranges) + len(samples.held_out)
    with closing(_RecordingChain(bundle)) as chain:
        for group in (samples.for_ranges, samples.held_out):
            small: Runs = defaultdict(list)
            chain.runs.clear()
            for sample, noise in zip(group, cycle(_NOISE_LEVELS)):
                progress.update("running the samples through the chain", done, total)
                image, done = sample.load(), done + 1
                list(chain.embed([image], _settings(bundle, noise)))
                for side in recipe.upscaler_sides:  # Whatever the size of the samples.
                    small[upscale_graph(side)].append({"image": square(image, side)[None]})
            found.append({**chain.runs, **small})
    return found[0], found[1]


def _settings(bundle: Bundle, noise: float) -> Settings:
    """The recipe's own, but for what makes every graph run, and on both guidance branches."""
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
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, "cpu", batch_size=1)
        self.runs: Runs = defaultdict(list)

    def _load(self, name: str) -> Engine:
        """With no probe, since export has just checked the graph on this backend."""
        graph = self.bundle.manifest.graphs[name]
        return Engine(
            self.device, graph, _Recorder(self.device.backend.load(graph), graph, self.runs)
        )


class _Recorder(Program):
    def __init__(self, program: Program, graph: Graph, runs: Runs) -> None:
        self._program, self._graph, self._runs = program, graph, runs

    def bind(self, buffers: Buffers) -> Launch:
        launch = self._program.bind(buffers)

        def record_and_launch() -> None:
            runs, inputs = self._runs[self._graph.name], {}
            for name in self._graph.inputs:
                array = buffers[name].as_array()
                # The text's keys and values take megabytes, and are the same in every run.
                same = runs and np.array_equal(runs[-1][name], array)
                inputs[name] = runs[-1][name] if same else array.copy()
            runs.append(inputs)
            launch()

        return record_and_launch
