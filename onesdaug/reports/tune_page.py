"""The tuner's results as text and tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onesdaug.evaluation.tuning import Candidate, EncoderFigures, Tuning, frontier
from onesdaug.reports.pages import Table


def encoders_page(encoders: Sequence[EncoderFigures], budget_ms: float) -> Iterator[str | Table]:
    """Lay out each bundle's accuracy, time and size without views."""
    yield "Each bundle without views, on the same episodes:"
    over = f"over {budget_ms:g} ms"
    yield Table(
        ["bundle", "encoder", "accuracy", "ms a query", "MiB", ""],
        [
            [
                *(one.bundle, one.encoder, f"{one.accuracy:.2f}", f"{one.ms:.3g}"),
                *(f"{one.size_mib:.1f}", over * (one.ms > budget_ms)),
            ]
            for one in encoders
        ],
    )


def page(found: Tuning, *, several: bool) -> Iterator[str | Table]:
    """Lay out the search and its held-out check. With `several` bundles, rows name theirs."""

    def table(rows: list[tuple[str, Candidate]]) -> Table:
        return Table(
            ["", "ms a query", "accuracy", "augmented", "drift", "settings"],
            [[name, *figures(one), flags(one)] for name, one in rows],
        )

    def figures(one: Candidate) -> list[str]:
        drift = "" if one.drift is None else f"{one.drift:.3f}"
        return [f"{one.ms:.3g}", f"{one.accuracy:.2f}", f"{one.augmented:.0f}%", drift]

    def flags(one: Candidate) -> str:
        names = ["views", "noise", "steps", "guidance", "original_weight", "gate"]
        shown = names if one.settings.views else names[:1]
        words = [f"--{name.replace('_', '-')} {getattr(one.settings, name):g}" for name in shown]
        return " ".join([f"--bundle {one.bundle}"] * several + words)

    tried_views = any(one.settings.views for one in found.searched)
    if several or not tried_views:
        yield from encoders_page(found.encoders, found.budget_ms)
    if not tried_views:
        yield (
            f"{found.best.bundle} is the most accurate within {found.budget_ms:g} ms on "
            f"{found.device}. On {found.held_out_images} other images of {found.dataset} it scores "
            f"{found.best.accuracy:.2f}. No views were tried, since no bundle within the budget "
            "has a generator."
        )
        return
    yield (
        f"{len(found.searched)} settings on {found.search_images} images of {found.dataset}, timed "
        f"on {found.device}. The best at each cost follow. They were measured on the images used "
        "for the search, so they are optimistic:"
    )
    over = f"over {found.budget_ms:g} ms"
    yield table([(over * (one.ms > found.budget_ms), one) for one in frontier(found.searched)])
    yield f"On {found.held_out_images} images that the search did not see:"
    yield table([("plain", found.plain), ("default", found.default), ("best", found.best)])
    gain = f"{found.gain:+.2f} ± {found.gain_ci95:.2f} points"
    if not any(one.settings.views for one in found.searched if one.bundle == found.best.bundle):
        yield f"{found.best.bundle} has no generator, and is the most accurate within the budget."
    elif found.helps:
        yield (
            f"The best gains {gain} on no views, and {found.gain_on_default:+.2f} ± "
            f"{found.gain_on_default_ci95:.2f} on the default. The 95% intervals cover the choice "
            "of images."
        )
    else:
        yield (
            f"Augmentation does not measurably help on this data ({gain}), so none is recommended. "
            "More images narrow that 95% interval, and a larger budget allows more."
        )
