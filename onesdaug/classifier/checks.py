"""Checking the examples of an enrolment, so that the user knows which photo to take next."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.fewshot.balance import Balance
from onesdaug.fewshot.examples import Examples
from onesdaug.fewshot.heads.held_out import HeldOut
from onesdaug.fewshot.heads.ridge import RidgeHead, RidgeSystem
from onesdaug.fewshot.vectors import class_means, spread_out, unit
from onesdaug.inputs.images.light import KINDS

_CLEAR_MARGIN = 0.7
"""How far another class must outscore a held-out example's own, where the mean margin is 1."""
_RELIABLE = 65
"""The percentage of the other examples that must be right, or a wrong answer says little."""
_LEAST_TO_DOUBT = 3
"""The distinct examples that a class needs, for one of them to be the odd one out."""
ABOVE_CHANCE, _LEAST_TO_JUDGE = 0.3, 6
"""Classes are told apart from this share of the way from chance to 100%, on this many examples."""
_CONFUSED_SHARE = 0.3
_CLOSE = 0.2
"""Two classes are too close within this share of the usual cosine distance between two."""
_MOST_SCORES, _BLOCK = 10_000_000, 512
_ENOUGH = 5
"""The distinct examples of a class past which each further one adds little."""
_ENOUGH_ALONE = 20
"""The same for a single class, at which its limit can pass the usual share of its images."""
_GOOD_ACCURACY, _TRUSTED_NAMES = 90, 0.5
_NEEDS_PHOTOS = "Add photos of {}. Words alone can miss most of a class, and nothing would show it."


@dataclass(frozen=True)
class Doubt:
    """Something about the examples that the user should look at."""

    kind: Literal["same image", "not told apart", "looks like another class", "hard to tell apart"]
    classes: tuple[str, ...]
    example: str | None
    """The file name of the example that it is about, which is in the first class."""
    message: str


@dataclass(frozen=True)
class Review:
    """What the examples of an enrolment are worth."""

    distinct: dict[str, int]
    """How many of each class's examples are not near copies."""
    doubts: list[Doubt]
    """Those of each kind, the gravest first."""
    advice: list[str]


