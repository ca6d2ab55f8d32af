"""Seconds per generated image, as Table 5 of the 1S-DAug paper counts them, beside the peers'."""

from __future__ import annotations

import logging
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from onesdaug.bench.ours import RUNTIME, RUNTIME_WITH_ENCODER
from onesdaug.bench.rounds import BenchRounds, SystemRecord, describe_host, take_turns
from onesdaug.bench.timing import (
    OURS,
    SAME_LEVERS,
    STAGES,
    BenchJob,
    NoiseLevel,
    check_batch,
    picture_path,
)
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.bundle.recipe import NONE, PAPER_RECIPES, load_recipe
from onesdaug.bundle.settings import Settings
from onesdaug.engines.compare import relative_error
from onesdaug.errors import InputError, require
from onesdaug.installation import requirement
from onesdaug.runtime.schedule import Schedule
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
PUBLISHED_SECONDS = {0.25: 0.41, 0.5: 0.68, 0.75: 0.92, 1.0: 1.42}
PUBLISHED_SETUP = "RTX A5000, diffusers with attention slicing, 512 pixels"
PEERS = ("diffusers-sliced", "diffusers", "diffusers-compiled", SAME_LEVERS, "optimum", "openvino")
_OTHER_PICTURE = 0.1


class LatencyRow(Schema):
    """One system's speed and memory at one noise level."""

    system: str
    noise: float
    steps: int
    seconds: float
    """The median time to generate one image."""
    p95: float
    repeats: int
    ratio: float
    """This system's median time divided by onesdaug's."""
    peak_mib: float
    images_per_second: float | None
    """The throughput in batches."""
    tflop: float
    tflop_per_second: float
    stages: dict[str, float]
    difference: float | None
    """The relative error between a peer's picture and onesdaug's."""
    published_seconds: float | None


class Latency(Schema):
    """The result of the generator bench: the set-up, and a row for each system and noise level."""

    device: str
    backend: str
    host: str
    weights: str
    random_graphs: tuple[str, ...]
    recipe: str
    size: int
    upsampling: str
    noise_map: str
    threads: int | None = None
    rounds: int
    batch_size: int
    rows: list[LatencyRow]
    systems: dict[str, SystemRecord]
    failures: dict[str, str]
    """Peers that have no rows, and why."""
    runtime_seconds: float
    """The runtime's overhead: what a row would take if the engines returned at once."""
    runtime_seconds_with_encoder: float
    """The same overhead for classifying an image, which also resizes it for the encoder."""
    upscale_seconds: dict[int, float]
    """The upscaler's time, by its input side. `LatencyRow.seconds` does not include it."""
    peer_upscale_seconds: dict[str, dict[int, float]]
    """The same for each peer that runs the bundle's upscaler."""
    published_setup: str | None


