"""onesdaug as a system in its own bench."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import numpy as np
from PIL import Image
from typing_extensions import override

from onesdaug import __version__
from onesdaug.bench.instant import InstantChain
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
from onesdaug.bundle.manifest import LARGE_BATCH
from onesdaug.engines.cuda import CudaMemory, driver_version
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.denoiser import denoising_tflop
from onesdaug.runtime.views import source_of

RUNTIME, RUNTIME_WITH_ENCODER = "runtime", "runtime with encoder"
_MANY = Repeats(least=10, most=200, seconds=0.2)


def generate(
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


def describe_chain(chain: Chain) -> SystemInfo:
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


class OurChain(System):
    """onesdaug's own view generation, as a system for the bench to time."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._bundle = bundle
        self._open = partial(Chain, bundle, job.target, compile=job.compile, allow_random=True)
        self._longest = max(job.levels, key=lambda level: level.steps)
        self._chain: Chain | None = None
        self.about = describe_chain(self._chain_for(1))
        denoise = bundle.manifest.graphs["denoise"]
        # One large image already fills a CPU, and a batch of them takes many minutes.
        usual = LARGE_BATCH if self.about.on_gpu or not denoise.is_large else 1
        self.batch_size = job.batch_size or min(usual, bundle.max_batch)

    @override
    def generate(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        return generate(self._chain_for(len(images)), images, level, lap)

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
    def apart(self, repeats: Repeats) -> dict[str, float]:
        """Time the runtime's overhead at the level with the most steps, and each upscaler."""
        recipe, level = self._bundle.manifest.recipe, self._longest
        images = sample_images(recipe.generator.size, 1)
        with InstantChain(self._bundle, batch_size=1) as instant:
            runs: dict[str, Callable[[], object]] = {
                RUNTIME: partial(generate, instant, images, level, no_lap),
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
