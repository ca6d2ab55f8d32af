"""What comes of one adaptation: the model to export, and what it learned."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onesdaug.models.adapted import About, Adapted
from onesdaug.runtime.heads import class_means, softmax
from onesdaug.runtime.linear_heads import LinearHead
from onesdaug.train.adapt.adaptation import Adapter, Outcome
from onesdaug.train.adapt.batches import Support
from onesdaug.train.adapt.student import rows_of

_MEAN_OF = 20
_ROWS = 4096


def package(
    adapter: Adapter, outcome: Outcome, support: Support, classes: Sequence[str]
) -> Adapted:
    student, pool, pixels = outcome.student, adapter.pool, adapter.encoder.pixels
    features = adapter.features(support.pictures[:, 0], student.network)
    names = {"adapted": tuple(classes)}
    heads = {
        "adapted.rows": rows_of(student.head),
        "adapted.means": class_means(features, support.labels),
    }
    if student.pool_head is not None and pool.labels is not None:
        rank = np.arange(len(pool.labels)) - np.searchsorted(pool.labels, pool.labels)
        rows = np.flatnonzero(rank < _MEAN_OF)
        found = adapter.encode_files(
            [pool.paths[row] for row in rows], "averaging", student.network
        )
        names["pool"] = pool.classes
        heads["pool.rows"] = rows_of(student.pool_head)
        heads["pool.means"] = class_means(np.vstack([f for _, f in found]), pool.labels[rows])
    about = About(
        blueprint=adapter.encoder.blueprint,
        preprocessing=pixels.preprocessing,
        mean=tuple(pixels.mean),
        std=tuple(pixels.std),
        classes=names,
    )
    return Adapted(about, student.network, heads)


def highest(adapter: Adapter, outcome: Outcome, count: int) -> list[list[tuple[Path, float]]]:
    """For each class, the pool images to which the teacher gives it the most probability."""
    features, classes = adapter.pool_features, len(outcome.teacher)
    scores, rows = np.zeros((0, classes)), np.zeros((0, classes), int)
    for start in range(0, len(features), _ROWS):
        more = softmax(LinearHead().logits(features[start : start + _ROWS, None], outcome.teacher))
        scores = np.vstack([scores, more])
        rows = np.vstack([rows, start + np.indices(more.shape)[0]])
        best = np.argsort(-scores, 0, kind="stable")[:count]
        scores, rows = (np.take_along_axis(table, best, 0) for table in (scores, rows))
    return [
        [(adapter.pool.paths[row], float(score)) for row, score in zip(*one, strict=True)]
        for one in zip(rows.T, scores.T, strict=True)
    ]


def accuracies(
    adapter: Adapter, outcome: Outcome, paths: Sequence[Path], labels: np.ndarray
) -> list[float]:
    """Of the teacher and of the student, in percent."""
    student, found = outcome.student, []
    for network, rows in ((None, outcome.teacher), (student.network, rows_of(student.head))):
        batches = adapter.encode_files(paths, "classifying the queries", network)
        answers = [LinearHead().logits(part[:, None], rows).argmax(1) for _, part in batches]
        found.append(100 * float(np.mean(np.concatenate(answers) == labels)))
    return found