def measure_latency(
    bundle: Bundle,
    settings: Settings,
    levels: Sequence[float],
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
    """Time one view at batch 1, from an image of the generator's size to a picture on the host.

    `repeats` are spread over the rounds. Without it, a row takes 3 to 30 runs, as fit in 10 s.
    """
    check_batch(bundle, batch_size)
    planned = _plan(bundle, settings, levels)
    peers = list(dict.fromkeys(against))
    _check_peers(peers, planned, optimum_python)
    with tempfile.TemporaryDirectory(prefix="onesdaug-bench-") as scratch:
        ours = BenchJob(
            system=OURS,
            bundle=bundle.folder,
            scratch=Path(scratch),
            side=bundle.manifest.recipe.generator.size,
            levels=planned,
            batch_size=batch_size,
            target=target,
            compile=compile,
            threads=threads,
        )
        baseline, jobs = _baseline(bundle, settings, levels) or {}, {OURS: ours}
        for name in peers:
            changes = {} if name == SAME_LEVERS else baseline
            jobs[name] = ours.model_copy(update={"system": name, **changes})
        turns = take_turns(jobs, repeats, rounds, optimum_python)
        return _summarise(bundle, ours, turns)


def _plan(bundle: Bundle, settings: Settings, levels: Sequence[float]) -> list[NoiseLevel]:
    assert bundle.manifest.tables is not None  # `encoder_latency` times a bundle with none.
    schedule = Schedule.from_tables(bundle.arrays(bundle.manifest.tables))
    by_level = [settings.replace(noise=level, views=1) for level in levels]
    return [NoiseLevel(settings=one, steps=len(schedule.plan(one).steps)) for one in by_level]


def _baseline(bundle: Bundle, settings: Settings, levels: Sequence[float]) -> dict[str, Any] | None:
    """Return the changes that make a job run the paper's chain, or None if the bundle does."""
    recipe, paper = bundle.manifest.recipe, load_recipe("paper")
    levers = {"sampler", "steps", "guided_share", "reuse_interval"}
    without = settings.replace(**paper.defaults.model_dump(include=levers))
    if without == settings and recipe.lora.model == NONE and not bundle.manifest.has_tiny_vae:
        return None
    if without.guidance == 1:
        without = without.replace(guidance=paper.defaults.guidance)
    sized = paper if recipe.generator.model == paper.generator.model else recipe
    planned = _plan(bundle, without, levels)
    return {"side": sized.generator.size, "baseline": True, "levels": planned}


def _check_peers(peers: list[str], levels: list[NoiseLevel], optimum_python: Path | None) -> None:
    for name in peers:
        if name not in PEERS:
            raise InputError(f"--against takes {', '.join(PEERS)} (got {name!r}).")
    if "optimum" in peers and not all(level.steps for level in levels):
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


def _summarise(bundle: Bundle, job: BenchJob, turns: BenchRounds) -> Latency:
    found = turns.rounds
    recipe, first = bundle.manifest.recipe, found[OURS][0]
    published = PUBLISHED_SECONDS if recipe.name in PAPER_RECIPES else {}
    rows = []
    for index, level in enumerate(job.levels):
        ours = median(t for done in found[OURS] for t in done.levels[index].seconds)
        for name, rounds in found.items():
            timed = [done.levels[index] for done in rounds]
            times = [seconds for one in timed for seconds in one.seconds]
            difference = None
            if name != OURS and not rounds[0].about.note:
                pictures = (np.load(picture_path(job, n, index)) for n in (OURS, name))
                difference = relative_error(*pictures)
                if difference > _OTHER_PICTURE:
                    log.warning(
                        f"At noise {level.settings.noise:g} the picture of {name} differs from "
                        f"onesdaug's by {difference:.2g}. They ran in {rounds[0].about.precision} "
                        f"and {first.about.precision}; unless that explains it, they may not do "
                        "the same work."
                    )
            rows.append(
                LatencyRow(
                    system=name,
                    noise=level.settings.noise,
                    steps=timed[0].steps,
                    seconds=median(times),
                    p95=float(np.percentile(times, 95)),
                    repeats=len(times),
                    ratio=median(times) / ours,
                    peak_mib=max(one.peak_bytes for one in timed) / 2**20,
                    images_per_second=timed[0].images_per_second,
                    tflop=timed[0].tflop,
                    tflop_per_second=timed[0].tflop / median(times),
                    stages={s: median(one.stages[s] for one in timed) for s in STAGES},
                    difference=difference,
                    published_seconds=published.get(level.settings.noise),
                )
            )
    return Latency(
        device=first.about.device,
        backend=first.about.backend,
        host=describe_host(),
        weights=bundle.manifest.weights,
        random_graphs=bundle.manifest.random_graphs,
        recipe=recipe.name,
        size=recipe.generator.size,
        upsampling=recipe.generator.upsampling,
        noise_map=job.levels[0].settings.noise_map,
        threads=job.threads,
        rounds=len(found[OURS]),
        batch_size=first.batch_size,
        rows=rows,
        systems=turns.systems(),
        failures=turns.failures,
        runtime_seconds=first.apart[RUNTIME],
        runtime_seconds_with_encoder=first.apart[RUNTIME_WITH_ENCODER],
        upscale_seconds={side: first.apart[str(side)] for side in recipe.upscaler_sides},
        peer_upscale_seconds={
            name: {int(side): seconds for side, seconds in rounds[0].apart.items()}
            for name, rounds in found.items()
            if name != OURS and rounds[0].apart
        },
        published_setup=PUBLISHED_SETUP if published else None,
    )
