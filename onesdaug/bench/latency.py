"""The bench: how long one image takes, in onesdaug and in its peers, timed in alternating rounds.

With a generator, that is the time for one view, as Table 5 of the 1S-DAug paper counts it. With
none, it is the time from an image's pixels to its features.
"""

from __future__ import annotations

import logging
import platform
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from onesdaug import progress
from onesdaug.bench import worker
from onesdaug.bench.ours import READ, RUNTIME, RUNTIME_WITH_ENCODER
from onesdaug.bench.timing import (
    OURS,
    SAME_SPEED_UPS,
    BenchJob,
    NoiseLevel,
    Repeats,
    Round,
    SystemInfo,
    output_path,
)
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import LARGE_BATCH, Target
from onesdaug.bundle.recipe import NONE, PAPER_RECIPES, load_recipe
from onesdaug.bundle.settings import Settings
from onesdaug.engines.compare import relative_error
from onesdaug.engines.cuda import driver_cuda
from onesdaug.engines.host import cpu_flags, describe_cpu
from onesdaug.engines.table import backend_info
from onesdaug.errors import InputError, OnesdaugError, require
from onesdaug.installation import requirement
from onesdaug.runtime.schedule import Schedule
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
PUBLISHED_SECONDS = {0.25: 0.41, 0.5: 0.68, 0.75: 0.92, 1.0: 1.42}
PUBLISHED_SETUP = "RTX A5000, diffusers with attention slicing, 512 pixels"
_ROUNDS, _ENCODER_BATCH = 3, 8
_LARGEST_DIFFERENCE = 0.1
Rounds = dict[str, list[Round]]
"""The rounds of each system that completed them all, with onesdaug first."""


class LatencyRow(Schema):
    """One system's speed and memory, at one noise level if there is a generator."""

    system: str
    precision: str
    noise: float | None
    steps: int | None
    seconds: float
    """The median time for one image."""
    p95: float
    repeats: int
    ratio: float
    """This system's median time divided by onesdaug's."""
    peak_mib: float
    images_per_second: float | None
    """The throughput in batches."""
    tflop: float | None
    tflop_per_second: float | None
    stages: dict[str, float]
    difference: float | None
    """The relative error between a peer's picture or features and onesdaug's."""
    published_seconds: float | None


class SystemRecord(SystemInfo):
    """A system's description, with its load and warm-up times from the first round."""

    load_seconds: float
    warmup_seconds: float


class Latency(Schema):
    """The result of the bench: the set-up, and a row for each system and noise level."""

    device: str
    backend: str
    host: str
    weights: str
    random_graphs: tuple[str, ...]
    recipe: str
    encoder: str
    size: int
    threads: int | None
    rounds: int
    batch_size: int
    rows: list[LatencyRow]
    systems: dict[str, SystemRecord]
    failures: dict[str, str]
    """Peers that have no rows, and why."""
    read_seconds: float | None
    """With no generator, the time to decode and resize a small photo. No row includes it."""
    upsampling: str | None
    noise_map: str | None
    runtime_seconds: float | None
    """The runtime's overhead: what a view would take if the engines returned at once."""
    runtime_seconds_with_encoder: float | None
    """The same overhead for classifying an image, which also resizes it for the encoder."""
    upscale_seconds: dict[int, float]
    """The upscaler's time, by its input side. No row includes it."""
    peer_upscale_seconds: dict[str, dict[int, float]]
    """The same for each peer that runs the bundle's upscaler."""
    published_setup: str | None

    @property
    def generates(self) -> bool:
        """Whether a generator was timed, and not an encoder."""
        return self.noise_map is not None


def measure_latency(
    bundle: Bundle,
    settings: Settings,
    noises: Sequence[float],
    *,
    target: Target | None = None,
    compile: bool = False,
    against: Sequence[str] = (),
    optimum_python: Path | None = None,
    repeats: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
) -> Latency:
    """Time one image, from its decoded pixels to its view or its features on the host.

    `repeats` are spread over the rounds. Without it, a row takes 3 to 30 runs, as fit in 10 s.
    """
    recipe = bundle.manifest.recipe
    if batch_size and batch_size > bundle.max_batch:
        raise InputError(
            f"This bundle takes {bundle.max_batch} images at a time. Lower --batch-size."
        )
    if recipe.generates:
        side, levels = recipe.generator.size, _plan(bundle, settings, noises)
        baseline = _baseline(bundle, settings, noises)
    else:
        side, baseline = bundle.preprocessing.resize, {}
        levels = [NoiseLevel(settings=settings.replace(views=0), steps=0)]
    with tempfile.TemporaryDirectory(prefix="onesdaug-bench-") as scratch:
        ours = BenchJob(
            system=OURS,
            bundle=bundle.folder,
            scratch=Path(scratch),
            side=side,
            generates=recipe.generates,
            levels=levels,
            batch_size=batch_size or min(_usual_batch(bundle, target), bundle.max_batch),
            target=target,
            compile=compile,
            threads=threads,
        )
        _check_peers(against, ours, optimum_python)
        jobs = {OURS: ours}
        for name in against:
            changes = {} if name == SAME_SPEED_UPS else baseline
            jobs[name] = ours.model_copy(update={"system": name, **changes})
        return _summarise(bundle, ours, *_run_rounds(jobs, repeats, rounds, optimum_python))


