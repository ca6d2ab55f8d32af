"""A few-shot classifier that follows scikit-learn's conventions, without needing it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onesdaug.api.loaded import Images, LoadedBundle, Warnings, loaded, several
from onesdaug.api.parameters import Parameters
from onesdaug.errors import InputError
from onesdaug.recipe import Settings
from onesdaug.runtime.decoding import ImageLike, as_image
from onesdaug.runtime.enrolment import Enrolment, Entry, holding
from onesdaug.runtime.predictor import UNKNOWN, Prediction, Predictor
from onesdaug.runtime.tuned import tuned_settings
from onesdaug.text import class_name

Label = str | int


class NotFittedError(InputError, AttributeError):
    """It has the bases of scikit-learn's."""


@dataclass(frozen=True)
class _Fitted:
    """Replaced whole, so that a thread sees one state or the next."""

    enrolment: Enrolment
    settings: Settings
    predictor: Predictor | None
    """None while there are too few classes."""

    def ready(self) -> Predictor:
        if self.predictor is None:
            raise NotFittedError("Classifying needs two classes. Call partial_fit with another.")
        return self.predictor

    def typed(self, names: Iterable[str]) -> np.ndarray:
        return np.array(list(names), int if self.enrolment.header.integer_labels else str)

    @property
    def classes(self) -> np.ndarray:
        return np.sort(
            self.typed(self.predictor.classes if self.predictor else self.enrolment.counts)
        )


