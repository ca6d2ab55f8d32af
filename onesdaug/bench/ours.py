"""onesdaug as a system in its own bench."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import numpy as np
from PIL import Image
from typing_extensions import override

from onesdaug import __version__
from onesdaug.bench.timing import (
    BenchJob,
    Lap,
    NoiseLevel,
    Repeats,
    System,
    SystemInfo,
    no_lap,
    repeat,
    sample_images,
    versions,
)
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, StoredFile, Target
from onesdaug.engines.base import Backend, Buffers, Launch, Program
from onesdaug.engines.cuda import CudaMemory, driver_version
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.host import HostMemory
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import fit, source_of
from onesdaug.inputs.samples import photos
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.denoiser import denoising_tflop

READ, RUNTIME, RUNTIME_WITH_ENCODER = "read", "runtime", "runtime with encoder"
_MANY = Repeats(least=10, most=200, seconds=0.2)


def _generate(
    chain: Chain, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap
) -> np.ndarray:
    """Generate one view of each image as (images, side, side, 3), calling `lap` at stage ends."""
    augmenter, device = chain.view_generator, chain.device
    device.after_stage = lap
    try:
        augmenter.prepare([source_of(image, chain.bundle.manifest.recipe) for image in images])
        found = [device.download(part.pictures) for part in augmenter.generate(0, level.settings)]
        device.synchronize()
    finally:
        device.after_stage = no_lap
    lap("decode")
    return found[0] if len(found) == 1 else np.concatenate(found)


def _describe(chain: Chain) -> SystemInfo:
    """Return the backend, device, precision and library versions that a chain runs with."""
    run_info, on_gpu = chain.run_info, isinstance(chain.device.backend.memory, CudaMemory)
    libraries = {"onesdaug": __version__, **versions("numpy", "pillow")}
    if on_gpu:
        libraries |= {**versions("cuda-bindings"), "CUDA driver": driver_version()}
    return SystemInfo(
        backend=run_info.backend,
        version=run_info.version,
        device=run_info.device,
        on_gpu=on_gpu,
        precision=run_info.precisions.get("denoise", run_info.precisions["encode"]),
        libraries=libraries,
    )


class OurEncoder(System):
    """onesdaug's own encoder, with no generated views."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._chain = Chain(
            bundle, job.target, job.batch_size, compile=job.compile, allow_random=True
        )
        self.about = _describe(self._chain)
        self.run(sample_images(job.side, 1), job.levels[0], no_lap)  # The first run loads it.

    @override
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        return np.concatenate([one.features for one in self._chain.embed(images, level.settings)])

    @override
    def in_use(self) -> int:
        return self._chain.device.backend.memory.in_use()

    @override
    def time_other_work(self, repeats: Repeats) -> dict[str, float]:
        """Time the decoding and resizing of one of the shipped photos."""
        sizing = self._chain.bundle.preprocessing
        return {READ: median(repeat(lambda: fit(load_image(photos()[0]), sizing), _MANY))}

    @override
    def close(self) -> None:
        self._chain.close()


class OurGenerator(System):
    """onesdaug's own view generation."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._bundle = bundle
        self._open = partial(Chain, bundle, job.target, compile=job.compile, allow_random=True)
        self._longest = max(job.levels, key=lambda level: level.steps)
        self._chain: Chain | None = None
        self.about = _describe(self._chain_for(1))

    @override
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        return _generate(self._chain_for(len(images)), images, level, lap)

    @override
    def synchronize(self) -> None:
        assert self._chain is not None
        self._chain.device.synchronize()

    @override
    def in_use(self) -> int:
        assert self._chain is not None
        return self._chain.device.backend.memory.in_use()

    @override
    def tflop(self, level: NoiseLevel) -> float:
        graphs = self._bundle.manifest.graphs
        once = ["perturb", "decode", *["condition"] * bool(level.steps)]
        assert self._chain is not None
        plan = self._chain.view_generator.schedule.plan(level.settings)
        return sum(graphs[name].tflop for name in once) + denoising_tflop(graphs, plan)

    @override
    def time_other_work(self, repeats: Repeats) -> dict[str, float]:
        """Time the runtime's overhead at the level with the most steps, and each upscaler."""
        recipe, level = self._bundle.manifest.recipe, self._longest
        images = sample_images(recipe.generator.size, 1)
        with _InstantChain(self._bundle, batch_size=1) as instant:
            runs: dict[str, Callable[[], object]] = {
                RUNTIME: partial(_generate, instant, images, level, no_lap),
                RUNTIME_WITH_ENCODER: lambda: list(instant.embed(images, level.settings)),
            }
            found = {name: median(repeat(run, _MANY)[1:]) for name, run in runs.items()}
        augmenter = self._chain_for(1).view_generator

        def upscale(image: Image.Image) -> None:
            augmenter.upscale(source_of(image, recipe))
            self.synchronize()

        for side in recipe.upscaler_sides:
            run = partial(upscale, sample_images(side, 1)[0])
            for _ in range(1 + self.about.on_gpu):  # Loads that graph, and records it.
                run()
            found[str(side)] = median(repeat(run, repeats))
        return found

    @override
    def close(self) -> None:
        chain, self._chain = self._chain, None
        if chain:
            chain.device.backend.close()

    def _chain_for(self, batch: int) -> Chain:
        """Return a chain for this batch size, closing any other so its memory is not counted."""
        if self._chain is None or self._chain.batch_size != batch:
            self.close()
            self._chain = self._open(batch)
            try:
                self._chain.view_generator.configure(self._longest.settings)
                self._chain.device.backend.finish_loading()
            except BaseException:
                self.close()
                raise
        return self._chain


class _Nothing(Program):
    @override
    def bind(self, buffers: Buffers) -> Launch:
        return lambda: None


class _InstantBackend(Backend):
    name = version = device = "instant"

    def __init__(self) -> None:
        self.memory = HostMemory()

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return []

    @override
    def load(self, graph: Graph) -> Program:
        return _Nothing()

    @override
    def close(self) -> None:
        self.memory.close()


class _InstantChain(Chain):
    """A chain that runs no graph and gives zeros, for timing the runtime's overhead."""

    @override
    def _open(self, target: Target | None, compile: bool) -> Device:
        return Device(_InstantBackend())

    @override
    def _load(self, name: str) -> Engine:
        return Engine(self.device, self.bundle.manifest.graphs[name])
