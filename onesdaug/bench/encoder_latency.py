"""Speed and memory of a bundle with no generator, beside the peers'."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from onesdaug.bench.rounds import SystemRecord, describe_host, take_turns
from onesdaug.bench.timing import OURS, BenchJob, Repeats, check_batch, picture_path, repeat
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.engines.compare import relative_error
from onesdaug.errors import InputError, require
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.images import fit
from onesdaug.inputs.samples import photos
from onesdaug.schema import Schema

PEERS = ("transformers", "openvino")
_BATCH = 8


class EncoderRow(Schema):
    """One system's speed and memory in the encoder bench."""

    system: str
    precision: str
    seconds: float
    """The median time for one image."""
    p95: float
    repeats: int
    ratio: float
    """This system's median time divided by onesdaug's."""
    images_per_second: float
    """The throughput in batches."""
    peak_mib: float
    difference: float | None
    """The relative error between a peer's features and onesdaug's."""


class EncoderLatency(Schema):
    """The result of the encoder bench: the set-up, and a row for each system."""

    device: str
    backend: str
    host: str
    weights: str
    random_graphs: tuple[str, ...]
    encoder: str
    size: int
    threads: int | None
    rounds: int
    batch_size: int
    rows: list[EncoderRow]
    systems: dict[str, SystemRecord]
    failures: dict[str, str]
    read_seconds: float
    """The time to decode and resize one of the shipped photos. No row includes it."""


def measure_encoder_latency(
    bundle: Bundle,
    *,
    target: Target | None = None,
    compile: bool = False,
    against: Sequence[str] = (),
    repeats: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
) -> EncoderLatency:
    """Time each system from a decoded image of the encoder's size to its features on the host."""
    check_batch(bundle, batch_size)
    for name in against:
        if name not in PEERS:
            raise InputError(
                f"With no generator, --against takes {', '.join(PEERS)} (got {name!r})."
            )
        require("export", "Running a peer")
        if name == "openvino":
            require("openvino", "The openvino peer")
    sizing = bundle.preprocessing
    with tempfile.TemporaryDirectory(prefix="onesdaug-bench-") as scratch:
        jobs = {
            name: BenchJob(
                system=name,
                bundle=bundle.folder,
                scratch=Path(scratch),
                side=sizing.resize,
                batch_size=batch_size or min(_BATCH, bundle.max_batch),
                target=target,
                compile=compile,
                threads=threads,
            )
            for name in (OURS, *against)
        }
        turns = take_turns(jobs, repeats, rounds)
        features = {name: np.load(picture_path(jobs[name], name, 0)) for name in turns.rounds}
    times = {
        name: [seconds for done in found for seconds in done.levels[0].seconds]
        for name, found in turns.rounds.items()
    }
    rows = [
        EncoderRow(
            system=name,
            precision=found[0].about.precision,
            seconds=median(times[name]),
            p95=float(np.percentile(times[name], 95)),
            repeats=len(times[name]),
            ratio=median(times[name]) / median(times[OURS]),
            images_per_second=median(done.levels[0].images_per_second or 0 for done in found),
            peak_mib=max(done.levels[0].peak_bytes for done in found) / 2**20,
            difference=None if name == OURS else relative_error(features[OURS], features[name]),
        )
        for name, found in turns.rounds.items()
    ]
    first, few = turns.rounds[OURS][0], Repeats(least=5, most=5, seconds=0)
    return EncoderLatency(
        device=first.about.device,
        backend=first.about.backend,
        host=describe_host(),
        weights=bundle.manifest.weights,
        random_graphs=bundle.manifest.random_graphs,
        encoder=bundle.manifest.recipe.encoder.model,
        size=sizing.crop,
        threads=threads,
        rounds=len(turns.rounds[OURS]),
        batch_size=first.batch_size,
        rows=rows,
        systems=turns.systems(),
        failures=turns.failures,
        read_seconds=median(repeat(lambda: fit(load_image(photos()[0]), sizing), few)),
    )