@dataclass(eq=False, repr=False)
class Classifier(Parameters):
    """Classifies images from a few labelled ones a class, with the scores of `onesdaug infer`.

    An image is a path, a Pillow image, or an array of (height, width) or (height, width, channels).
    Labels are strings or integers. Settings that are left out are the tuned ones, else the
    recipe's, and take effect at `fit`. With a `threshold`, `predict` answers "unknown", or -1 among
    integers, for an image whose `distance` is greater.
    """

    bundle: LoadedBundle
    _: KW_ONLY
    gate: float | None = None
    head: Literal["prototype", "logistic", "adapted", "pool"] | None = None
    metric: Literal["euclidean", "cosine"] | None = None
    temperature: float | None = None
    threshold: float | None = None

    @property
    def classes_(self) -> np.ndarray:
        """In order: that of the columns of `predict_proba`."""
        return self._state().classes

    def fit(self, X: Images, y: Iterable[Label]) -> Classifier:
        """Augment and encode the examples, in the place of any earlier ones."""
        return self._add(X, y, fresh=True)

    def partial_fit(self, X: Images, y: Iterable[Label], classes: object = None) -> Classifier:
        """Add examples, of new classes or known ones. `classes` is accepted and not needed."""
        return self._add(X, y, fresh=False)

    def remove(self, label: Label) -> Classifier:
        """Forget a class."""
        with loaded(self.bundle)._turn():
            state = self._state()
            self._keep(state.enrolment.without(str(label)), state.settings)
        return self

    def predict(self, X: Images) -> np.ndarray:
        state, threshold = self._state(), self.threshold
        unknown = "-1" if state.enrolment.header.integer_labels else UNKNOWN
        state.ready().check_threshold(threshold, unknown)
        found = self._predictions(state, X)
        return state.typed(unknown if one.is_unknown(threshold) else one.label for one in found)

    def predict_proba(self, X: Images) -> np.ndarray:
        """(images, classes). The scores are a softmax, and are not calibrated."""
        state = self._state()
        names = [str(label) for label in state.classes]
        rows = [[one.scores[name] for name in names] for one in self._predictions(state, X)]
        return np.array(rows).reshape(-1, len(names))

    def distance(self, X: Images) -> np.ndarray:
        """The cosine distance of each image from its nearest class's mean, from 0 to 2."""
        return np.array([one.distance for one in self._predictions(self._state(), X)])

    def score(self, X: Images, y: Iterable[Label]) -> float:
        """The share of right answers, from 0 to 1."""
        answers, (truth, _) = self.predict(X), _names(y)
        _same_length(len(answers), len(truth))
        return float(np.mean(answers.astype(str) == truth))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `onesdaug enroll` would. It holds features, and no image."""
        enrolment = self._state().enrolment
        with holding(Path(path)):
            enrolment.save(Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str], bundle: LoadedBundle, **params: Any) -> Classifier:
        """From `save` or `onesdaug enroll`. `params` change how queries are treated."""
        enrolment, self = Enrolment.load(Path(path)), cls(bundle).set_params(**params)
        stored = loaded(bundle)._chain.bundle
        settings = enrolment.settings_for(stored, path, self._changes(), Warnings())
        self._keep(enrolment, settings)
        return self.set_params(**settings.model_dump())

    def __sklearn_is_fitted__(self) -> bool:
        """With a bundle from `onesdaug adapt` it is from the start, unless `head` says not."""
        stored = loaded(self.bundle)._chain.bundle
        head = self.head or stored.manifest.recipe.defaults.head
        return "_fitted" in vars(self) or head in stored.manifest.graphs["encode"].classes

    def __sklearn_tags__(self) -> object:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(),
            input_tags=InputTags(two_d_array=False, three_d_array=True, string=True),
        )

    def _state(self) -> _Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Classifier has no examples. Call fit, or Classifier.load.")
        if "_fitted" in vars(self):
            return self._fitted
        stored = self.bundle._chain.bundle
        settings = stored.settings(**self._changes())
        nothing = Enrolment.empty(stored, settings)
        return _Fitted(nothing, settings, Predictor.of(stored, settings, nothing))

    def _keep(self, enrolment: Enrolment, settings: Settings) -> None:
        predictor = Predictor.if_ready(self.bundle._chain.bundle, settings, enrolment)
        self._fitted = _Fitted(enrolment, settings, predictor)

    def _add(self, images: Images, y: Iterable[Label], *, fresh: bool) -> Classifier:
        sources, (labels, integers) = list(several(images)), _names(y)
        _same_length(len(sources), len(labels))
        if fresh and len(set(labels)) < 2:
            raise InputError("fit needs examples of two classes or more, and was given one.")
        with loaded(self.bundle)._turn() as chain:
            if fresh or "_fitted" not in vars(self):
                start = tuned_settings(chain.bundle, Warnings())
                settings = chain.bundle.settings(start, **self._changes())
                before = Enrolment.empty(chain.bundle, settings).changed(integer_labels=integers)
            else:
                before, settings = self._fitted.enrolment, self._fitted.settings
            if chain.bundle.fixed_classes(settings):
                raise InputError(
                    "An adapted head has been fitted already, so call predict. To fit other "
                    "examples with its encoder, give head='prototype'."
                )
            before.check(chain.bundle, "This classifier", adding=True)
            if integers != before.header.integer_labels:
                raise InputError("Labels must be all strings or all integers, as the earlier are.")
            first = len(before.header.examples)
            examples = (
                (Entry.of(label, _name(source, first + row), image := as_image(source)), image)
                for row, (source, label) in enumerate(zip(sources, labels, strict=True))
            )
            self._keep(before.adding(chain, examples), settings)
        return self

    def _predictions(self, state: _Fitted, images: Images) -> list[Prediction]:
        predictor, sources = state.ready(), list(several(images))
        with loaded(self.bundle)._turn() as chain:
            state.enrolment.check(chain.bundle, "This classifier")
            return list(predictor.predict(chain, map(as_image, sources)))


def _name(source: ImageLike, number: int) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else str(number)


def _names(y: Iterable[Label]) -> tuple[list[str], bool]:
    """The labels as text, and whether they were integers."""
    labels = [label.item() if hasattr(label, "item") else label for label in y]
    if all(isinstance(label, str) for label in labels) and not isinstance(y, str):
        return [class_name(str(label)) for label in labels], False
    if all(isinstance(label, int | float) and float(label).is_integer() for label in labels):
        return [str(int(label)) for label in labels], True
    raise InputError("y must be a list of labels that are all strings or all integers.")


def _same_length(images: int, labels: int) -> None:
    if images != labels or not images:
        raise InputError(f"There are {images} images and {labels} labels. Give a label for each.")
