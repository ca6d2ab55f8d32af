"""The bench's results for a bundle with no generator, as text and a table."""

from __future__ import annotations

from collections.abc import Iterator

from onesdaug.bench.encoder_latency import EncoderLatency, EncoderRow
from onesdaug.bench.timing import OURS
from onesdaug.bundle.caveats import describe_weights
from onesdaug.reports.bench_page import figure, on_device, system_notes
from onesdaug.reports.pages import Table


def title(found: EncoderLatency) -> str:
    """Return the heading that says which encoder was timed, and on what device."""
    return (
        f"{found.encoder} at {found.size} pixels, {describe_weights(found.random_graphs)}.\n"
        f"{on_device(found.device, found.threads)}"
    )


def page(found: EncoderLatency) -> Iterator[str | Table]:
    """Lay out the encoder's timings, with a row for each system, and notes."""

    def cells(row: EncoderRow) -> dict[str, str]:
        own = {
            "system": row.system,
            "precision": row.precision,
            "ms/image": figure(1e3 * row.seconds),
            "p95": figure(1e3 * row.p95),
            "runs": str(row.repeats),
            f"images/s, batch {found.batch_size}": figure(row.images_per_second),
            "peak MiB": f"{row.peak_mib:.0f}",
        }
        difference = "-" if row.difference is None else f"{row.difference:.1g}"
        return own | ({"ratio": f"{row.ratio:.2f}", "difference": difference} if peers else {})

    peers = len(found.rows) > 1
    rows = [cells(row) for row in found.rows]
    yield title(found)
    yield Table(list(rows[0]), [list(row.values()) for row in rows])
    if peers:
        yield (
            f"Ratio: the row's time over {OURS}'s. Difference: of its features from {OURS}'s. "
            f"Alternating rounds: {found.rounds}."
        )
    yield from system_notes(found.systems, found.failures)
    yield (
        f"Decoding and resizing a small photo takes {found.read_seconds * 1e3:.1f} ms, which the "
        "table leaves out."
    )
    yield f"Host: {found.host}."
