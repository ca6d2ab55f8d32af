"""The result of a distillation, and whether it worked, as text and tables."""

from __future__ import annotations

from collections.abc import Iterator

from onesdaug.bundle.settings import Settings
from onesdaug.reports.pages import Table
from onesdaug.schema import Schema
from onesdaug.train.distill.plan import SMALL_POOL, DistillationPlan
from onesdaug.train.distill.teacher import ComparedRow

_LEAST_RISE = 1.0
"""The points of agreement that a student must gain to count as having learnt."""


class DistillationResult(Schema):
    """The JSON document of `onesdaug distill`, less its warnings. Agreements are in percent."""

    bundle: str
    target: str
    plan: DistillationPlan
    settings: Settings
    pool_images: int
    held_out_images: int
    agreement: float
    start_agreement: float
    tflop: float
    teacher_tflop: float
    validation: list[ComparedRow]
    """The plain encoder first, and the student last. Empty without validation images."""

    def warnings(self) -> list[str]:
        """Return the reasons to doubt the student, each with a remedy."""
        found, remedy = [], "Give a larger pool, of images like those that it will classify"
        remedy += "." if self.plan.into == "map" else ", more --epochs or another --rate."
        if self.validation:
            student = self.validation[-1]
            if student.gain <= student.gain_ci95:
                found.append(
                    "The student is no better than the encoder that it started from: "
                    f"{student.gain:+.2f} ± {student.gain_ci95:.2f} points. {remedy}"
                )
        elif self.agreement < self.start_agreement + _LEAST_RISE:
            found.append(
                f"The student is hardly closer to its teacher than when it started. {remedy}"
            )
        if self.pool_images + self.held_out_images < SMALL_POOL:
            found.append(
                f"With only {self.held_out_images} images held out, the agreement is rough, and so "
                f"small a pool teaches little. Give {SMALL_POOL} images or more."
            )
        return found


def page(found: DistillationResult) -> Iterator[str | Table]:
    """Lay out the agreement, the cost and any accuracies."""
    yield (
        f"The student learnt from {found.pool_images:,} images. On {found.held_out_images:,} "
        f"others, it tells the teacher's clusters apart from one example {found.agreement:.1f}% of "
        f"the time, and the plain encoder {found.start_agreement:.1f}%.\nA query costs "
        f"{found.tflop:.3g} TFLOP, and with the teacher {found.teacher_tflop:.3g}."
    )
    if not found.validation:
        yield "Agreement holds only for images like the pool's. --validation measures accuracy."
        return
    yield Table(
        ["", "accuracy", "gain", "TFLOP", "ms a query"],
        [
            [
                row.name,
                f"{row.accuracy:.2f} ± {row.ci95:.2f}",
                f"{row.gain:+.2f} ± {row.gain_ci95:.2f}" if number else "",
                *("" if cost is None else f"{cost:.3g}" for cost in (row.tflop, row.ms)),
            ]
            for number, row in enumerate(found.validation)
        ],
    )
    yield "In percent, with 95% intervals over the same episodes of the validation images."
