"""A head that has been fitted to its examples, which turns features into results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from numbers import Real

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, for_caller
from onesdaug.fewshot.fitting import FittedModel, fit_model
from onesdaug.fewshot.formulas import ClassifierFormula
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.names import NamesAlone
from onesdaug.fewshot.result import UNKNOWN, Result
from onesdaug.fewshot.support import NamedExamples
from onesdaug.fewshot.vectors import best_over_second, gated, softmax, spread_out, unit


class Predictor:
    """Scores features with a head and its examples. It is immutable, so threads may share it."""

    def __init__(self, head: Head, settings: Settings, support: NamedExamples) -> None:
        head.check_installed()
        self.settings = settings
        self.classes = head.classes_for(support.classes or support.labels)
        if len(self.classes) < 2:
            raise InputError(
                f"Classifying needs two classes to choose between, and there "
                f"{'is one' if self.classes else 'are none'}. Enrol more."
            )
        self._head, self._support = head, support
        taught = {*support.labels, *head.own_classes}
        self._with_photos = [name for name in self.classes if name in taught]
        examples = support.numbered(self._with_photos, names=settings.names)
        self._names_alone = self._classes_without_photos()
        self._model: FittedModel | None = None
        if len(self._with_photos) > 1:
            stored = support.fit, support.shifts
            self._model = fit_model(head, settings, examples, support.accept, *stored)
        counted = {"without_photos": len(self.classes) - len(self._with_photos)}
        self.fit = (self._model.fit if self._model else HeadFit()).model_copy(update=counted)
        """What was chosen and measured in fitting."""
        directions = [support.names[name] for name in self.classes if name not in taught]
        if self._model:
            directions += list(self._model.directions)
        elif taught:
            directions += list(head.class_directions(examples.features, examples.labels))
        self._directions = np.array(directions)

    @property
    def measures_novelty(self) -> bool:
        """Whether its predictions have a `novelty`."""
        return bool(self._model and self._model.detector)

    @property
    def shifts(self) -> np.ndarray | None:
        """(classes, width): how the unlabelled images moved each class, if there are any."""
        return self._model.shifts if self._model else None

    def formula(self) -> ClassifierFormula:
        """Return, as arrays, how it answers for an image that has no views."""
        model = self._model
        return ClassifierFormula(
            model.scorer.formula() if model else None,
            self.fit.scale or 1,
            self._names_alone.formula() if self._names_alone else None,
            model.detector.novelty_formula() if model and model.detector else None,
            self._directions,
        )

    def check_threshold(self, threshold: object, answer: str = UNKNOWN) -> None:
        """Refuse a bad distance, or any threshold whose `answer` is also a class's name."""
        if threshold is not None and not (
            isinstance(threshold, Real) and 0 <= float(threshold) <= 2
        ):
            raise InputError(f"The threshold is a distance from 0 to 2 (got {threshold}).")
        if (threshold is not None or self._support.accept) and answer in self.classes:
            raise InputError(
                f"A class is named {answer!r}, which is also the threshold's answer. Rename the "
                "class, or leave out the threshold."
            )
        if threshold is not None and self._names_alone:
            raise self._needs_photos("A threshold")

    def wants_views(self, originals: np.ndarray) -> np.ndarray:
        """Return which queries the gate gives views, from features of (queries, 1, width)."""
        return gated(self._margins(originals), self.settings.gate)

    def results(
        self, features: Sequence[np.ndarray], threshold: float | None = None
    ) -> Iterator[Result[str]]:
        """Yield the result for each image's features, of (1 + views, width).

        `threshold` is a distance, which takes the place of a fitted threshold.
        """
        originals = np.stack([one[:1] for one in features])
        merged = unit(np.stack([self._head.merge(one) for one in features]))
        plain, margins = self._logits(originals, plain=True).argmax(-1), self._margins(originals)
        distances = np.maximum(1 - (merged @ self._directions.T).max(-1), 0).tolist()
        detector, limit = self._model and self._model.detector, self.fit.novelty_limit
        support = self._support
        cosines = merged.astype(np.float32) @ self._examples.T if support.files else None
        for row, one in enumerate(features):
            (logits,), novelty = self._logits(one[None]), None
            if detector:
                novelty = float(detector.novelty(detector.head.merge_queries(one)))
            novel = novelty is not None and limit is not None and novelty > limit
            unknown = novel if threshold is None else bool(distances[row] > threshold)
            best = self.classes[logits.argmax()]
            scores = dict(zip(self.classes, softmax(logits).tolist(), strict=True))
            near = None if cosines is None else int(cosines[row].argmax())
            yield Result(
                label=UNKNOWN if unknown else best,
                confidence=scores[best],
                unknown=unknown,
                scores=scores,
                distance=distances[row],
                novelty=novelty,
                nearest_label=None if near is None else support.labels[near],
                nearest_name=None if near is None else support.files[near],
                nearest_distance=None
                if cosines is None
                else max(0.0, 1 - float(cosines[row, near])),
                nearest_row=near,
                best_label=best,
                plain_label=self.classes[plain[row]],
                views=len(one) - 1,
                margin=float(margins[row]),
            )

    def _logits(self, features: np.ndarray, *, plain: bool = False) -> np.ndarray:
        logits = np.zeros((len(features), len(self._with_photos)))
        if self._model:
            fitted = self._model.without_views if plain else self._model.scorer
            logits = fitted.logits(features) * (self.fit.scale or 1)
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

    def _classes_without_photos(self) -> NamesAlone | None:
        support, has_photos = self._support, np.isin(self.classes, self._with_photos)
        if has_photos.all():
            return None
        if not (self.settings.names and set(self.classes) <= support.names.keys()):
            raise self._needs_photos(for_caller("--no-names", "names=False"))
        if support.accept:
            raise self._needs_photos("A threshold")
        names = np.array([support.names[name] for name in self.classes])
        some = support.features[spread_out(len(support.features), 1000)]
        return NamesAlone(names, has_photos, self._head.merge(unit(some)))

    def _needs_photos(self, what: str) -> InputError:
        first = min(set(self.classes) - set(self._with_photos))
        return InputError(
            f"{what} needs a photo of every class, and {first!r} has only a name. Enrol a photo "
            "of it, or remove it."
        )