def _usual_batch(bundle: Bundle, target: Target | None) -> int:
    if not bundle.manifest.recipe.generates:
        return _ENCODER_BATCH
    on_gpu = backend_info(target or bundle.manifest.target).device != "cpu" and driver_cuda()
    # One large image already fills a CPU, and a batch of them takes many minutes.
    return 1 if bundle.manifest.graphs["denoise"].is_large and not on_gpu else LARGE_BATCH


def _plan(bundle: Bundle, settings: Settings, noises: Sequence[float]) -> list[NoiseLevel]:
    assert bundle.manifest.tables is not None
    schedule = Schedule.from_tables(bundle.arrays(bundle.manifest.tables))
    by_level = [settings.replace(noise=noise, views=1) for noise in noises]
    return [NoiseLevel(settings=one, steps=len(schedule.plan(one).steps)) for one in by_level]


def _baseline(bundle: Bundle, settings: Settings, noises: Sequence[float]) -> dict[str, Any]:
    """Return the changes that make a job run the paper's chain, if the bundle does not."""
    recipe, paper = bundle.manifest.recipe, load_recipe("paper")
    speed_ups = {"sampler", "steps", "guided_share", "reuse_interval"}
    without = settings.replace(**paper.defaults.model_dump(include=speed_ups))
    if without == settings and recipe.lora.model == NONE and not bundle.manifest.has_tiny_vae:
        return {}
    if without.guidance == 1:
        without = without.replace(guidance=paper.defaults.guidance)
    sized = paper if recipe.generator.model == paper.generator.model else recipe
    planned = _plan(bundle, without, noises)
    return {"side": sized.generator.size, "baseline": True, "levels": planned}


def _check_peers(peers: Sequence[str], job: BenchJob, optimum_python: Path | None) -> None:
    _, *known = worker.GENERATORS if job.generates else worker.ENCODERS
    for name in peers:
        if name not in known:
            case = "" if job.generates else "With no generator, "
            raise InputError(f"{case}--against takes {', '.join(known)} (got {name!r}).")
    if "optimum" in peers and not all(level.steps for level in job.levels):
        raise InputError("Optimum needs at least one step. Leave out the noise level 0.")
    if peers:
        require("export", "Running a peer")
    if "openvino" in peers:
        require("openvino", "The openvino peer")
    if "optimum" not in peers:
        return
    if optimum_python is None:
        raise InputError(f"Optimum needs an environment of its own. {_optimum_setup()}")
    check = "import importlib.metadata as m; m.version('optimum-onnx'); m.version('onesdaug')"
    try:
        subprocess.run([optimum_python, "-c", check], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"{optimum_python} is not a Python with Optimum and onesdaug. {_optimum_setup()}"
        ) from error


def _optimum_setup() -> str:
    return (
        "Run: python -m venv optimum-env && optimum-env/bin/pip install "
        f'{requirement() or "PATH/TO/onesdaug"} "optimum-onnx[onnxruntime]==0.1.0" '
        "diffusers==0.35.2 accelerate (for a GPU, [onnxruntime-gpu]). Then give --optimum-python "
        "optimum-env/bin/python. On Windows, write Scripts for bin."
    )


def _run_rounds(
    jobs: Mapping[str, BenchJob],
    repeats: int | None,
    rounds: int | None,
    optimum_python: Path | None,
) -> tuple[Rounds, dict[str, str]]:
    """Time the systems in turn. Return their rounds, and the error of each peer that failed."""
    has_peers = len(jobs) > 1
    rounds = rounds or (_ROUNDS if has_peers else 1)
    rounds = min(rounds, repeats or rounds)
    found: Rounds = {name: [] for name in jobs}
    failures, on_gpu = {}, None
    for number in range(rounds):
        # Reverse the order each round, so that a drift in the machine's speed affects all alike.
        for name in list(found)[:: -1 if number % 2 else 1]:
            share = _share(repeats, number, rounds)
            job = jobs[name].model_copy(
                update={"repeats": share, "first_round": not number, "on_gpu": on_gpu}
            )
            python = optimum_python if name == "optimum" else None
            try:
                for task in worker.preparations(name) if job.first_round else ():
                    progress.update(task)
                    where = python if task == worker.OPTIMUM_EXPORT else None
                    worker.run_apart(job.model_copy(update={"system": task}), where)
                if has_peers:
                    progress.update(f"round {number + 1} of {rounds}: {name}")
                # Libraries read their number of threads once, as they are imported.
                apart = has_peers or job.threads
                done = worker.run_apart(job, python) if apart else worker.run_here(job)
            except OnesdaugError as error:
                if name == OURS or isinstance(error, InputError):
                    raise
                failures[name] = str(error)
                del found[name]
            else:
                assert done is not None
                found[name].append(done)
                on_gpu = done.about.on_gpu
    return found, failures


