"""The tuner's results as text and tables."""

from __future__ import annotations

from collections.abc import Iterator

from onesdaug.evaluation.tuning import Candidate, Tuning, frontier
from onesdaug.reports.pages import Table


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
    if found.helps:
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
