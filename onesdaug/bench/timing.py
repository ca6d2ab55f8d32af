"""Timing one round of one system. onesdaug and every peer are timed by this same code."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from PIL import Image
from pydantic import Field

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.inputs import samples
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.images import square
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
OURS = "onesdaug"
SAME_LEVERS = "diffusers-levers"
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
    """Whether a peer is to leave out the bundle's levers, and run the paper's chain."""
    levels: list[NoiseLevel] = Field(default_factory=list)
    """The noise levels to time. Empty for a bundle with no generator."""
    repeats: Repeats = Repeats(least=1, most=1, seconds=0)
    first_round: bool = True
    """Whether this is the first round, the only one that measures what is not a row's time."""
    batch_size: int | None
    """The batch size for the throughput. None leaves the choice to onesdaug, which goes first."""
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
    tflop: float
    stages: dict[str, float]
    images_per_second: float | None = None


class Round(Schema):
    """Everything measured for one system in one round."""

    about: SystemInfo
    load_seconds: float
    warmup_seconds: float
    batch_size: int
    levels: list[LevelTiming]
    apart: dict[str, float]


class System(ABC):
    """A view generator that the bench can time: onesdaug or a peer."""

    about: SystemInfo
    batch_size: int

    @abstractmethod
    def generate(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        """Generate one view of each image, and return them on the host."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has finished all queued work."""

    @abstractmethod
    def in_use(self) -> int:
        """Return the bytes of device memory in use."""

    @abstractmethod
    def tflop(self, level: NoiseLevel) -> float:
        """Return the work of generating one image at this level, in TFLOP."""

    def apart(self, repeats: Repeats) -> dict[str, float]:
        """Time any work that no row includes, and return the seconds by name."""
        return {}

    def close(self) -> None:  # noqa: B027 - a peer's process simply ends.
        """Release the system's resources. By default, do nothing."""


def check_batch(bundle: Bundle, batch_size: int | None) -> None:
    """Raise `InputError` if the batch size is more than the bundle takes."""
    if batch_size and batch_size > (limit := bundle.max_batch):
        raise InputError(f"This bundle takes {limit} images at a time. Lower --batch-size.")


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


def picture_path(job: BenchJob, system: str, level: int) -> Path:
    """Return where a system's output at a level is saved, to be compared with the others'."""
    return job.scratch / f"{system}-{level}.npy"


def measure_round(job: BenchJob, start: Callable[[], System]) -> Round:
    """Start a system, warm it up and time each noise level. The first round also times batches."""
    images = sample_images(job.side, 1)
    began = perf_counter()
    system = start()
    try:
        load_seconds = perf_counter() - began
        progress.update("warming up")
        warmup_seconds = _timed(partial(_warm_up, system, images, job.levels))
        levels = []
        for index, level in enumerate(job.levels):
            progress.update(f"timing noise {level.settings.noise:g}", index, len(job.levels))
            timed, picture = _time_level(system, images, level, job)
            np.save(picture_path(job, job.system, index), picture)
            levels.append(timed)
        apart = system.apart(job.repeats) if job.first_round else {}
        if job.first_round and system.batch_size > 1:
            progress.update(f"timing batches of {system.batch_size}")
            try:
                rates = _throughput(system, sample_images(job.side, system.batch_size), job)
            except (RuntimeError, MemoryError) as error:  # Too little memory, as a rule.
                log.warning(f"{job.system} failed on batches of {system.batch_size}: {error}")
            else:
                levels = [
                    timed.model_copy(update={"images_per_second": rate})
                    for timed, rate in zip(levels, rates, strict=True)
                ]
    finally:
        system.close()
    return Round(
        about=system.about,
        load_seconds=load_seconds,
        warmup_seconds=warmup_seconds,
        batch_size=system.batch_size,
        levels=levels,
        apart=apart,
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
    for level in [first, *(2 * levels if system.about.on_gpu else [])]:
        system.generate(images, level, no_lap)


def _time_level(
    system: System, images: list[Image.Image], level: NoiseLevel, job: BenchJob
) -> tuple[LevelTiming, np.ndarray]:
    staged: list[dict[str, float]] = []
    pictures: list[np.ndarray] = []

    def whole() -> None:
        pictures[:] = system.generate(images, level, no_lap)

    def by_stage() -> None:
        spent = dict.fromkeys(STAGES, 0.0)
        last = perf_counter()

        def lap(stage: str) -> None:
            nonlocal last
            system.synchronize()
            now = perf_counter()
            spent[stage.partition("-")[0]] += now - last
            last = now

        pictures[:] = system.generate(images, level, lap)
        staged.append(spent)

    # Waiting after each stage costs nothing on the CPU. On a GPU it would leave gaps.
    with peak_memory(system.in_use) as readings:
        seconds = repeat(whole if system.about.on_gpu else by_stage, job.repeats)
    if system.about.on_gpu:
        repeat(by_stage, Repeats(least=1, most=3, seconds=job.repeats.seconds))
    timed = LevelTiming(
        steps=level.steps,
        seconds=seconds,
        peak_bytes=max(readings),
        tflop=system.tflop(level),
        stages={stage: median(run[stage] for run in staged) for stage in STAGES},
    )
    return timed, pictures[0]


def _throughput(system: System, images: list[Image.Image], job: BenchJob) -> list[float]:
    _warm_up(system, images, job.levels)
    few = Repeats(least=1, most=min(3, job.repeats.most), seconds=job.repeats.seconds)
    return [
        len(images) / median(repeat(partial(system.generate, images, level, no_lap), few))
        for level in job.levels
    ]


@contextmanager
def peak_memory(in_use: Callable[[], int]) -> Iterator[list[int]]:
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
