"""Judging whether fine-tuning did harm, with labelled queries or without."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.fewshot.vectors import best_over_second
from onesdaug.train.adapt.plan import LEAST_HELD_OUT, AdaptationPlan

ENOUGH_QUERIES = 20
"""With fewer labelled queries than this, some of the pool is held out to judge by."""
LEAST_AGREEMENT = 85.0


def agreement(teacher: np.ndarray, student: np.ndarray) -> float:
    """Return how often the student gives the teacher's class, in percent, from their logits.

    It counts the surer half of the images that the teacher gives to each class, since a pool has
    images of no class. Every class weighs the same, so always giving one scores as chance.
    """
    theirs, leads = teacher.argmax(-1), best_over_second(teacher)
    same = student.argmax(-1) == theirs
    members = [theirs == label for label in np.unique(theirs)]
    shares = [same[own & (leads >= np.median(leads[own]))].mean() for own in members]
    return 100 * float(np.mean(shares))


@dataclass(frozen=True)
class Verdict:
    """How the student compares with its teacher, which is the frozen encoder. All is in percent."""

    queries: int
    frozen_accuracy: float | None
    accuracy: float | None
    """Both accuracies are None if no query has a label."""
    held_out_images: int
    agreement: float | None
    """On the held-out pool images, or None if they are too few."""
    frozen_on_examples: float
    on_examples: float

    def warning(self, plan: AdaptationPlan) -> str | None:
        """Return a warning with its remedy, if the student is worse or cannot be judged."""
        if self.harm:
            remedies = [
                *["--head-start teacher"] * (plan.head_start != "teacher"),
                *["--batch-norm frozen"] * (plan.batch_norm != "frozen"),
                f"--rate {plan.rate / 10:g}",
            ]
            return (
                f"{self.harm} So the bundle holds the frozen encoder with a logistic head"
                f"{', and no pool head' * plan.keep_pool}. Adapt again with {' '.join(remedies)}, "
                "or use the pool with `onesdaug enroll --head auto --unlabelled DIR`."
            )
        if self.agreement is None and self.queries < ENOUGH_QUERIES:
            return (
                "Adapting can make an encoder worse, and there was too little to judge this by. "
                f"Give {ENOUGH_QUERIES} labelled queries in an episode file or a pool of "
                f"{5 * LEAST_HELD_OUT} images, or test it with `onesdaug eval DATA --classes`."
            )
        return None

    @property
    def harm(self) -> str | None:
        """A sentence on how the student fails its check, or None if it passes."""
        if (self.accuracy or 0) < (self.frozen_accuracy or 0):
            return (
                f"Adapting made the classifier worse on the {self.queries} labelled queries: "
                f"{self.accuracy:.1f}% against {self.frozen_accuracy:.1f}% frozen."
            )
        if self.queries >= ENOUGH_QUERIES:
            return None
        if self.agreement is not None and self.agreement < LEAST_AGREEMENT:
            return (
                "Adapting may have made the classifier worse: it agrees with the frozen "
                f"encoder on only {self.agreement:.0f}% of the clearest held-out pool images."
            )
        if self.on_examples < self.frozen_on_examples:
            return (
                "Adapting has probably made the classifier worse: it gets only "
                f"{self.on_examples:.0f}% of its own examples right."
            )
        return None
