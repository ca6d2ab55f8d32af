"""A few-shot classifier that follows scikit-learn's conventions, without needing it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onesdaug.api import release1
from onesdaug.api.fitted import FittedState, NotFittedError, Result
from onesdaug.api.images import Images, several
from onesdaug.api.labels import Label, check_lengths, label_names, labelled
from onesdaug.api.loaded import LoadedBundle, PythonWarnings, loaded
from onesdaug.api.parameters import Parameters
from onesdaug.api.training_data import TrainingData
from onesdaug.bundle.settings import Settings
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.errors import InputError, InputWarning, naming_arguments
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import lock_enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.prediction import Prediction
from onesdaug.fewshot.vectors import view_weights
from onesdaug.inputs.decoding import as_image
from onesdaug.schema import refuse_newer, validate
from onesdaug.settings import ClassifierSettings

_PICKLE_VERSION = 3
_Fitted = FittedState
"""The name under which release 1 pickled it."""


@dataclass(eq=False, repr=False)
class Classifier(Parameters, ClassifierSettings[None]):
    """Classifies images from a few labelled ones a class, with the scores of `onesdaug infer`.

    An image is a path, a file's bytes, a binary file object, a Pillow image, or an array of
    (height, width) or (height, width, channels) in RGB order that holds uint8, uint16 or floats
    from 0 to 1. Labels are all strings or all integers. It follows scikit-learn's conventions, so
    `clone`, `GridSearchCV`, `Pipeline` and `pickle` take it.

    Args:
        bundle: What `load_bundle` returned.
        threshold: `predict` answers "unknown", or -1 among integers, for an image whose `distance`
            is greater than this. "auto" fits a threshold on a better score.
        accept: The share of known images that the threshold "auto" accepts. The default is 0.95.
        bit_depth: How many bits of a 16- or 32-bit image's pixels the camera fills, from 8 to 32.
        **settings: `views`, `noise`, `head` and the other settings of `onesdaug infer`, with
            underscores. They take effect at `fit`. Those that are left out are the tuned ones,
            else the recipe's.
    """

    bundle: LoadedBundle
    _: KW_ONLY
    threshold: float | Literal["auto"] | None = None
    accept: float | None = None
    bit_depth: int | None = None

    @property
    @naming_arguments()
    def classes_(self) -> np.ndarray:
        """The labels, sorted, as an array of (classes,). They name `predict_proba`'s columns."""
        return self._state().classes

    @naming_arguments()
    def fit(
        self,
        X: Images,
        y: Iterable[Label],
        *,
        descriptions: Mapping[Any, str] | None = None,
        unlabelled: Images | None = None,
        validation: tuple[Images, Iterable[Label]] | None = None,
    ) -> Classifier:
        """Augment and encode labelled examples, in the place of any earlier ones.

        Args:
            X: The images.
            y: A label for each, of two classes or more.
            descriptions: By class, words to use in the place of its name. A class that is described
                needs no image. The bundle must have a text tower.
            unlabelled: Images of these classes that have no labels. Up to 4,000 are used.
            validation: Other images and their labels, to fit the confidence and the threshold on.

        Returns:
            This classifier.

        Raises:
            InputError: An image cannot be read, or a label or a setting is invalid. The classifier
                is then unchanged.
        """
        return self._add(TrainingData(X, y, descriptions or {}, unlabelled, validation), fresh=True)

    @naming_arguments()
    def partial_fit(
        self,
        X: Images,
        y: Iterable[Label],
        classes: object = None,
        *,
        descriptions: Mapping[Any, str] | None = None,
        unlabelled: Images | None = None,
        validation: tuple[Images, Iterable[Label]] | None = None,
    ) -> Classifier:
        """Add labelled examples to the earlier ones, which are not encoded again.

        Args:
            X: The images.
            y: A label for each, of a new class or a known one.
            classes: Accepted for scikit-learn, and unused.
            descriptions: As for `fit`. They are added to the earlier ones.
            unlabelled: As for `fit`. They replace the earlier ones.
            validation: As for `fit`. They replace the earlier ones.

        Returns:
            This classifier.

        Raises:
            InputError: As for `fit`, or the labels are of another type than the earlier ones.
        """
        return self._add(
            TrainingData(X, y, descriptions or {}, unlabelled, validation), fresh=False
        )

    @naming_arguments()
    def remove(self, label: Label) -> Classifier:
        """Forget a class and its examples.

        Args:
            label: The class.

        Returns:
            This classifier.

        Raises:
            InputError: There is no such class.
        """
        with loaded(self.bundle)._turn():
            state = self._state()
            self._keep(state.enrolment.without(str(label)), state.settings)
        return self

    @naming_arguments()
    def predict(self, X: Images) -> np.ndarray:
        """Classify images.

        Args:
            X: The images. Each one's answer does not depend on the others.

        Returns:
            An array of (images,) labels. Past `threshold` one is "unknown", or -1 among integers.

        Raises:
            InputError: An image cannot be read, fewer than two classes have been fitted, or
                `threshold` is not from 0 to 2.
            OnesdaugError: The backend failed, or a graph gave NaN or infinity.
        """
        state, threshold = self._with_threshold()
        found, unknown = self._predictions(state, X), state.unknown_label
        return state.typed(unknown if one.is_unknown(threshold) else one.label for one in found)

    @naming_arguments()
    def classify(self, X: Images) -> list[Result]:
        """Classify images, and say how sure each answer is. Each image is encoded once.

        Args:
            X: The images.

        Returns:
            For each image, its label, confidence, unknown flag, scores and nearest example.

        Raises:
            InputError: As for `predict`.
        """
        state, threshold = self._with_threshold()
        return [state.result(one, threshold) for one in self._predictions(state, X)]

    @naming_arguments()
    def transform(self, X: Images) -> np.ndarray:
        """Compute the features of images, for a model of your own. It needs no `fit`.

        Args:
            X: The images.

        Returns:
            A float32 array of (images, width), not scaled to length 1. With views, each row is the
            weighted mean of the image and all its views, whatever the gate.

        Raises:
            InputError: An image cannot be read, or a setting is invalid.
        """
        fitted: FittedState | None = vars(self).get("_fitted")
        settings = fitted.settings if fitted else self._new_settings()
        sources = list(
            several(X, stacked_greys=bool(fitted and fitted.enrolment.header.stacked_greys))
        )
        weights = view_weights(settings.views, settings.original_weight)
        with loaded(self.bundle)._turn() as chain:
            found = chain.embed((as_image(one, self.bit_depth) for one in sources), settings)
            rows = np.array([weights @ one.features for one in found], np.float32)
            return rows.reshape(-1, chain.bundle.width)

    @naming_arguments()
    def predict_proba(self, X: Images) -> np.ndarray:
        """Score each image for each class, as `onesdaug classify` does.

        Args:
            X: The images.

        Returns:
            An array of (images, classes), in the order of `classes_`. Each row adds up to 1.

        Raises:
            InputError: An image cannot be read, or fewer than two classes have been fitted.
        """
        state = self._state()
        names = [str(label) for label in state.classes]
        rows = [[one.scores[name] for name in names] for one in self._predictions(state, X)]
        return np.array(rows).reshape(-1, len(names))

    @naming_arguments()
    def distance(self, X: Images) -> np.ndarray:
        """Measure how far each image is from every class, which is what `threshold` limits.

        Args:
            X: The images.

        Returns:
            An array of (images,) cosine distances to the nearest class mean, from 0 to 2.

        Raises:
            InputError: An image cannot be read, or fewer than two classes have been fitted.
        """
        return np.array([one.distance for one in self._predictions(self._state(), X)])

    def score(self, X: Images, y: Iterable[Label]) -> float:
        """Measure the accuracy of `predict`.

        Args:
            X: The images.
            y: The true label of each.

        Returns:
            The share of right answers, from 0 to 1.

        Raises:
            InputError: As for `predict`, or there is not one label for each image.
        """
        truth, _ = label_names(y)
        answers = self.predict(labelled(X, truth))
        check_lengths(len(answers), len(truth))
        return float(np.mean(answers.astype(str) == truth))

    @naming_arguments()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `onesdaug enroll` would, from which `load` gives the same answers.

        It holds the examples' features, `threshold`, `bit_depth` and the settings in effect, and no
        image. A setting that was changed since `fit` is not in effect, and gives a warning.

        Args:
            path: The file. One that exists is replaced.

        Raises:
            InputError: Nothing has been fitted, `threshold` or `bit_depth` is invalid, or another
                process is changing or serving the file.
        """
        state = self._thresholded()
        enrolment = state.stored().with_defaults(
            threshold=self.threshold, accept=self.accept, bit_depth=self.bit_depth
        )
        for name, value in self._changes().items():
            if value != (in_effect := getattr(state.settings, name)):
                warnings.warn(
                    f"{name}={value!r} was set after fit, so this classifier and its file still "
                    f"use {in_effect!r}. Call fit again, or give the setting to Classifier.load.",
                    InputWarning,
                    stacklevel=3,
                )
        with lock_enrolment(Path(path)):
            enrolment.save(Path(path))

    @classmethod
    @naming_arguments()
    def load(cls, path: str | os.PathLike[str], bundle: LoadedBundle, **params: Any) -> Classifier:
        """Read a classifier from a file that `save` or `onesdaug enroll` wrote.

        Args:
            path: The file.
            bundle: A loaded bundle with the encoder that made the file.
            **params: `threshold`, `bit_depth` and settings for queries, in the place of the file's.

        Returns:
            A fitted classifier.

        Raises:
            InputError: The file is missing or damaged, or was made with another encoder.
        """
        enrolment = Enrolment.load(Path(path))
        saved = enrolment.header.model_dump(include={"threshold", "accept", "bit_depth"})
        saved |= {"threshold": "auto"} if saved["accept"] else {}
        self = cls(bundle).set_params(**saved | params)
        stored = loaded(bundle)._chain.bundle
        settings = enrolment.settings_for(stored, path, self._changes(), PythonWarnings())
        self._keep(enrolment, settings)
        return self.set_params(**settings.model_dump())

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the parameters, and the examples as their file, so no internal class is named."""
        state: dict[str, Any] = vars(self) | {"_version": _PICKLE_VERSION}
        if fitted := state.pop("_fitted", None):
            state["_enrolment"] = fitted.stored().to_bytes()
            state["_settings"] = fitted.settings.model_dump()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin, state, fitted = "The pickled Classifier", dict(state), None
        refuse_newer(origin, {"version": state.pop("_version", 1)}, _PICKLE_VERSION)
        if "_fitted" in state:
            fitted = release1.upgrade(state.pop("_fitted"))
        elif "_enrolment" in state:
            enrolment = Enrolment.from_bytes(state.pop("_enrolment"), origin)
            fitted = enrolment, validate(Settings, state.pop("_settings"), origin)
        vars(self).update(state)
        if fitted:
            self._fitted = FittedState(loaded(self.bundle)._chain.bundle, *fitted)

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether it has examples, or uses an adapted bundle's head, which needs none."""
        stored = loaded(self.bundle)._chain.bundle
        head = self.head or stored.manifest.recipe.defaults.head
        return "_fitted" in vars(self) or head in stored.manifest.graphs["encode"].classes

    def __sklearn_tags__(self) -> object:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(),
            transformer_tags=TransformerTags(preserves_dtype=[]),
            input_tags=InputTags(two_d_array=False, three_d_array=True, string=True),
        )

    def _state(self) -> FittedState:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Classifier has no examples. Call fit, or Classifier.load.")
        if "_fitted" in vars(self):
            return self._fitted
        stored = self.bundle._chain.bundle
        settings = stored.settings(**self._changes())
        return FittedState(stored, Enrolment.empty(stored, settings), settings)

    def _keep(self, enrolment: Enrolment, settings: Settings) -> None:
        fitted = FittedState(self.bundle._chain.bundle, self._accepting(enrolment), settings)
        _ = fitted.predictor  # Fit the head now, so that a failure leaves the earlier state.
        self._fitted = fitted

    def _accepting(self, enrolment: Enrolment) -> Enrolment:
        """Return the enrolment with a fitted threshold if `threshold` is "auto", else with none."""
        auto = self.threshold == "auto"
        if not (auto or enrolment.header.accept):
            return enrolment
        return enrolment.with_defaults(
            threshold="auto" if auto else None, accept=self.accept, bit_depth=None
        )

    def _thresholded(self) -> FittedState:
        """Return the state, fitted again if `threshold` or `accept` has been set since."""
        state = self._state()
        if self._accepting(state.enrolment).header.accept != state.enrolment.header.accept:
            with loaded(self.bundle)._turn():
                state = self._state()
                self._keep(state.enrolment, state.settings)
        return self._state()

    def _with_threshold(self) -> tuple[FittedState, float | None]:
        """Return the state, and the checked distance that `threshold` gives, if it is one."""
        state, threshold = self._thresholded(), None if self.threshold == "auto" else self.threshold
        state.ready().check_threshold(threshold, state.unknown_label)
        return state, threshold

    def _add(self, given: TrainingData, *, fresh: bool) -> Classifier:
        if fresh and len(given.classes) < 2:
            raise InputError("fit needs examples of two classes or more, and was given one.")
        with loaded(self.bundle)._turn() as chain:
            if fresh or "_fitted" not in vars(self):
                settings = self._new_settings()
                before = given.empty_enrolment(chain.bundle, settings)
            else:
                before, settings = self._fitted.enrolment, self._fitted.settings
            head_of(chain.bundle, settings).check_learns(
                "It has been fitted already, so call predict. To fit other examples with its "
                "encoder, give head='prototype'."
            )
            self._keep(given.added_to(before, chain, self.bit_depth), settings)
        return self

    def _new_settings(self) -> Settings:
        """Return the settings for a fit from nothing: the parameters, over any tuned settings."""
        stored = loaded(self.bundle)._chain.bundle
        return stored.settings(tuned_settings(stored, PythonWarnings()), **self._changes())

    def _predictions(self, state: FittedState, images: Images) -> list[Prediction]:
        predictor = state.ready()
        sources = list(several(images, stacked_greys=state.enrolment.header.stacked_greys))
        with loaded(self.bundle)._turn() as chain:
            state.enrolment.check(chain.bundle, "This classifier")
            return list(
                predictor.predict(chain, (as_image(one, self.bit_depth) for one in sources))
            )
