"""Fitting a head to all that is known of its classes, with its confidence and its threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, for_caller, option
from onesdaug.fewshot.confidence import estimated_lead, fit_scale, lead
from onesdaug.fewshot.head_fit import HeadChoice, HeadFit
from onesdaug.fewshot.heads.auto import LEAST_HELD_OUT, AutoHead, default_penalty
from onesdaug.fewshot.heads.base import FittedHead, Head
from onesdaug.fewshot.heads.held_out import HeldOut, row_limit
from onesdaug.fewshot.heads.lda import LdaHead
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.fewshot.heads.ridge import FittedRidge, RidgeHead
from onesdaug.fewshot.unlabelled import class_shifts, shifted
from onesdaug.fewshot.vectors import spread_out

_ONE_SIDED = 1.645


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled features, and whatever else is known of their classes."""

    features: np.ndarray
    """(images, 1 + views, width)."""
    labels: np.ndarray
    """Each image's class, numbered from 0."""
    names: np.ndarray | None = None
    """(classes, width): the vectors of the classes' names."""
    unlabelled: np.ndarray | None = None
    validation: Examples | None = None


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted head, with its confidence and threshold, and what fitted them."""

    scorer: FittedHead
    without_views: FittedHead
    detector: FittedRidge | None
    """It measures novelty. `prototype` and `logistic` have one only for a fitted threshold."""
    directions: np.ndarray
    """(classes, width): each class's mean at length 1, from which `distance` is measured."""
    fit: HeadFit
    shifts: np.ndarray | None
    """(classes, width): how the unlabelled images moved each class."""


def fit_model(
    head: Head,
    settings: Settings,
    examples: Examples,
    accept: float | None = None,
    stored: HeadFit | None = None,
    shifts: np.ndarray | None = None,
) -> FittedModel:
    """Fit a head, with a threshold that accepts the share `accept` of known images, if given.

    With the `stored` fit of these examples and its `shifts`, nothing is chosen or measured again.
    """
    features, labels = examples.features, examples.labels
    calibrated = head.always_calibrated or settings.calibrate or examples.validation is not None
    if head.own_classes and (calibrated or accept or examples.unlabelled is not None):
        raise InputError(
            "An adapted head is not fitted to examples, so it takes no unlabelled or validation "
            f"images and no fitted confidence or threshold. Give {option('head', 'auto')}."
        )
    chosen = _chosen(head, stored.choice) if stored and stored.choice else head
    condensed, numbered = head.condense(features, labels)
    fitted = chosen.with_names(examples.names).fit(condensed, numbered)
    directions = head.class_directions(condensed, numbered)
    detector = fitted if isinstance(fitted, FittedRidge) else None
    if not detector and (accept or head.always_calibrated):
        ridge = RidgeHead(penalty=default_penalty(labels), original_weight=head.original_weight)
        ridge = ridge.with_names(examples.names if head.uses_names else None)
        detector = ridge.fit_merged(ridge.merge_support(features), labels)

    scorer = fitted
    if examples.unlabelled is not None:
        scorer, shifts = fit_with_unlabelled(fitted.head, examples, shifts)
    plain = fitted.head.fit(condensed[:, :1], numbered) if features.shape[1] > 1 else scorer
    if stored:
        return FittedModel(scorer, plain, detector, directions, stored, shifts)

    values: dict[str, object] = {
        "choice": _choice(head, fitted),
        "unlabelled": 0 if examples.unlabelled is None else len(examples.unlabelled),
    }
    if accept and detector:
        values |= _threshold(detector, examples.validation, accept)
    if calibrated:
        values |= _confidence(fitted, scorer, examples)
    return FittedModel(scorer, plain, detector, directions, HeadFit.model_validate(values), shifts)


def fit_with_unlabelled(
    head: Head, examples: Examples, shifts: np.ndarray | None = None
) -> tuple[FittedHead, np.ndarray]:
    """Fit a head to examples that the unlabelled images have moved, and return each class's shift.

    The shifts depend only on the original images, so earlier ones can be given.
    """
    features, labels = examples.features, examples.labels
    if shifts is None:
        assert examples.unlabelled is not None
        shifts = class_shifts(features[:, 0], labels, examples.unlabelled)
    return head.fit(*head.condense(shifted(features, shifts[labels]), labels)), shifts


def _chosen(head: Head, choice: HeadChoice) -> Head:
    weight = head.original_weight
    if choice.head == "lda":
        return LdaHead(shrinkage=min(choice.strength, 1), original_weight=weight)
    return RidgeHead(
        penalty=choice.strength, name_weight=choice.name_weight, original_weight=weight
    )


def _choice(asked: Head, fitted: FittedHead) -> HeadChoice | None:
    if not (isinstance(asked, AutoHead) and isinstance(fitted, FittedInClosedForm)):
        return fitted.head.choice("settings")
    compared = len(fitted.left_out.labels) >= LEAST_HELD_OUT
    return fitted.head.choice("leave-one-out" if compared else "rule")


def _confidence(fitted: FittedHead, scorer: FittedHead, examples: Examples) -> dict[str, object]:
    """Start from the one-shot rule, and correct it by the examples and then by any validation.

    The examples are held out of `fitted`, which the unlabelled images have not moved: each example
    has a part in that move, so it could not be held out of `scorer`.
    """
    features, labels, validation = examples.features, examples.labels, examples.validation
    rows = spread_out(len(labels), row_limit(labels))
    scale = estimated_lead(labels.max() + 1) / lead(fitted.logits(features[rows]), labels[rows])
    measures = {"examples": fitted.held_out(features, labels)}
    if validation:
        rows = spread_out(len(validation.labels), 10 * row_limit(labels))
        scores = scorer.logits(validation.features[rows])
        measures["validation"] = HeldOut(validation.labels[rows], scores)
    values: dict[str, object] = {}
    for source, held in measures.items():
        if len(held.labels):
            scale = float(fit_scale(held.scores, held.labels, scale))
            values = {"measured_on": source, "images": len(held.labels), "accuracy": held.accuracy}
    return values | {"scale": scale}


def _threshold(
    detector: FittedRidge, validation: Examples | None, accept: float
) -> dict[str, object]:
    """Take a limit that, with 95% confidence, a share `accept` of images like these are within."""
    found: Sequence[float] | np.ndarray = detector.left_out_novelty
    if validation:
        found = detector.novelty(detector.head.merge_queries(validation.features))
    if not len(found):
        photos = for_caller("--validation DATA", "validation=(X, y)")
        raise InputError(
            "The threshold `auto` is fitted on images that are held out, and no class has two "
            f"different examples. Add a second photo of the classes, give {photos}, or give the "
            "threshold as a distance."
        )
    expected = accept * len(found)
    rank = min(math.ceil(expected + _ONE_SIDED * math.sqrt(expected * (1 - accept))), len(found))
    return {
        "accept": min(accept, rank / (len(found) + 1)),  # A few images cannot promise more.
        "novelty_limit": float(np.sort(found)[rank - 1]),
        "measured_on": "validation" if validation else "examples",
        "images": len(found),
    }
