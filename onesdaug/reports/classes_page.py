"""The figures of `eval --classes` as text and tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onesdaug.evaluation.fixed_set import SetFigures
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.reports.pages import Table

_SHOWN_CONFUSIONS = 10


def summary(figures: SetFigures, about: Mapping[str, object], fit: HeadFit) -> list[str]:
    """Return the main figures as sentences."""
    lines = [
        "{classes} on {dataset}, on {backend} in {precision}.".format(**about),
        *fit.sentences(),
    ]
    if figures.interval and len(figures.per_class) > 1:
        low, high = figures.interval
        lines += [
            f"Accuracy: {figures.accuracy:.1f}% of {figures.images:,} images, with a 95% interval "
            f"of {low:.1f} to {high:.1f}.",
            f"Calibration error: {figures.calibration_error:.1f} points between the scores and the "
            "share that is right." + " Enrol with --calibrate to fit them." * (not fit.scale),
        ]
    unknown = figures.unknown
    if unknown.accepted is not None:
        right = unknown.accuracy_when_accepted
        can_err = right is not None and len(figures.per_class) > 1
        lines.append(
            f"The threshold accepts {unknown.accepted:.1f}% of the images of enrolled classes"
            + (f", and {right:.1f}% of the accepted are right." if can_err else ".")
        )
    if unknown.strangers:
        refused = unknown.strangers_refused
        lines.append(
            f"{unknown.strangers:,} images are of classes that are not enrolled. "
            + (
                "The threshold is off, so none is refused."
                if refused is None
                else f"The threshold refuses {refused:.1f}% of them."
            )
        )
    if unknown.auroc is not None:
        lines.append(
            f"Their {unknown.score} tells them apart with an AUROC of {unknown.auroc:.3f}."
        )
    return lines


def tables(figures: SetFigures) -> dict[str, Table]:
    """Return each table that has rows, by its heading."""
    tested = [(name, one) for name, one in figures.per_class.items() if one.images]
    found = {
        "Recall of each class, the worst first": Table(
            ["class", "images", "recall"],
            [
                [name, f"{one.images:,}", f"{one.recall:.1f}"]
                for name, one in sorted(tested, key=lambda pair: pair[1].recall or 0)
            ],
        ),
        "The most frequent confusions": Table(
            ["true class", "taken for", "images"],
            [
                [c.true_label, c.label, f"{c.count:,}"]
                for c in figures.confusions[:_SHOWN_CONFUSIONS]
            ],
        ),
        "Accuracy against the share answered": Table(
            ["least score", "answered", "accuracy"],
            [
                [f"{one.least_score:.4g}", f"{one.answered:.1f}", f"{one.accuracy:.1f}"]
                for one in figures.coverage
            ],
        ),
    }
    if len(figures.per_class) == 1:  # It is the best class for every image.
        found.clear()
    found["Misses against false alarms"] = Table(
        [f"limit on {figures.unknown.score}", "false alarms", "misses"],
        [
            [f"{one.limit:.3f}", f"{one.false_alarms:.1f}", f"{one.misses:.1f}"]
            for one in figures.unknown.trade_offs
        ],
    )
    return {heading: table for heading, table in found.items() if table.rows}


def page(figures: SetFigures, about: Mapping[str, object], fit: HeadFit) -> Iterator[str | Table]:
    """Lay out the tables, and then the main figures, where a terminal leaves them in sight."""
    for heading, table in tables(figures).items():
        yield from (f"{heading}:", table)
    yield "\n".join(summary(figures, about, fit))
