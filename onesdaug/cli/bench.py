"""`onesdaug bench`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json, show_table

if TYPE_CHECKING:
    from onesdaug.bench.latency import Latency


def bench(
    noise: Annotated[
        list[float] | None,
        Option(metavar="LEVEL ...", help="Noise levels. Default: 0.25 0.5 0.75 1.0."),
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    backend: options.Backend = None,
    repeats: Annotated[
        int | None, Option(min=1, help="Timed runs a level. Default: 3 to 30, as fit in 10 s.")
    ] = None,
    noise_map: options.NoiseMap = None,
    schedule_steps: options.ScheduleSteps = None,
    as_json: options.AsJson = False,
) -> None:
    """Time one generated image at each noise level, as the paper's Table 5 does."""
    from onesdaug.bench.latency import PUBLISHED_SECONDS, measure_latency
    from onesdaug.bundle import Bundle

    opened = Bundle.open(bundle)
    settings = opened.settings(noise_map=noise_map, schedule_steps=schedule_steps)
    levels = noise or list(PUBLISHED_SECONDS)
    with progress_display() as progress:
        found = measure_latency(
            opened, settings, levels, target=backend, repeats=repeats, progress=progress
        )
    if as_json:
        show_json(asdict(found))
    else:
        _show(found)


def _show(found: Latency) -> None:
    show(
        f"The {found.recipe} recipe at {found.size} pixels, {found.precision} graphs, "
        f"{found.weights} weights, {found.noise_map} noise map.\n"
        f"On {found.backend} {found.backend_version} ({found.device}).\n"
    )
    headings = ["noise", "steps", "s/image", "p95", "runs", "peak MiB", "TFLOP"]
    rows = [
        [
            f"{row.noise:g}",
            str(row.steps),
            f"{row.seconds:.3f}",
            f"{row.p95:.3f}",
            str(row.repeats),
            f"{row.peak_mib:.0f}",
            f"{row.tflop:.3g}",
        ]
        for row in found.rows
    ]
    if found.published_setup:
        headings.append("published, RTX A5000")
        for cells, row in zip(rows, found.rows, strict=True):
            cells.append(f"{row.published_seconds or '-'}")
    show_table(headings, rows)
    apart = [f"load {found.load_seconds:.2f} s", f"warm-up {found.warmup_seconds:.2f} s"]
    apart += [f"upscaling from {n} pixels {s:.3f} s" for n, s in found.upscale_seconds.items()]
    show(f"\nNot in the table: {', '.join(apart)}.")
    if found.published_setup:
        show(f"Published: the paper's Table 5 ({found.published_setup}), not measured here.")