def review(enrolment: Enrolment) -> Review:
    """Check an enrolment's examples. They are judged by ridge, for any head."""
    doubts, settings = list(_in_two_classes(enrolment)), enrolment.header.settings
    classes, distinct = [n for n, c in enrolment.counts.items() if c], dict(enrolment.counts)
    if not classes:
        return Review(distinct, doubts, [])
    given = enrolment.named_examples(settings).numbered(classes, names=settings.names)
    distinct |= dict(zip(classes, np.bincount(given.distinct.labels).tolist(), strict=True))
    if len(classes) < 2:
        return Review(distinct, doubts, list(_advice_on_one_class(distinct)))

    head = RidgeHead(original_weight=settings.original_weight, penalty=1.0)
    features, labels = given.independent.features, given.independent.labels
    vectors, sizes = head.merge_support(features), np.bincount(labels)
    system = RidgeSystem(vectors, labels, given.names, None, _MOST_SCORES // len(classes))
    fitted = system.solve(head.with_names(given.names))
    held = Balance.of(fitted, features, labels).fair(fitted.held_out(features, labels))
    accuracy, chance = held.accuracy, 100 / len(classes)
    judged = len(held.labels) >= _LEAST_TO_JUDGE
    if judged and (accuracy or 0) < chance + ABOVE_CHANCE * (100 - chance):
        message = (
            "These classes are not being told apart: held-out examples are right little more often "
            f"than by chance, which is {chance:.0f}%. Do not rely on the answers."
        )
        doubts.append(Doubt("not told apart", tuple(classes), None, message))
    else:
        rows = np.unique(given.lookalikes, return_index=True)[1][system.held_rows]
        odd = np.zeros(len(held.labels), bool)
        for row in _mislabelled(held, sizes):
            odd[row] = True
            own, other = classes[held.labels[row]], classes[held.scores[row].argmax()]
            name = enrolment.header.examples[rows[row]].name
            message = (
                f"{own}/{name} looks like {other}. Check its label. If that is right, add another "
                "photo like it."
            )
            doubts.append(Doubt("looks like another class", (own, other), name, message))
        rest = HeldOut(held.labels[~odd], held.scores[~odd])
        pairs = _confused_pairs(rest, class_means(vectors, labels))
        for (a, b), reason in pairs.items():
            message = (
                f"{classes[a]} and {classes[b]} are hard to tell apart: {reason}. Add photos of "
                "both that show how they differ."
            )
            doubts.append(Doubt("hard to tell apart", (classes[a], classes[b]), None, message))
    trust = None if given.names is None else system.trust
    alike = [name for name, size in zip(classes, sizes, strict=True) if size == 1]
    said = [
        *advice(enrolment, distinct, accuracy, trust, alike),
        *_advice_on_light(enrolment, given),
    ]
    return Review(distinct, doubts, said)


def _mislabelled(held: HeldOut, sizes: np.ndarray) -> list[int]:
    """Return the held-out rows that clearly belong to another class, the clearest first."""
    margins = held.scores.max(-1) - held.scores[np.arange(len(held.labels)), held.labels]
    odd = (margins > _CLEAR_MARGIN) & (sizes[held.labels] >= _LEAST_TO_DOUBT)
    if (HeldOut(held.labels[~odd], held.scores[~odd]).accuracy or 0) < _RELIABLE:
        return []
    return sorted(np.flatnonzero(odd).tolist(), key=lambda row: -margins[row])


def _confused_pairs(held: HeldOut, means: np.ndarray) -> dict[tuple[int, ...], str]:
    """Return the pairs of classes that are hard to tell apart, each with the evidence."""
    tried = np.bincount(held.labels, minlength=len(means))
    answers = zip(held.labels.tolist(), held.scores.argmax(-1).tolist(), strict=True)
    mistaken = Counter(tuple(sorted(pair)) for pair in answers if pair[0] != pair[1])
    pairs = {}
    for pair, count in mistaken.most_common():
        if count >= max(2, _CONFUSED_SHARE * (both := tried[list(pair)].sum())):
            pairs[pair] = f"{count} of their {both} examples are taken for the other when held out"
    for pair in _close_pairs(means):
        if not tried[list(pair)].all():  # Leave-one-out has judged the others.
            pairs.setdefault(pair, "their examples are far more alike than those of other classes")
    return pairs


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


def advice(
    enrolment: Enrolment,
    distinct: Mapping[str, int],
    accuracy: float | None,
    trust: float | None,
    unmeasured: Sequence[str] = (),
) -> Iterator[str]:
    """Yield sentences on what to do next, the most useful first.

    `accuracy` is that of the held-out examples, and `trust` the weight that the names earned.
    The examples of each `unmeasured` class are too alike for any to be held out.
    """
    counts, weak = enrolment.counts, accuracy is None or accuracy < _GOOD_ACCURACY
    undescribed = counts.keys() - enrolment.header.descriptions.keys()
    if weak and undescribed and trust is not None and trust < _TRUSTED_NAMES:
        yield (
            "The class names tell the encoder little. Say what each class looks like, with "
            '--describe "CLASS=a few plain words". That often raises accuracy.'
        )
    if copied := [name for name, count in distinct.items() if count < min(counts[name], _ENOUGH)]:
        yield (
            f"Near copies count as one example, and there are some in {_listed(copied)}. "
            "Add pictures that differ more, such as those of other objects or other times."
        )
    if described := [name for name, count in counts.items() if not count]:
        yield _NEEDS_PHOTOS.format(_listed(described))
    few = sorted(
        (n for n, size in distinct.items() if 0 < size < _ENOUGH), key=distinct.__getitem__
    )
    if unmeasured and accuracy is not None:
        yield (
            f"The estimate of accuracy leaves out {_listed(unmeasured)}, where there is only one "
            "example, or all look alike. Photograph those next."
        )
    elif few:
        yield f"Photograph {_listed(few)} next. About {_ENOUGH} distinct examples a class do well."
    elif weak:
        yield (
            "Add more examples, taken close enough that what tells the classes apart fills the "
            "picture. If that does not help, merge the classes that are confused, or try a "
            "stronger encoder."
        )


def _advice_on_one_class(distinct: Mapping[str, int]) -> Iterator[str]:
    if described := [name for name, count in distinct.items() if not count]:
        yield _NEEDS_PHOTOS.format(_listed(described))
    if len(described) == len(distinct) - 1 and described:
        yield "To find whatever is unlike your photos, remove the classes that have none."
    elif not described:
        ((name, count),) = distinct.items()
        yield f"With one class, an image is {name} if it is like these examples, and else unknown."
        if count < _ENOUGH_ALONE:
            yield f"Give {_ENOUGH_ALONE} or more distinct examples, in each light that is normal."


def _advice_on_light(enrolment: Enrolment, given: Examples) -> Iterator[str]:
    header = enrolment.header
    if not header.settings.has_light_views:
        return
    used = given.light_views.kinds if given.light_views else KINDS
    if left_out := [kind for kind in KINDS if kind not in used]:
        yield (
            f"These light views are left out, since the classes show one scene and may differ in "
            f"just that way: {', '.join(left_out)}."
        )
    lit = {header.examples[enrolment.rows[id]].label for id in header.light_views}
    if unlit := [name for name, count in enrolment.counts.items() if count and name not in lit]:
        yield (
            f"There are no light views of {_listed(unlit)}. For better answers in other light, "
            "enrol those photos again."
        )


def _listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
