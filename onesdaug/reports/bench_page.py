"""The bench's results as text and tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from onesdaug.bench.latency import Latency, LatencyRow
from onesdaug.bench.rounds import SystemRecord
from onesdaug.bench.timing import OURS, STAGES
from onesdaug.bundle.caveats import describe_weights
from onesdaug.reports.pages import Table


def title(found: Latency) -> str:
    """Return the heading that says which recipe was timed, and on what device."""
    return (
        f"The {found.recipe} recipe at {found.size} pixels, {found.noise_map} noise map, "
        f"{found.upsampling} upsampling, {describe_weights(found.random_graphs)}.\n"
        f"{on_device(found.device, found.threads)}"
    )


def on_device(device: str, threads: int | None) -> str:
    """Return a sentence that names the device, and any limit on threads."""
    return f"On {device}{f', with threads limited to {threads}' if threads else ''}."


def page(found: Latency) -> Iterator[str | Table]:
    """Lay out the bench's results: the time for an image, the time in each stage, and notes."""
    peers = len(found.systems) > 1

    def table(columns: dict[str, Callable[[LatencyRow], str]]) -> Table:
        named: dict[str, Callable[[LatencyRow], str]] = {"noise": lambda row: f"{row.noise:g}"}
        if peers:
            named["system"] = lambda row: row.system + "*" * bool(found.systems[row.system].note)
        cells = named | columns
        return Table(list(cells), [[cell(row) for cell in cells.values()] for row in found.rows])

    times: dict[str, Callable[[LatencyRow], str]] = {
        "steps": lambda row: str(row.steps),
        "s/image": lambda row: figure(row.seconds),
        "p95": lambda row: figure(row.p95),
        "runs": lambda row: str(row.repeats),
        "ratio": lambda row: f"{row.ratio:.2f}",
        "peak MiB": lambda row: f"{row.peak_mib:.0f}",
        f"images/s, batch {found.batch_size}": lambda row: figure(row.images_per_second),
        "published, RTX A5000": lambda row: f"{row.published_seconds or '-'}",
    }
    work: dict[str, Callable[[LatencyRow], str]] = {stage: _stage(stage) for stage in STAGES}
    work |= {
        "TFLOP": lambda row: f"{row.tflop:.4g}",
        "TFLOP/s": lambda row: f"{row.tflop_per_second:.3g}",
        "difference": lambda row: "-" if row.difference is None else f"{row.difference:.1g}",
    }
    if not peers:
        del times["ratio"], work["difference"]
    if found.batch_size == 1:
        del times["images/s, batch 1"]
    if not found.published_setup:
        del times["published, RTX A5000"]

    yield title(found)
    yield table(times)
    yield "Seconds in each stage, and the work done:"
    yield table(work)
    yield from _notes(found)


def _stage(stage: str) -> Callable[[LatencyRow], str]:
    return lambda row: figure(row.stages[stage])


def figure(value: float | None) -> str:
    """Format a number to three significant digits, or one decimal from 10 up. None is a dash."""
    if value is None:
        return "-"
    return f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _notes(found: Latency) -> Iterator[str]:
    if len(found.systems) > 1:
        yield (
            f"Ratio: the row's seconds over {OURS}'s. Difference: of its picture from {OURS}'s, "
            f"past one grey level. Alternating rounds: {found.rounds}."
        )
    yield from system_notes(found.systems, found.failures)
    yield (
        f"Time outside the engines: {found.runtime_seconds * 1e3:.2f} ms an image, or "
        f"{found.runtime_seconds_with_encoder * 1e3:.2f} ms with the resize for the encoder."
    )
    for name, by_side in {OURS: found.upscale_seconds, **found.peer_upscale_seconds}.items():
        if sides := ", ".join(f"from {n} pixels {figure(s)} s" for n, s in by_side.items()):
            yield f"Upscaling in {name}, which the tables leave out: {sides}."
    if found.published_setup:
        yield f"Published: the paper's Table 5 ({found.published_setup}), not measured here."
    yield f"Host: {found.host}."


def system_notes(systems: Mapping[str, SystemRecord], failures: Iterable[str]) -> Iterator[str]:
    """Yield a line on each system's precision, start-up times and versions, or its failure."""
    for name, system in systems.items():
        libraries = {system.backend: system.version} | system.libraries
        yield (
            f"{name}{'*' * bool(system.note)}: {system.precision}; load {system.load_seconds:.1f} "
            f"s, warm-up {system.warmup_seconds:.1f} s; "
            f"{', '.join(f'{n} {v}' for n, v in libraries.items())}. {system.note or ''}"
        ).rstrip()
    for name in failures:
        yield f"{name}: failed, so it has no rows."
