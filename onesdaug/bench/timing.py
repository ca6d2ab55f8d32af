"""Timing one round of one system. onesdaug and every peer are timed by this same code."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.bundle.manifest import Target
from onesdaug.bundle.settings import Settings
from onesdaug.inputs import samples
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import square
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
OURS = "onesdaug"
SAME_SPEED_UPS = "diffusers-levers"
"""The one peer that takes the bundle's speed-ups. The others run the paper's chain."""
STAGES = ("condition", "perturb", "denoise", "decode")
Lap = Callable[[str], None]
"""A callback that gets a stage's name when some of that stage's work has been queued."""


class NoiseLevel(Schema):
    """The settings for one noise level, and the number of denoising steps that they take."""

    settings: Settings
    steps: int


class Repeats(Schema):
    """How often to repeat a timed run: from `least` to `most` times, within a time budget."""

    least: int
    most: int
    seconds: float
    """Past `least`, runs go on until they have taken this long."""


class BenchJob(Schema):
    """What one system must run in one round. It is passed to a child process as JSON."""

    system: str
    bundle: Path
    scratch: Path
    side: int
    baseline: bool = False
    """Whether a peer is to leave out the bundle's speed-ups, and run the paper's chain."""
    generates: bool
    """Whether a run generates a view. Otherwise it encodes an image, at one level of no steps."""
    levels: list[NoiseLevel]
    repeats: Repeats = Repeats(least=1, most=1, seconds=0)
    first_round: bool = True
    """Whether this is the first round, the only one that measures what is not a row's time."""
    batch_size: int
    """The batch size for the throughput."""
    target: Target | None
    compile: bool
    threads: int | None = None
    on_gpu: bool | None = None
    """Whether onesdaug ran on a GPU. A peer must run in the same place."""

    @property
    def denoises(self) -> bool:
        """Whether any level has steps. If none has, no system loads its UNet or its adapter."""
        return any(level.steps for level in self.levels)


class SystemInfo(Schema):
    """What a timed system ran on: its backend, device, precision and library versions."""

    backend: str
    version: str
    device: str
    on_gpu: bool
    precision: str
    libraries: dict[str, str]
    note: str | None = None


class LevelTiming(Schema):
    """One round's measurements at one noise level."""

    steps: int
    seconds: list[float]
    peak_bytes: int
    tflop: float | None
    stages: dict[str, float]


class Round(Schema):
    """Everything measured for one system in one round."""

    about: SystemInfo
    load_seconds: float
    warmup_seconds: float
    levels: list[LevelTiming]
    images_per_second: list[float]
    """The throughput in batches at each level. Empty if it was not measured."""
    other_seconds: dict[str, float]
    """The times of work that no row includes, by name."""


class System(ABC):
    """A view generator or an image encoder that the bench can time: onesdaug's or a peer's."""

    about: SystemInfo

    @abstractmethod
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        """Return a generated view of each image, or an encoder's features, on the host."""

    @abstractmethod
    def in_use(self) -> int:
        """Return the bytes of device memory in use."""

    def synchronize(self) -> None:  # noqa: B027 - only a generator on a GPU leaves work queued.
        """Wait until the device has finished all queued work."""

    def tflop(self, level: NoiseLevel) -> float | None:
        """Return the work of generating one image at this level, in TFLOP."""
        return None

    def time_other_work(self, repeats: Repeats) -> dict[str, float]:
        """Time any work that no row includes, and return the seconds by name."""
        return {}

    def close(self) -> None:  # noqa: B027 - a peer's process simply ends.
        """Release the system's resources."""


def versions(*packages: str) -> dict[str, str]:
    """Return the version of each of these packages that is installed."""
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def sample_images(side: int, count: int) -> list[Image.Image]:
    """Return `count` square images of `side` pixels, cycling through the shipped photos."""
    photos = [Image.fromarray(square(load_image(path), side)) for path in samples.photos()]
    return [photos[index % len(photos)] for index in range(count)]


def output_path(job: BenchJob, system: str, level: int) -> Path:
    """Return where a system's output at a level is saved, to be compared with the others'."""
    return job.scratch / f"{system}-{level}.npy"


