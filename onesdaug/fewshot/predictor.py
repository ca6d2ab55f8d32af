"""A head that has been fitted to its examples, which turns features into results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, for_caller
from onesdaug.fewshot.evidence.names import NamesAlone
from onesdaug.fewshot.examples import NamedExamples
from onesdaug.fewshot.fitting import FittedModel, fit_model
from onesdaug.fewshot.formulas import ClassifierFormula
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.one_class import fit_one_class
from onesdaug.fewshot.result import UNKNOWN, Result
from onesdaug.fewshot.unknown import ONLY_BLANKS, ClassDistance, Threshold, as_distance, as_novelty
from onesdaug.fewshot.vectors import best_over_second, gated, members_of, softmax, spread_out, unit

_BLOCK = 256
"""The most images to score at once, so that they stay in the processor's cache."""


@dataclass(frozen=True)
class Answers:
    """The answers for many images, as arrays of (images,)."""

    best: np.ndarray
    """The number of the best class."""
    confidences: np.ndarray
    unknown: np.ndarray
    doubts: np.ndarray
    """From 0 for a certain answer to 1 for a tie or an unknown image."""


class Predictor:
    """Scores features with a head and its examples. It is immutable, so threads may share it."""

    def __init__(self, head: Head, settings: Settings, support: NamedExamples) -> None:
        head.check_installed()
        self.settings = settings
        self.classes = head.classes_for(support.classes or support.labels)
        if len(self.classes) < 2 and not len(support.labels):
            raise InputError(
                "Classifying needs examples of a class, and there are none. Enrol some."
            )
        self._head, self._support = head, support
        taught = {*support.labels, *head.own_classes}
        self._with_photos = [name for name in self.classes if name in taught]
        examples = support.numbered(self._with_photos, names=settings.names)
        self._names_alone = self._classes_without_photos()
        self._model: FittedModel | None = None
        self._novelty: ClassDistance | None
        fit = HeadFit()
        if len(self.classes) == 1:
            self._novelty, fit = fit_one_class(head, examples, support.accept, support.fit)
        elif len(self._with_photos) < 2:
            self._novelty = examples.metric(head)
        else:
            given = support.accept, support.fit, support.shifts
            self._model = fit_model(
                head, settings, examples, *given, as_published=support.as_published
            )
            self._novelty, fit = self._model.metric, self._model.fit
        counted: dict[str, float] = {"without_photos": len(self.classes) - len(self._with_photos)}
        if self._names_alone:  # A class with no photo may look like anything.
            counted["novelty_limit"] = as_novelty(ONLY_BLANKS)
        self.fit = fit.model_copy(update=counted)
        """What was chosen and measured in fitting."""
        directions = [support.names[name] for name in self.classes if name not in taught]
        if self._model:
            directions += list(self._model.directions)
        elif taught:
            directions += list(head.class_directions(examples.features, examples.labels))
        self._distance = ClassDistance.cosine(np.array(directions))

    @property
    def shifts(self) -> np.ndarray | None:
        """(classes, width): how the unlabelled images moved each class, if there are any."""
        return self._model.shifts if self._model else None

    def formula(self) -> ClassifierFormula:
        """Return, as arrays, how it answers for an image that has no views."""
        scores = None
        if model := self._model:
            scores = model.scorer.formula()
            scores = replace(scores, bias=scores.bias + model.offsets)
        names = self._names_alone.formula() if self._names_alone else None
        return ClassifierFormula(scores, self.fit.scale or 1, names, model.doubt if model else None)

    def boundary(self, threshold: Threshold) -> tuple[ClassDistance, float] | None:
        """Return what a threshold measures, and the limit past which an image is unknown."""
        if not isinstance(threshold, str):
            if self._names_alone:
                raise self._needs_photos("A distance as the threshold")
            return self._distance, threshold
        if threshold == "off" or not self._novelty or self.fit.novelty_limit is None:
            return None
        return self._novelty, as_distance(self.fit.novelty_limit)

    def wants_views(self, originals: np.ndarray) -> np.ndarray:
        """Return which queries the gate gives views, from features of (queries, 1, width)."""
        return gated(self._margins(originals), self.settings.gate)

    def answers(self, features: np.ndarray, threshold: Threshold) -> Answers:
        """Return the gist of `results` for (images, 1 + views, width), far more quickly."""
        boundary, parts = self.boundary(threshold), []
        for some in np.array_split(features, len(features) // _BLOCK + 1):
            scores, unknown = softmax(self._logits(some)), np.zeros(len(some), bool)
            if boundary:
                unknown = boundary[0].measure(unit(self._head.merge(some))) > boundary[1]
            doubts = np.where(unknown, 1, 1 - best_over_second(scores))
            parts.append((scores.argmax(-1), scores.max(-1), unknown, doubts))
        return Answers(*map(np.concatenate, zip(*parts, strict=True)))

    def results(
        self, features: Sequence[np.ndarray], threshold: Threshold = "auto"
    ) -> Iterator[Result[str]]:
        """Yield the result for each image's features, of (1 + views, width)."""
        originals = np.stack([one[:1] for one in features])
        merged = unit(np.stack([self._head.merge(one) for one in features]))
        plain, margins = self._logits(originals, plain=True).argmax(-1), self._margins(originals)
        metrics = filter(None, (self._distance, self._novelty))
        measured = {metric: metric.measure(merged).tolist() for metric in metrics}
        boundary, support = self.boundary(threshold), self._support
        cosines = merged.astype(np.float32) @ self._examples.T if support.files else None
        for row, one in enumerate(features):
            (logits,) = self._logits(one[None])
            unknown, threshold_margin = False, None
            if boundary:
                past = measured[boundary[0]][row] - boundary[1]
                unknown, threshold_margin = past > 0, abs(past) / max(boundary[1], 1e-9)
            best = self.classes[logits.argmax()]
            scores = dict(zip(self.classes, softmax(logits).tolist(), strict=True))
            confidence = 0.0 if unknown else scores[best]
            if len(scores) == 1 and threshold_margin is not None and not unknown:
                confidence = (1 + threshold_margin) / 2  # Its only rival is `unknown`.
            near = None
            if cosines is not None and (unknown or best in self._rows):
                rows = np.arange(len(support.labels)) if unknown else self._rows[best]
                near = int(rows[cosines[row, rows].argmax()])
            yield Result(
                label=UNKNOWN if unknown else best,
                confidence=confidence,
                unknown=unknown,
                scores=scores,
                distance=measured[self._distance][row],
                novelty=as_novelty(measured[self._novelty][row]) if self._novelty else None,
                nearest_label=None if near is None else support.labels[near],
                nearest_name=None if near is None else support.files[near],
                nearest_distance=None
                if cosines is None or near is None
                else max(0.0, 1 - float(cosines[row, near])),
                nearest_row=near,
                best_label=best,
                plain_label=self.classes[plain[row]],
                views=len(one) - 1,
                margin=float(margins[row]),
                threshold_margin=threshold_margin,
            )

    def _logits(self, features: np.ndarray, *, plain: bool = False) -> np.ndarray:
        logits = np.zeros((len(features), len(self._with_photos)))
        if self._model:
            fitted = self._model.without_views if plain else self._model.scorer
            logits = (fitted.logits(features) + self._model.offsets) * (self.fit.scale or 1)
            if self._model.doubt:
                logits /= self._model.doubt.divisors(unit(features[:, 0]))
        if self._names_alone:
            return self._names_alone.logits(self._head.merge(unit(features)), logits)
        return logits

    def _margins(self, originals: np.ndarray) -> np.ndarray:
        if self._model and not self._names_alone:
            return self._model.scorer.margins(self._head.merge_queries(originals))
        return best_over_second(softmax(self._logits(originals)))

    @cached_property
    def _examples(self) -> np.ndarray:
        return unit(self._head.merge(self._support.features))

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """The rows of each class's examples."""
        names, labels = np.unique(np.array(self._support.labels, object), return_inverse=True)
        return dict(zip(names, members_of(labels), strict=True))

    def _classes_without_photos(self) -> NamesAlone | None:
        support, has_photos = self._support, np.isin(self.classes, self._with_photos)
        if has_photos.all():
            return None
        if not (self.settings.names and set(self.classes) <= support.names.keys()):
            raise self._needs_photos(for_caller("--no-names", "names=False"))
        if support.accept:
            raise self._needs_photos(for_caller("--accept", "accept"))
        names = np.array([support.names[name] for name in self.classes])
        some = support.features[spread_out(len(support.features), 1000)]
        return NamesAlone(names, has_photos, self._head.merge(unit(some)))

    def _needs_photos(self, what: str) -> InputError:
        first = min(set(self.classes) - set(self._with_photos))
        return InputError(
            f"{what} needs a photo of every class, and {first!r} has only a name. Enrol a photo "
            "of it, or remove it."
        )
