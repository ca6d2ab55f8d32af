"""A head that has been fitted to its examples, answering a stream of images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from numbers import Real

import numpy as np
from PIL import Image

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, for_caller
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.fitting import FittedModel, fit_model
from onesdaug.fewshot.formulas import ClassifierFormula
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.names import NamesAlone
from onesdaug.fewshot.prediction import UNKNOWN, NearestExample, Prediction
from onesdaug.fewshot.support import NamedExamples
from onesdaug.fewshot.vectors import best_over_second, gated, softmax, spread_out, unit
from onesdaug.runtime.chain import Chain, Embedding, PreparedImage

_GROUP = 64
"""The most images to collect before applying the gate, so that those it picks fill batches."""


class Predictor:
    """Classifies images with a head and its examples. It is immutable, so threads may share it."""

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

    @classmethod
    def of(cls, head: Head, settings: Settings, enrolment: Enrolment) -> Predictor:
        """Fit the head to an enrolment's examples, with the classes in the order of their names."""
        return cls(head, settings, NamedExamples.of(enrolment, settings))

    @classmethod
    def if_ready(cls, head: Head, settings: Settings, enrolment: Enrolment) -> Predictor | None:
        """Fit as `of` does, or return None if there are fewer than two classes."""
        ready = len(head.classes_for(enrolment.counts)) > 1
        return cls.of(head, settings, enrolment) if ready else None

    @property
    def measures_novelty(self) -> bool:
        """Whether its predictions have a `novelty`."""
        return bool(self._model and self._model.detector)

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

    def stored_in(self, enrolment: Enrolment) -> Enrolment:
        """Return the enrolment that this was made of with its fit, if that is for its settings."""
        if not self.settings.scores_like(enrolment.header.settings):
            return enrolment
        if self._model and self._model.shifts is not None:
            return enrolment.with_array("shifts", self._model.shifts, fit=self.fit)
        return enrolment.changed(fit=self.fit)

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

    def predict(
        self,
        chain: Chain,
        images: Iterable[Image.Image | PreparedImage],
        *,
        keep_pictures: bool = False,
    ) -> Iterator[Prediction]:
        """Yield each image's prediction in order, in constant memory however many there are."""
        settings = self.settings
        if settings.gate >= 1 or not settings.views:
            embeddings = chain.embed(images, settings, keep_pictures=keep_pictures)
            while batch := list(islice(embeddings, chain.batch_size)):
                yield from self.answers(batch)
            return
        prepared = (chain.prepare(image, settings) for image in images)
        while group := list(islice(prepared, min(_GROUP, 8 * chain.batch_size))):
            found = list(chain.embed(group, settings.replace(views=0)))
            originals = np.stack([embedding.features for embedding in found])
            rows = np.flatnonzero(gated(self._margins(originals), settings.gate))
            doubtful = [group[row] for row in rows]
            more = chain.embed(doubtful, settings, keep_pictures=keep_pictures, skip=1)
            for row, views in zip(rows, more, strict=True):
                found[row] = Embedding(np.vstack([originals[row], views.features]), views.pictures)
            yield from self.answers(found)

    def answers(self, embeddings: Sequence[Embedding]) -> Iterator[Prediction]:
        """Yield the prediction for each image's features."""
        originals = np.stack([one.features[:1] for one in embeddings])
        merged = unit(np.stack([self._head.merge(one.features) for one in embeddings]))
        plain, margins = self._logits(originals, plain=True).argmax(-1), self._margins(originals)
        cosines, nearest = (merged @ self._directions.T).max(-1), self._nearest(merged)
        detector, limit = self._model and self._model.detector, self.fit.novelty_limit
        for row, one in enumerate(embeddings):
            (logits,), novelty = self._logits(one.features[None]), None
            if detector:
                novelty = float(detector.novelty(detector.head.merge_queries(one.features)))
            yield Prediction(
                self.classes[logits.argmax()],
                dict(zip(self.classes, softmax(logits).tolist(), strict=True)),
                self.classes[plain[row]],
                len(one.features) - 1,
                float(margins[row]),
                max(0.0, 1 - float(cosines[row])),
                novelty,
                novelty is not None and limit is not None and novelty > limit,
                nearest[row],
                one.pictures,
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

    def _nearest(self, merged: np.ndarray) -> Sequence[NearestExample | None]:
        support = self._support
        if not support.files:
            return [None] * len(merged)
        cosines = merged.astype(np.float32) @ self._examples.T
        return [
            NearestExample(support.labels[row], support.files[row], max(0.0, 1 - float(best)), row)
            for row, best in zip(cosines.argmax(-1).tolist(), cosines.max(-1), strict=True)
        ]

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


def describe(chain: Chain, settings: Settings, fit: HeadFit | None = None) -> dict[str, object]:
    """Return how predictions are made, as the first fields of each JSON document of them."""
    chain.load(settings)  # Only then is the precision known.
    return {
        "backend": chain.run_info.backend,
        "device": chain.run_info.device,
        "precision": chain.run_info.precision(views=settings.views > 0),
        "weights": chain.bundle.manifest.weights,
        "random_graphs": list(chain.bundle.manifest.random_graphs),
        "noise": settings.noise,
        "steps": chain.steps(settings),
        "seed": settings.seed,
        "settings": settings.model_dump(),
        "fit": fit and fit.model_dump(),
    }
