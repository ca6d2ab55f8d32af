"""Fitting a head to all that is known of its classes, with its confidence and its threshold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, option
from onesdaug.fewshot import unknown
from onesdaug.fewshot.balance import Balance
from onesdaug.fewshot.confidence import balanced_margin, expected_margin, fit_scale
from onesdaug.fewshot.evidence.light_views import LightDoubt
from onesdaug.fewshot.evidence.unlabelled import class_shifts, shifted
from onesdaug.fewshot.examples import Examples
from onesdaug.fewshot.head_fit import HeadChoice, HeadFit
from onesdaug.fewshot.heads.auto import LEAST_HELD_OUT, AutoHead
from onesdaug.fewshot.heads.base import FittedHead, Head
from onesdaug.fewshot.heads.held_out import HeldOut, row_limit, rows_to_hold_out
from onesdaug.fewshot.heads.lda import LdaHead
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.fewshot.heads.ridge import RidgeHead
from onesdaug.fewshot.vectors import ranks_in_class, spread_out, unit


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted head, with its confidence and threshold, and what fitted them."""

    scorer: FittedHead
    without_views: FittedHead
    offsets: np.ndarray
    """What is added to each class's score, so that none gains by having more examples."""
    metric: unknown.ClassDistance | None
    directions: np.ndarray
    """(classes, width): each class's mean at length 1, from which `distance` is measured."""
    fit: HeadFit
    shifts: np.ndarray | None
    """(classes, width): how the unlabelled images moved each class."""
    doubt: LightDoubt | None


def fit_model(
    head: Head,
    settings: Settings,
    given: Examples,
    accept: float | None = None,
    stored: HeadFit | None = None,
    shifts: np.ndarray | None = None,
    *,
    as_published: bool = False,
) -> FittedModel:
    """Fit a head, with a threshold that accepts the share `accept` of known images, if given.

    With the `stored` fit of these examples and its `shifts`, nothing is chosen or measured again.
    `as_published` gives the head every example, near copies too, and lets it choose among them all.
    """
    if head.own_classes:
        given = _own_examples(head, given)
    taught, examples = given if as_published else given.distinct, given.independent

    def fit_to(some: Examples, chosen: Head) -> FittedHead:
        informed = chosen.with_names(some.names).with_light_views(some.light_views)
        return informed.fit(*head.condense(some.features, some.labels))

    choice, measured = stored and stored.choice, None
    if not stored and isinstance(head, AutoHead) and not as_published and examples is not taught:
        # Look-alikes would flatter the head that fits its examples most closely.
        choice = _choice(head, measured := fit_to(examples, head))
    scorer = fitted = fit_to(taught, _chosen(head, choice) if choice else head)
    if examples.unlabelled is not None:
        scorer, shifts = fit_with_unlabelled(fitted.head, taught, shifts)
    plain = scorer
    if taught.features.shape[1] > 1:
        plain = fitted.head.fit(*head.condense(taught.features[:, :1], taught.labels))
    metric, fit = examples.metric(head), stored
    offsets = np.zeros(examples.labels.max() + 1)
    if np.ptp(np.bincount(taught.labels)):
        offsets = Balance.of(fitted, taught.features, taught.labels).offsets
    if fit is None:
        values: dict[str, object] = {}
        if head.always_calibrated or settings.calibrate or examples.validation:
            measured = measured or (fitted if taught is examples else fit_to(examples, head))
            values = _confidence(measured, fitted, scorer, examples, metric)
        if metric:
            values |= _threshold(head, metric, examples, accept)
        pooled = 0 if examples.unlabelled is None else len(examples.unlabelled)
        values |= {"unlabelled": pooled, "moved": shifts is not None and bool(shifts.any())}
        values["light_views"] = list(given.light_views.kinds if given.light_views else ())
        fit = HeadFit.model_validate(values | {"choice": choice or _choice(head, fitted)})
    if metric and given.light_views and fit.novelty_limit is not None:
        limit = unknown.as_distance(fit.novelty_limit)
        metric = metric.in_other_light(given.light_views, given.labels, limit)
    directions = head.class_directions(taught.features, taught.labels)
    doubt = given.light_views.doubt(unit(given.features[:, 0])) if given.light_views else None
    return FittedModel(scorer, plain, offsets, metric, directions, fit, shifts, doubt)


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