def measure_round(job: BenchJob, start: Callable[[], System]) -> Round:
    """Start a system, warm it up and time each noise level. The first round also times batches."""
    images = sample_images(job.side, 1)
    began = perf_counter()
    with closing(start()) as system:
        load_seconds = perf_counter() - began
        progress.update("warming up")
        warmup_seconds = _timed(partial(_warm_up, system, images, job.levels))
        levels = []
        for index, level in enumerate(job.levels):
            what = f"noise {level.settings.noise:g}" if job.generates else "one image"
            progress.update(f"timing {what}", index, len(job.levels))
            timed, output = _time_level(system, images, level, job)
            np.save(output_path(job, job.system, index), output)
            levels.append(timed)
        other_seconds = system.time_other_work(job.repeats) if job.first_round else {}
        rates = _throughput(system, job) if job.first_round and job.batch_size > 1 else []
    return Round(
        about=system.about,
        load_seconds=load_seconds,
        warmup_seconds=warmup_seconds,
        levels=levels,
        images_per_second=rates,
        other_seconds=other_seconds,
    )


def repeat(run: Callable[[], object], repeats: Repeats) -> list[float]:
    """Call `run` as often as `repeats` says, and return the seconds that each call took."""
    times: list[float] = []
    while len(times) < repeats.least or (
        len(times) < repeats.most and sum(times) < repeats.seconds
    ):
        times.append(_timed(run))
    return times


def _timed(run: Callable[[], object]) -> float:
    began = perf_counter()
    run()
    return perf_counter() - began


def no_lap(stage: str) -> None:
    """Do nothing. This is the `Lap` of a run whose stages are not timed."""


def _warm_up(system: System, images: list[Image.Image], levels: list[NoiseLevel]) -> None:
    """Run a step of each graph, which runs every kernel.

    On a GPU, also run each level twice, which recording its CUDA graphs needs.
    """
    settings = levels[0].settings
    steps = min(2, settings.reuse_interval, settings.schedule_steps)
    share = min(1, (steps + 0.5) / settings.schedule_steps)
    short = NoiseLevel(
        settings=settings.replace(
            noise_map="strength", noise=share, steps=steps * bool(settings.steps)
        ),
        steps=steps,
    )
    first = short if any(level.steps for level in levels) else levels[0]
    repeat(partial(system.run, images, first, no_lap), Repeats(least=1, most=4, seconds=0.5))
    for level in 2 * levels if system.about.on_gpu else []:
        system.run(images, level, no_lap)


def _time_level(
    system: System, images: list[Image.Image], level: NoiseLevel, job: BenchJob
) -> tuple[LevelTiming, np.ndarray]:
    stages = STAGES if job.generates else ()
    staged: list[dict[str, float]] = []
    outputs: list[np.ndarray] = []

    def whole() -> None:
        outputs[:] = system.run(images, level, no_lap)

    def by_stage() -> None:
        spent = dict.fromkeys(stages, 0.0)
        last = perf_counter()

        def lap(stage: str) -> None:
            nonlocal last
            system.synchronize()
            now = perf_counter()
            spent[stage.partition("-")[0]] += now - last
            last = now

        outputs[:] = system.run(images, level, lap)
        staged.append(spent)

    # Waiting after each stage costs nothing on the CPU. On a GPU it would leave gaps.
    with _peak_memory(system.in_use) as readings:
        seconds = repeat(whole if system.about.on_gpu else by_stage, job.repeats)
    if system.about.on_gpu:
        repeat(by_stage, Repeats(least=1, most=3, seconds=job.repeats.seconds))
    timed = LevelTiming(
        steps=level.steps,
        seconds=seconds,
        peak_bytes=max(readings),
        tflop=system.tflop(level),
        stages={stage: median(run[stage] for run in staged) for stage in stages},
    )
    return timed, outputs[0]


def _throughput(system: System, job: BenchJob) -> list[float]:
    progress.update(f"timing batches of {job.batch_size}")
    images = sample_images(job.side, job.batch_size)
    few = Repeats(least=1, most=min(5, job.repeats.most), seconds=job.repeats.seconds)
    try:
        _warm_up(system, images, job.levels)
        return [
            len(images) / median(repeat(partial(system.run, images, level, no_lap), few))
            for level in job.levels
        ]
    except (RuntimeError, MemoryError) as error:  # Too little memory, as a rule.
        log.warning(f"{job.system} failed on batches of {job.batch_size}: {error}")
        return []


@contextmanager
def _peak_memory(in_use: Callable[[], int]) -> Iterator[list[int]]:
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
