"""The results of one fine-tuning: the model to export, and reports on what it learned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onesdaug.fewshot.vectors import best_over_second, class_means, ranks_in_class, softmax
from onesdaug.models.encoders.adapted import AdaptedEncoder
from onesdaug.train.adapt.batches import Support
from onesdaug.train.adapt.fine_tuner import FineTuned, FineTuner, rows_of
from onesdaug.train.adapt.plan import LEAST_HELD_OUT, AdaptationPlan

_MEAN_OF = 20
_ROWS = 4096
ENOUGH_QUERIES = 20
"""With fewer labelled queries than this, some of the pool is held out to judge by."""
LEAST_AGREEMENT = 85.0


def agreement(teacher: np.ndarray, student: np.ndarray) -> float:
    """Return how often the student gives the teacher's class, in percent, from their logits.

    It counts the surer half of the images that the teacher gives to each class, since a pool has
    images of no class. Every class weighs the same, so always giving one scores as chance.
    """
    theirs, margins = teacher.argmax(-1), best_over_second(teacher)
    same = student.argmax(-1) == theirs
    members = [theirs == label for label in np.unique(theirs)]
    shares = [same[own & (margins >= np.median(margins[own]))].mean() for own in members]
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


def package(
    tuner: FineTuner, tuned: FineTuned, support: Support, classes: Sequence[str]
) -> AdaptedEncoder:
    """Collect the fine-tuned network, its heads and its class means as an encoder to be saved."""
    student, pool = tuned.student, tuner.pool
    features = tuner.features(support.pictures[:, 0], student.network)
    names = {"adapted": tuple(classes)}
    heads = {
        "adapted.rows": rows_of(student.head),
        "adapted.means": class_means(features, support.labels),
    }
    if student.pool_head is not None and pool.labels is not None:
        rows = np.flatnonzero(ranks_in_class(pool.labels) < _MEAN_OF)
        found = tuner.encode_files([pool.paths[row] for row in rows], "averaging", student.network)
        names["pool"] = pool.classes
        heads["pool.rows"] = rows_of(student.pool_head)
        heads["pool.means"] = class_means(np.vstack([f for _, f in found]), pool.labels[rows])
    return AdaptedEncoder.of(replace(tuner.encoder, network=student.network), heads, names)


def package_frozen(
    tuner: FineTuner, tuned: FineTuned, support: Support, classes: Sequence[str]
) -> AdaptedEncoder:
    """Collect the frozen encoder and the teacher, which stand in for a student that did harm."""
    means = class_means(tuner.features(support.pictures[:, 0]), support.labels)
    heads = {"adapted.rows": tuned.teacher.rows, "adapted.means": means}
    return AdaptedEncoder.of(tuner.encoder, heads, {"adapted": tuple(classes)})


def highest(tuner: FineTuner, tuned: FineTuned, count: int) -> list[list[tuple[Path, float]]]:
    """Return each class's `count` most probable pool images by the teacher, with probabilities."""
    features, classes = tuner.pool_features, len(tuned.teacher.rows)
    scores, rows = np.zeros((0, classes)), np.zeros((0, classes), int)
    for start in range(0, len(features), _ROWS):
        more = softmax(tuned.teacher.logits(features[start : start + _ROWS, None]))
        scores = np.vstack([scores, more])
        rows = np.vstack([rows, start + np.indices(more.shape)[0]])
        best = np.argsort(-scores, 0, kind="stable")[:count]
        scores, rows = (np.take_along_axis(table, best, 0) for table in (scores, rows))
    return [
        [(tuner.pool.paths[row], float(score)) for row, score in zip(*one, strict=True)]
        for one in zip(rows.T, scores.T, strict=True)
    ]


def judge(
    tuner: FineTuner,
    tuned: FineTuned,
    support: Support,
    queries: Sequence[tuple[Path, int]],
    held_out: Sequence[Path],
) -> Verdict:
    """Compare student and teacher on their examples, labelled queries and held-out pool images."""
    models = ((None, tuned.teacher), (tuned.student.network, tuned.head))

    def logits(paths: Sequence[Path], activity: str) -> Iterator[np.ndarray]:
        for network, head in models:
            batches = tuner.encode_files(paths, activity, network)
            yield head.logits(np.concatenate([part for _, part in batches])[:, None])

    before = after = agreed = None
    if queries:
        paths, truth = zip(*queries, strict=True)
        answers = logits(paths, "classifying the queries")
        before, after = (100 * float(np.mean(one.argmax(-1) == truth)) for one in answers)
    if held_out:
        agreed = agreement(*logits(held_out, "comparing with the teacher"))
    on_examples = [
        head.accuracy(tuner.features(support.pictures[:, :1], network), support.labels)
        for network, head in models
    ]
    return Verdict(len(queries), before, after, len(held_out), agreed, *on_examples)