def _share(repeats: int | None, number: int, rounds: int) -> Repeats:
    least, most = (
        max(1, len(range(number, total, rounds))) for total in (repeats or 3, repeats or 30)
    )
    return Repeats(least=least, most=most, seconds=10 / rounds)


def _summarise(bundle: Bundle, job: BenchJob, found: Rounds, failures: dict[str, str]) -> Latency:
    recipe, firsts = bundle.manifest.recipe, {name: rounds[0] for name, rounds in found.items()}
    about, other_seconds = firsts[OURS].about, firsts[OURS].other_seconds
    published = PUBLISHED_SECONDS if job.generates and recipe.name in PAPER_RECIPES else {}
    upscaling = {
        name: {int(side): s for side, s in first.other_seconds.items() if side.isdecimal()}
        for name, first in firsts.items()
    }
    cpu = ", ".join(filter(None, [describe_cpu(), " ".join(cpu_flags())]))
    return Latency(
        device=about.device,
        backend=about.backend,
        host=f"{cpu}; {platform.system()}; Python {platform.python_version()}",
        weights=bundle.manifest.weights,
        random_graphs=bundle.manifest.random_graphs,
        recipe=recipe.name,
        encoder=recipe.encoder.model,
        size=job.side if job.generates else bundle.preprocessing.crop,
        threads=job.threads,
        rounds=len(found[OURS]),
        batch_size=job.batch_size,
        rows=[
            _row(job, found, name, index, published)
            for index in range(len(job.levels))
            for name in found
        ],
        systems={
            name: SystemRecord(
                **dict(first.about),
                load_seconds=first.load_seconds,
                warmup_seconds=first.warmup_seconds,
            )
            for name, first in firsts.items()
        },
        failures=failures,
        read_seconds=other_seconds.get(READ),
        upsampling=recipe.generator.upsampling if job.generates else None,
        noise_map=job.levels[0].settings.noise_map if job.generates else None,
        runtime_seconds=other_seconds.get(RUNTIME),
        runtime_seconds_with_encoder=other_seconds.get(RUNTIME_WITH_ENCODER),
        upscale_seconds=upscaling.pop(OURS),
        peer_upscale_seconds={name: by_side for name, by_side in upscaling.items() if by_side},
        published_setup=PUBLISHED_SETUP if published else None,
    )


def _row(
    job: BenchJob, found: Rounds, name: str, index: int, published: Mapping[float, float]
) -> LatencyRow:
    """Return one system's row for the level at `index`, from all its rounds."""
    first, noise = found[name][0], job.levels[index].settings.noise
    timed = [done.levels[index] for done in found[name]]
    times = [seconds for one in timed for seconds in one.seconds]
    seconds, tflop = median(times), timed[0].tflop
    rates = first.images_per_second if job.batch_size > 1 else [1 / seconds] * len(job.levels)
    difference = None
    if name != OURS and not first.about.note:
        difference = relative_error(*(np.load(output_path(job, n, index)) for n in (OURS, name)))
        if job.generates and difference > _LARGEST_DIFFERENCE:
            log.warning(
                f"At noise {noise:g} the picture of {name} differs from onesdaug's by "
                f"{difference:.2g}. They ran in {first.about.precision} and "
                f"{found[OURS][0].about.precision}; unless that explains it, they may not do the "
                "same work."
            )
    return LatencyRow(
        system=name,
        precision=first.about.precision,
        noise=noise if job.generates else None,
        steps=timed[0].steps if job.generates else None,
        seconds=seconds,
        p95=float(np.percentile(times, 95)),
        repeats=len(times),
        ratio=seconds / median(t for done in found[OURS] for t in done.levels[index].seconds),
        peak_mib=max(one.peak_bytes for one in timed) / 2**20,
        images_per_second=rates[index] if rates else None,
        tflop=tflop,
        tflop_per_second=tflop and tflop / seconds,
        stages={stage: median(one.stages[stage] for one in timed) for stage in timed[0].stages},
        difference=difference,
        published_seconds=published.get(noise),
    )
