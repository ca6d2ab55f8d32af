"""Checking the examples of an enrolment, so that the user knows which photo to take next."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.fewshot.heads.auto import default_penalty
from onesdaug.fewshot.heads.ridge import RidgeHead, RidgeSystem
from onesdaug.fewshot.vectors import class_means, spread_out, unit

_CLEAR_LEAD = 0.25
"""How far another class must lead a held-out example's own, where the usual lead is 1."""
_CONFUSED_SHARE = 0.3
_CLOSE = 0.2
"""Two classes are too close within this share of the usual cosine distance between two."""
_MOST_SCORES, _BLOCK = 10_000_000, 512


@dataclass(frozen=True)
class Doubt:
    """Something about the examples that the user should look at."""

    kind: Literal["same image", "looks like another class", "hard to tell apart"]
    classes: tuple[str, str]
    example: str | None
    """The file name of the example that it is about, which is in the first class."""
    message: str


def check_examples(enrolment: Enrolment) -> list[Doubt]:
    """Return the doubts of each kind, the gravest first. They are judged by ridge, for any head."""
    doubts = list(_in_two_classes(enrolment))
    classes, settings = (
        [n for n, count in enrolment.counts.items() if count],
        enrolment.header.settings,
    )
    if len(classes) < 2:
        return doubts
    examples = enrolment.named_examples(settings).numbered(classes, names=settings.names)
    labels, head = examples.labels, RidgeHead(original_weight=settings.original_weight)
    vectors = head.merge_support(examples.features)
    system = RidgeSystem(vectors, labels, examples.names, _MOST_SCORES // len(classes))
    held = system.solve(RidgeHead(penalty=default_penalty(labels))).left_out
    answers, tried = held.scores.argmax(-1), np.bincount(held.labels, minlength=len(classes))
    leads = held.scores.max(-1) - held.scores[np.arange(len(answers)), held.labels]

    mistaken = Counter(
        (min(pair), max(pair))
        for pair in zip(held.labels, answers, strict=True)
        if pair[0] != pair[1]
    )
    pairs = {
        (
            a,
            b,
        ): f"{count} of their {tried[a] + tried[b]} examples are taken for the other when held out"
        for (a, b), count in mistaken.most_common()
        if count >= max(2, _CONFUSED_SHARE * (tried[a] + tried[b]))
    }
    for a, b in _close_pairs(class_means(vectors, labels)):
        if not (tried[a] and tried[b]):  # Leave-one-out has judged the others.
            pairs.setdefault(
                (a, b), "their examples are far more alike than those of other classes"
            )

    for row in np.argsort(-leads)[: np.sum(leads > _CLEAR_LEAD)]:
        own, other = held.labels[row], answers[row]
        if (min(own, other), max(own, other)) not in pairs:
            name = enrolment.header.examples[system.held_rows[row]].name
            message = (
                f"{classes[own]}/{name} looks like {classes[other]}. Check its label. If that is "
                "right, add another photo like it."
            )
            doubts.append(
                Doubt("looks like another class", (classes[own], classes[other]), name, message)
            )
    for (a, b), reason in pairs.items():
        message = (
            f"{classes[a]} and {classes[b]} are hard to tell apart: {reason}. Add photos of both "
            "that show how they differ."
        )
        doubts.append(Doubt("hard to tell apart", (classes[a], classes[b]), None, message))
    return doubts


def _in_two_classes(enrolment: Enrolment) -> Iterator[Doubt]:
    labels: dict[str, str] = {}
    for entry in reversed(enrolment.header.examples):
        if (other := labels.setdefault(entry.id, entry.label)) != entry.label:
            message = f"{entry.label}/{entry.name} is also an example of {other}. Remove one."
            yield Doubt("same image", (entry.label, other), entry.name, message)


def _close_pairs(means: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of a class and its nearest that are unusually close, the closest first."""
    means, found = unit(means), {}
    some = means[spread_out(len(means), _BLOCK)]
    usual = np.median(1 - (some @ some.T)[np.triu_indices(len(some), 1)])
    for rows in np.array_split(np.arange(len(means)), math.ceil(len(means) / _BLOCK)):
        apart = 1 - means[rows] @ means.T
        apart[np.arange(len(rows)), rows] = np.inf
        for a, b, distance in zip(rows, apart.argmin(1), apart.min(1), strict=True):
            if distance < _CLOSE * usual:
                found[min(a, b), max(a, b)] = distance
    return sorted(found, key=found.__getitem__)
