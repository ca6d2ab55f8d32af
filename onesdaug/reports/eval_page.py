"""An evaluation's results as text and tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from onesdaug.bundle.caveats import describe_weights
from onesdaug.evaluation.accuracy import Accuracy, AccuracyRow, GainSplit
from onesdaug.evaluation.variants import Layout
from onesdaug.reports.pages import Table

_SPELLINGS = {"protonet": "ProtoNet", "feat": "FEAT", "lda": "LDA"}


def title(found: Accuracy) -> str:
    """Return the heading that describes the episodes, the head and the backend."""
    head = _SPELLINGS.get(found.head, found.head.capitalize())
    metric = f"{found.settings.metric} metric, " if found.settings.head == "prototype" else ""
    return (
        f"{found.way}-way {found.shot}-shot, {found.episodes:,} episodes of {found.images:,} "
        f"images in {found.dataset} (digest {found.data_digest}, seed {found.settings.seed}).\n"
        f"{head} head, {metric}"
        f"{describe_weights(found.random_graphs)}, on {found.backend} in {found.precision}."
    )


def grid_of(found: Accuracy) -> dict[int, list[AccuracyRow]]:
    """Group the rows by their number of support views, each group in order of query views."""
    counts = sorted({row.support_views for row in found.rows})
    return {n: [row for row in found.rows if row.support_views == n] for n in counts}


def terms(split: GainSplit) -> dict[str, tuple[float, float]]:
    """Return each term of the gain's split by name, as its mean and its interval's half-width."""
    return {
        "accuracy gap": (split.accuracy_gap, split.accuracy_gap_ci95),
        "diversity": (split.diversity, split.diversity_ci95),
        "change in risk": (split.risk_change, split.risk_change_ci95),
    }


def page(found: Accuracy, layout: Layout) -> Iterator[str | Table]:
    """Lay out the accuracies and gains as `layout` asks, and the gain's split if there is one."""

    def accuracy(row: AccuracyRow) -> str:
        return f"{row.accuracy:.2f} ± {row.ci95:.2f}"

    def gain(row: AccuracyRow) -> str:
        return "" if row is found.rows[0] else f"{row.gain:+.2f} ± {row.gain_ci95:.2f}"

    yield title(found)
    if layout == "grid":
        grid = grid_of(found)
        for name, cell in (("accuracy", accuracy), ("gain", gain)):
            yield Table(
                [name, *(f"query views {n}" for n in grid)],
                [[f"support views {n}", *map(cell, rows)] for n, rows in grid.items()],
            )
    else:
        columns: dict[str, Callable[[AccuracyRow], str]] = {
            "": lambda row: row.name,
            "views": lambda row: str(row.query_views),
            "queries augmented": lambda row: f"{row.augmented:.1f}",
            "accuracy": accuracy,
            "gain": gain,
            "over images": lambda row: gain(row) and f"± {row.gain_images_ci95:.2f}",
        }
        if layout != "gate" and found.settings.gate >= 1:
            del columns["queries augmented"]
        if not any(row.query_views or row.support_views for row in found.rows):
            del columns["views"]
        if len(found.rows) == 1:
            del columns["gain"], columns["over images"]
        yield Table(list(columns), [[cell(row) for cell in columns.values()] for row in found.rows])
    if found.chosen:
        counts = ", ".join(f"{name} in {count:,}" for name, count in found.chosen.items())
        yield f"The auto head's choices in the plain row, by episodes: {counts}."
    if split := found.split:
        yield (
            "A vote of the original and one view, on query-prototype pairs. The plain risk is "
            f"{split.plain_risk:.2f}, and lower is better:"
        )
        named = terms(split)
        yield Table(list(named), [[f"{mean:+.2f} ± {ci:.2f}" for mean, ci in named.values()]])
    of_gains = (
        " A gain is paired with the plain row, and its interval over images says how far it may "
        "carry to others."
    )
    yield "In percent, with 95% intervals over episodes." + of_gains * (len(found.rows) > 1)


def adaptation_page(found: dict[str, Any]) -> Iterator[str | Table]:
    """Lay out the comparison of adapted encoders with the frozen one."""
    yield (
        "{way}-way {shot}-shot, {episodes} episodes of {dataset}, with {pool_images:,} pool "
        "images, on {backend}."
    ).format(**found)
    yield Table(
        ["", "support views", "query views", "accuracy", "gain"],
        [
            [
                *(str(row[name]) for name in ("name", "support_views", "query_views")),
                f"{row['accuracy']:.2f} ± {row['ci95']:.2f}",
                f"{row['gain']:+.2f} ± {row['gain_ci95']:.2f}" if number else "",
            ]
            for number, row in enumerate(found["rows"])
        ],
    )
    yield "In percent, with 95% intervals over episodes. A gain is paired with the first row."
