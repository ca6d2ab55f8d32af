"""Seconds per generated image, as Table 5 of the 1S-DAug paper counts them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle, Target
from onesdaug.errors import InputError
from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime import samples
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.images import load_image, square

PUBLISHED_SECONDS = {0.25: 0.41, 0.5: 0.68, 0.75: 0.92, 1.0: 1.42}
PUBLISHED_SETUP = "RTX A5000, diffusers with attention slicing, 512 pixels"
_REPEATS = range(3, 31)
_SECONDS_A_ROW = 10.0


@dataclass(frozen=True)
class Row:
    system: str
    noise: float
    steps: int
    seconds: float
    """The median."""
    p95: float
    repeats: int
    peak_mib: float
    tflop: float
    published_seconds: float | None


@dataclass(frozen=True)
class Latency:
    device: str
    backend: str
    backend_version: str
    weights: str
    recipe: str
    size: int
    precision: str
    noise_map: str
    load_seconds: float
    warmup_seconds: float
    rows: list[Row]
    upscale_seconds: dict[int, float]
    """By the upscaler's input side. It is no part of `Row.seconds`."""
    published_setup: str | None


def measure_latency(
    bundle: Bundle,
    settings: Settings,
    levels: Sequence[float],
    *,
    target: Target | None = None,
    repeats: int | None = None,
    progress: Progress = SILENT,
) -> Latency:
    """Batch 1 and one view: from an image of the generator's size to a picture on the host.

    Without `repeats`, each row runs for about ten seconds, between 3 and 30 times.
    """
    recipe, graphs = bundle.manifest.recipe, bundle.manifest.graphs
    if not recipe.generates:
        raise InputError(
            f"The bench times the generator, and the bundle at {bundle.folder} has none. Export "
            "without `--generator none`."
        )
    by_level = [settings.replace(noise=level, views=1) for level in levels]
    photo = load_image(samples.photos()[0])
    image = Image.fromarray(square(photo, recipe.generator.size))
    published = PUBLISHED_SECONDS if recipe.name == "paper" else {}
    once = sum(graphs[name].tflop for name in ("condition", "perturb", "decode"))

    started = perf_counter()
    with Chain(bundle, target, 1, progress) as chain:
        augmenter, device, backend = chain.augmenter, chain.device, chain.device.backend
        load_seconds = perf_counter() - started

        def generate(settings: Settings) -> None:
            augmenter.prepare([image])
            for decoded in augmenter.generate(0, settings):
                device.download(decoded.pictures)
            device.synchronize()

        def upscale(small: Image.Image) -> None:
            augmenter.upscale(small)
            device.synchronize()

        progress.update("warming up")
        # One step runs every kernel that a longer run does.
        warmup_seconds = _timed(partial(generate, settings.replace(noise=1e-3)))
        rows = []
        for level in by_level:
            steps = chain.steps(level)
            with _peak(backend.memory.in_use) as readings:
                times = _repeat(partial(generate, level), repeats, f"noise {level.noise}", progress)
            rows.append(
                Row(
                    system="onesdaug",
                    noise=level.noise,
                    steps=steps,
                    seconds=float(np.median(times)),
                    p95=float(np.percentile(times, 95)),
                    repeats=len(times),
                    peak_mib=max(readings) / 2**20,
                    tflop=once + steps * graphs["denoise"].tflop,
                    published_seconds=published.get(level.noise),
                )
            )
        upscale_seconds = {}
        for side in recipe.upscaler_sides:
            run = partial(upscale, Image.fromarray(square(photo, side)))
            run()  # Loads that graph and warms it up.
            upscale_seconds[side] = float(np.median(_repeat(run, repeats, "upscaling", progress)))
    return Latency(
        device=backend.device,
        backend=backend.name,
        backend_version=backend.version,
        weights=bundle.manifest.weights,
        recipe=recipe.name,
        size=recipe.generator.size,
        precision=graphs["denoise"].precision,
        noise_map=settings.noise_map,
        load_seconds=load_seconds,
        warmup_seconds=warmup_seconds,
        rows=rows,
        upscale_seconds=upscale_seconds,
        published_setup=PUBLISHED_SETUP if published else None,
    )


def _timed(run: Callable[[], None]) -> float:
    started = perf_counter()
    run()
    return perf_counter() - started


def _repeat(
    run: Callable[[], None], repeats: int | None, label: str, progress: Progress
) -> list[float]:
    times: list[float] = []
    while len(times) < (repeats or _REPEATS[-1]):
        if not repeats and len(times) in _REPEATS and sum(times) > _SECONDS_A_ROW:
            break
        progress.update(f"timing {label}", len(times), repeats)
        times.append(_timed(run))
    return times


@contextmanager
def _peak(in_use: Callable[[], int]) -> Iterator[list[int]]:
    """Read the memory in use twenty times a second while the block runs, and at its end."""
    readings: list[int] = []
    finished = threading.Event()

    def read() -> None:
        while not finished.wait(0.05):
            readings.append(in_use())

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        yield readings
        readings.append(in_use())
    finally:
        finished.set()
        reader.join()
