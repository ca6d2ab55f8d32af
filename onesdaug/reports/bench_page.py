"""The bench's results as text and tables."""

from __future__ import annotations

from collections.abc import Iterator

from onesdaug.bench.latency import Latency, LatencyRow
from onesdaug.bench.timing import OURS
from onesdaug.bundle.caveats import describe_weights
from onesdaug.reports.pages import Table


def title(found: Latency) -> str:
    """Return the heading that says what was timed, and on what device."""
    timed = f"{found.encoder} at {found.size} pixels"
    if found.generates:
        timed = (
            f"The {found.recipe} recipe at {found.size} pixels, {found.noise_map} noise map, "
            f"{found.upsampling} upsampling"
        )
    threads = f", with threads limited to {found.threads}" if found.threads else ""
    return f"{timed}, {describe_weights(found.random_graphs)}.\nOn {found.device}{threads}."


def page(found: Latency) -> Iterator[str | Table]:
    """Lay out the bench's results: the time for an image, the time in each stage, and notes."""
    yield title(found)
    yield _table([_names(found, row) | _times(found, row) for row in found.rows])
    if found.generates:
        yield "Seconds in each stage, and the work done:"
        yield _table([_names(found, row) | _work(row) for row in found.rows])
    yield from _notes(found)


def _table(rows: list[dict[str, str]]) -> Table:
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def _names(found: Latency, row: LatencyRow) -> dict[str, str]:
    system = {"system": row.system + "*" * bool(found.systems[row.system].note)}
    if not found.generates:
        return system | {"precision": row.precision}
    return {"noise": f"{row.noise:g}"} | (system if len(found.systems) > 1 else {})


def _times(found: Latency, row: LatencyRow) -> dict[str, str]:
    unit, scale = ("s", 1) if found.generates else ("ms", 1e3)
    cells = {"steps": str(row.steps)} if found.generates else {}
    cells[f"{unit}/image"] = _figure(scale * row.seconds)
    cells["p95"] = _figure(scale * row.p95)
    cells["runs"] = str(row.repeats)
    cells["peak MiB"] = f"{row.peak_mib:.0f}"
    if found.batch_size > 1:
        cells[f"images/s, batch {found.batch_size}"] = _figure(row.images_per_second)
    if len(found.systems) > 1:
        cells["ratio"] = f"{row.ratio:.2f}"
        cells["difference"] = "-" if row.difference is None else f"{row.difference:.1g}"
    if found.published_setup:
        cells["published, RTX A5000"] = f"{row.published_seconds or '-'}"
    return cells


def _work(row: LatencyRow) -> dict[str, str]:
    cells = {stage: _figure(seconds) for stage, seconds in row.stages.items()}
    return cells | {"TFLOP": f"{row.tflop:.4g}", "TFLOP/s": f"{row.tflop_per_second:.3g}"}


def _figure(value: float | None) -> str:
    """Format a number to three significant digits, or one decimal from 10 up. None is a dash."""
    if value is None:
        return "-"
    return f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _notes(found: Latency) -> Iterator[str]:
    if len(found.systems) > 1:
        output = "picture, past one grey level," if found.generates else "features"
        yield (
            f"Ratio: the row's time over {OURS}'s. Difference: of its {output} from {OURS}'s. "
            f"Alternating rounds: {found.rounds}."
        )
    for name, system in found.systems.items():
        libraries = {system.backend: system.version} | system.libraries
        yield (
            f"{name}{'*' * bool(system.note)}: {system.precision}; load {system.load_seconds:.1f} "
            f"s, warm-up {system.warmup_seconds:.1f} s; "
            f"{', '.join(f'{n} {v}' for n, v in libraries.items())}. {system.note or ''}"
        ).rstrip()
    for name in found.failures:
        yield f"{name}: failed, so it has no rows."
    if found.read_seconds is not None:
        yield (
            f"Decoding and resizing a small photo takes {found.read_seconds * 1e3:.1f} ms, which "
            "the table leaves out."
        )
    if found.runtime_seconds is not None and found.runtime_seconds_with_encoder is not None:
        yield (
            f"Time outside the engines: {found.runtime_seconds * 1e3:.2f} ms an image, or "
            f"{found.runtime_seconds_with_encoder * 1e3:.2f} ms with the resize for the encoder."
        )
    for name, by_side in {OURS: found.upscale_seconds, **found.peer_upscale_seconds}.items():
        if sides := ", ".join(f"from {n} pixels {_figure(s)} s" for n, s in by_side.items()):
            yield f"Upscaling in {name}, which the tables leave out: {sides}."
    if found.published_setup:
        yield f"Published: the paper's Table 5 ({found.published_setup}), not measured here."
    yield f"Host: {found.host}."