def _own_examples(head: Head, given: Examples) -> Examples:
    """Return a trained head's class means, which stand for one example of each class."""
    if given.unlabelled is not None or given.validation:
        raise InputError(
            "An adapted head is not fitted to examples, so it takes no unlabelled or validation "
            f"images. Give {option('head', 'auto')}."
        )
    means = head.class_directions(given.features, given.labels)
    return Examples(means[:, None], np.arange(len(means)), references=given.references)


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


def _confidence(
    fitted: FittedHead,
    with_lookalikes: FittedHead,
    scorer: FittedHead,
    examples: Examples,
    metric: unknown.ClassDistance | None,
) -> dict[str, object]:
    """Start from the one-shot rule, and correct it by the examples and then by any validation.

    The examples are held out of `fitted`, which the unlabelled images have not moved: each example
    has a part in that move, so it could not be held out of `scorer`. `with_lookalikes` is the fit
    between the two, to every example.
    """
    features, labels, validation = examples.features, examples.labels, examples.validation
    sizes = np.bincount(labels)
    rows = np.flatnonzero(ranks_in_class(labels) < max(1, row_limit(labels) // len(sizes)))
    rows = rows[spread_out(len(rows), row_limit(labels))]
    margin = balanced_margin(fitted.logits(features[rows]), labels[rows])
    balance, values = Balance.of(fitted, features, labels), dict[str, object]()

    def corrected(scale: float, held: HeldOut, source: str) -> float:
        if not len(held.labels):
            return scale
        values.update(measured_on=source, images=len(held.labels), accuracy=held.accuracy)
        # Classes that were not measured keep their share of the estimate.
        share = len(np.unique(held.labels)) / len(sizes) if source == "examples" else 1
        found = float(fit_scale(held.scores, held.labels, scale))
        return scale * (found / scale) ** (share if found > scale else 1)

    scale = expected_margin(len(sizes), metric.between_classes() if metric else None) / margin
    scale = corrected(scale, balance.fair(fitted.held_out(features, labels)), "examples")
    if with_lookalikes is not fitted:  # More rows widen a logistic head's margins.
        scale *= margin / balanced_margin(with_lookalikes.logits(features[rows]), labels[rows])
    if examples.unlabelled is not None and len(examples.unlabelled):
        # Moving the classes into the pool widens every margin there, whether or not it is right.
        pool = examples.unlabelled[spread_out(len(examples.unlabelled), row_limit(labels)), None]
        before, after = (
            one.logits(pool).std(-1).mean() + 1e-12 for one in (with_lookalikes, scorer)
        )
        scale *= before / after
    if validation:
        rows = spread_out(len(validation.labels), 10 * row_limit(labels))
        scores = scorer.logits(validation.features[rows]) + balance.offsets
        scale = corrected(scale, HeldOut(validation.labels[rows], scores), "validation")
    return values | {"scale": scale}


def _threshold(
    head: Head, metric: unknown.ClassDistance, examples: Examples, accept: float | None
) -> dict[str, object]:
    """Fit the limit on novelty to any validation images, and else to held-out examples."""
    sizes, validation = np.bincount(examples.labels), examples.validation
    if validation:
        found = metric.measure(unit(head.merge(validation.features)))
        found, labels = found[found < unknown.BLANK], validation.labels
    else:
        rows = rows_to_hold_out(examples.labels)
        labels = examples.labels[rows]
        found = metric.held_out(unit(head.merge(examples.features[rows])), labels, sizes)
    if accept and len(found):
        limit, share = unknown.limit_accepting(found, accept)
        return {"novelty_limit": unknown.as_novelty(limit), "accept": share}
    unmeasured = 1 - len(np.unique(labels)) / len(sizes) if validation else np.mean(sizes == 1)
    spacing = float(metric.between_classes().mean())
    is_fixed = bool(examples.light_views and examples.light_views.is_fixed)
    limit = unknown.lenient_limit(found, spacing, len(sizes), float(unmeasured), is_fixed=is_fixed)
    return {"novelty_limit": unknown.as_novelty(limit)}
