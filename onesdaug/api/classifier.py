"""A few-shot classifier that follows scikit-learn's conventions, without needing it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onesdaug import migrations
from onesdaug.api.arguments import (
    DatasetPath,
    Images,
    Label,
    examples_of,
    is_grey_stack,
    label_names,
    several,
    unknown_label,
)
from onesdaug.api.loaded import LoadedBundle, chain_of
from onesdaug.api.parameters import Parameters
from onesdaug.bundle.settings import Settings
from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import EnrolmentHeader
from onesdaug.classifier.enrolment_lock import lock_enrolment
from onesdaug.errors import InputError, InputWarning, naming_arguments
from onesdaug.fewshot.result import Result
from onesdaug.fewshot.vectors import view_weights
from onesdaug.inputs.images.decoding import ImageLike
from onesdaug.inputs.images.region import Region, checked_region
from onesdaug.inputs.labels import classes_of
from onesdaug.inputs.lists.regions import GivenRegions, regions_of
from onesdaug.inputs.reader import Reader, Source
from onesdaug.inputs.sampling import list_unlabelled, sample_pool
from onesdaug.schema import refuse_newer, validate
from onesdaug.settings import ClassifierSettings

_PICKLE_VERSION = 6
_NO_IMAGES = "There are 0 images and 0 labels. Give some images, with a label for each."
_Validation = tuple[Images, Iterable[Label]] | DatasetPath


def __getattr__(name: str) -> object:
    if name != "_Fitted":  # The first moved class that a pickle of version 1 asks for.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return migrations.register_stand_ins()


class NotFittedError(InputError, AttributeError):
    """A classifier was used before `fit`. Its bases are those of scikit-learn's error."""


@dataclass(eq=False, repr=False)
class Classifier(Parameters, ClassifierSettings[None]):
    """Classifies images from a few labelled ones a class, with the scores of `onesdaug infer`.

    An image is a path, a file's bytes, a binary file object, a Pillow image, or an array of
    (height, width) or (height, width, channels) in RGB order that holds uint8, uint16 or floats
    from 0 to 1. Labels are all strings or all integers. It follows scikit-learn's conventions, so
    `clone`, `GridSearchCV`, `Pipeline` and `pickle` take it.

    Args:
        bundle: What `load_bundle` returned.
        threshold: When `predict` answers `unknown_label_`. With "auto", which is the
            default, it does so for a blank frame or an image unlike every class. A number limits
            `distance`, and with "off" every image gets a class.
        accept: The share of known images that "auto" accepts. By default it is nearly all.
        bit_depth: How many bits of a 16- or 32-bit image's pixels the camera fills, from 8 to 32.
            By default, the examples settle it.
        region: The part of every picture that matters, as its left, top, right and bottom edges
            from 0 to 1. It takes effect at `fit`.
        regions: Named regions, as a dict of such edges or the path of a regions file. Each image
            then gets an answer for each, so the arrays of answers gain a second axis.
        **settings: `views`, `noise`, `head` and the other settings of `onesdaug infer`, with
            underscores. They take effect at `fit`. Those that are left out are the tuned ones,
            else the recipe's.
    """

    bundle: LoadedBundle
    _: KW_ONLY
    threshold: float | Literal["auto", "off"] | None = None
    accept: float | None = None
    bit_depth: int | None = None
    region: Region | None = None
    regions: GivenRegions | None = None

    @property
    @naming_arguments()
    def classes_(self) -> np.ndarray:
        """The labels, sorted, as an array of (classes,). They name `predict_proba`'s columns."""
        state = self._state()
        return np.sort(np.array(state.classes, _label_type(state)))

    @property
    def unknown_label_(self) -> Label:
        """What `predict` gives an image of no class: "unknown", or -1 among integers.

        If a class has that label, it is "(unknown)", or one less than the lowest integer.
        """
        label: Label = unknown_label(self.classes_.tolist(), _label_type(self._state()))
        return label

    @naming_arguments()
    def fit(
        self,
        X: Images | DatasetPath,
        y: Iterable[Label] | None = None,
        *,
        descriptions: Mapping[Any, str] | None = None,
        unlabelled: Images | DatasetPath | None = None,
        validation: _Validation | None = None,
        **reading: Any,
    ) -> Classifier:
        """Augment and encode labelled examples, in the place of any earlier ones.

        Args:
            X: The images or, without `y`, the path of a folder per class or of a CSV.
            y: A label for each. Case and spacing do not count. If there is only one class, every
                image that is unlike it is `unknown_label_`.
            descriptions: By class, words to use in the place of its name. A class that is described
                needs no image. The bundle must have a text tower.
            unlabelled: Images of these classes that have no labels. Up to 4,000 are used.
            validation: Other images and their labels, or the path of a folder per class or of a
                CSV, to fit the confidence and the threshold on.
            **reading: How to read the path `X`, as the flags of `enroll` say it: `images`,
                `include`, `exclude`, `label`, `label_from`, `label_column` and `file_column`.
                With `exact_labels=True`, each label is a class just as it is written.

        Returns:
            This classifier.

        Raises:
            InputError: An image cannot be read, or a label or a setting is invalid. The classifier
                is then unchanged.
        """
        return self._add(X, y, descriptions or {}, unlabelled, validation, reading, fresh=True)

    @naming_arguments()
    def partial_fit(
        self,
        X: Images | DatasetPath,
        y: Iterable[Label] | None = None,
        classes: object = None,
        *,
        descriptions: Mapping[Any, str] | None = None,
        unlabelled: Images | DatasetPath | None = None,
        validation: _Validation | None = None,
        **reading: Any,
    ) -> Classifier:
        """Add labelled examples to the earlier ones, which are not encoded again.

        Args:
            X: As for `fit`.
            y: A label for each, of a new class or a known one.
            classes: Accepted for scikit-learn, and unused.
            descriptions: As for `fit`. They are added to the earlier ones.
            unlabelled: As for `fit`. They replace the earlier ones.
            validation: As for `fit`. They replace the earlier ones.
            **reading: As for `fit`.

        Returns:
            This classifier.

        Raises:
            InputError: As for `fit`, or the labels are of another type than the earlier ones.
        """
        return self._add(X, y, descriptions or {}, unlabelled, validation, reading, fresh=False)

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
        with chain_of(self.bundle).changing:
            self._keep(self._state().remove(str(label)))
        return self

    @naming_arguments()
    def predict(self, X: Images) -> np.ndarray:
        """Classify images.

        Args:
            X: The images. Each one's answer does not depend on the others.

        Returns:
            An array of (images,) labels. Past `threshold` one is `unknown_label_`.

        Raises:
            InputError: An image cannot be read, nothing has been fitted, or `threshold` is invalid.
            OnesdaugError: The backend failed, or a graph gave NaN or infinity.
        """
        return self._by_image([one.label for one in self.classify(X)], _label_type(self._state()))

    @naming_arguments()
    def classify(self, X: Images) -> list[Result]:
        """Classify images, and say how sure each answer is. Each image is encoded once.

        Args:
            X: The images.

        Returns:
            For each image, or each of its `regions` in turn, the label, confidence, unknown flag,
            scores and nearest example.

        Raises:
            InputError: As for `predict`.
        """
        return list(self.stream(self._listed(X)))

    def stream(self, X: Images) -> Iterator[Result]:
        """Classify images as they come, in constant memory, such as a camera's endless frames.

        Args:
            X: The images. Each one from a generator is answered before the next is asked for.

        Yields:
            What `classify` gives for each image, in order.

        Raises:
            InputError: As for `predict`.
        """
        with naming_arguments():
            state = self._ready()
            results = state.classify(several(X, stacked_greys=state.enrolment.header.stacked_greys))
        kind = _label_type(state)
        labels = sorted(map(kind, state.classes))
        unknown = unknown_label(labels, kind)
        # The wording of errors must not last through the caller's code between two results.
        while one := naming_arguments()(lambda: next(results, None))():
            yield replace(
                one,
                label=unknown if one.unknown else kind(one.label),
                scores={label: one.scores[str(label)] for label in labels},
                best_label=kind(one.best_label),
                plain_label=kind(one.plain_label),
                nearest_label=None if one.nearest_label is None else kind(one.nearest_label),
            )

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
        state = self._state() if "_fitted" in vars(self) else self._empty()
        weights = view_weights(state.settings.views, state.settings.original_weight)
        rows = [weights @ features for _, features in state.embed(self._listed(X))]
        return np.array(rows, np.float32).reshape(-1, state.bundle.width)

    @naming_arguments()
    def suggest(self, images: Images, count: int) -> list[int]:
        """Choose the images that are most worth labelling next. It needs no `fit`.

        They are typical of each kind in the heap, and unlike each other. After `fit`, they are also
        doubtful, or unlike every example.

        Args:
            images: The unlabelled images.
            count: How many to choose.

        Returns:
            Their indices, the best first. There are fewer if the rest are copies or examples.

        Raises:
            InputError: An image cannot be read, or `count` is not a whole number from 0.
        """
        if not isinstance(count, Integral) or count < 0:
            raise InputError(f"count is a whole number from 0 (got {count!r}).")
        state = self._state() if "_fitted" in vars(self) else self._empty()
        return state.suggest(self._listed(images), int(count))

    @naming_arguments()
    def predict_proba(self, X: Images) -> np.ndarray:
        """Score each image for each class, as `onesdaug classify` does.

        Args:
            X: The images.

        Returns:
            An array of (images, classes), in the order of `classes_`. Each row adds up to 1.

        Raises:
            InputError: An image cannot be read, or nothing has been fitted.
        """
        rows = [list(one.scores.values()) for one in self.classify(X)]
        return self._by_image(rows, float, len(self.classes_))

    @naming_arguments()
    def distance(self, X: Images) -> np.ndarray:
        """Measure how far each image is from every class, which is what `threshold` limits.

        Args:
            X: The images.

        Returns:
            An array of (images,) cosine distances to the nearest class mean, from 0 to 2.

        Raises:
            InputError: An image cannot be read, or nothing has been fitted.
        """
        return self._by_image([one.distance for one in self.classify(X)], float)

    @naming_arguments()
    def score(self, X: Images | DatasetPath, y: Iterable[Label] | None = None) -> float:
        """Measure how often an image's best class is its label, whatever the threshold says.

        Args:
            X: The images or, without `y`, the path of a folder per class or of a CSV.
            y: The true label of each.

        Returns:
            The share of right answers, from 0 to 1.

        Raises:
            InputError: As for `predict`, or there is not one label for each image.
        """
        if not (sources := examples_of(X, y, self._reader).sources):
            raise InputError(_NO_IMAGES)
        state = self._ready()
        names = state.classes_of(str(one.label) for one in sources)
        images = state.read([one.image for one in sources])
        answers = zip(state.classify(images), sources, strict=True)
        return float(np.mean([one.best_label == names[str(true.label)] for one, true in answers]))

    @naming_arguments()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `onesdaug enroll` would, from which `load` gives the same answers.

        It holds the examples' features, `threshold`, `bit_depth` and the settings in effect, and no
        image. A setting that was changed since `fit` is not in effect, and gives a warning.

        Args:
            path: The file. One that exists is replaced. If this classifier was loaded from it, any
                examples that another program has added since then stop that.

        Raises:
            InputError: Nothing has been fitted, `threshold` or `bit_depth` is invalid, or another
                process is changing or serving the file.
        """
        state = self._state()
        enrolment = state.stored(with_settings=True).with_defaults(
            threshold=self.threshold, accept=self.accept, bit_depth=state.reader.bit_depth
        )
        enrolment = enrolment.validated(regions=self._reader.regions)
        used = state.settings.model_dump() | {"region": enrolment.header.region}
        region = {"region": checked_region(self.region)} if self.region is not None else {}
        for name, value in (self._changes() | region).items():
            if value != (in_effect := used[name]):
                warnings.warn(
                    f"{name}={value!r} was set after fit, so this classifier and its file still "
                    f"use {in_effect!r}. Call fit again, or give the setting to Classifier.load.",
                    InputWarning,
                    stacklevel=3,
                )
        place = os.path.realpath(path)
        seen = vars(self).get("_seen", {})
        with lock_enrolment(Path(path)) as file:
            file.save(enrolment, lambda example: place not in seen or example.id in seen[place])
        if place in seen:
            self._seen = {place: set(enrolment.rows)}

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
        changes = cls(bundle).set_params(**params)._changes()
        opened = open_classifier(chain_of(bundle), Path(path), changes, threshold="auto")
        saved = opened.enrolment.header.model_dump(
            include={"threshold", "accept", "bit_depth", "region"}
        )
        saved["regions"] = opened.regions or None
        if "region" in params and checked_region(params["region"]) != saved["region"]:
            raise InputError(
                f"{path} was made with region={saved['region']}, and its examples cannot be cut "
                "again. Leave region out, or call fit with the images."
            )
        self = cls(bundle).set_params(**saved | params | opened.settings.model_dump())
        self._keep(opened)
        self._seen = {os.path.realpath(path): set(opened.enrolment.rows)}
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the parameters, and the examples as their file, so no internal class is named."""
        state: dict[str, Any] = vars(self) | {"_version": _PICKLE_VERSION}
        state.pop("_seen", None)
        if fitted := state.pop("_fitted", None):
            state["_enrolment"] = fitted.stored(with_settings=True).to_bytes()
            state["_settings"] = fitted.settings.model_dump()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin, version = "The pickled Classifier", state.get("_version", 1)
        refuse_newer(origin, {"version": version}, _PICKLE_VERSION)
        state = migrations.upgrade_pickle(state, version)
        stored, stored_settings = state.pop("_enrolment", None), state.pop("_settings", None)
        state.pop("_version", None)
        vars(self).update(state)
        if stored:
            settings = validate(Settings, stored_settings, origin)
            if isinstance(stored, bytes):
                enrolment = Enrolment.from_bytes(stored, origin)
            else:
                header = validate(EnrolmentHeader, stored["header"], origin)
                enrolment = Enrolment(header, stored["features"])
            if settings != (enrolment.header.query_settings or enrolment.header.settings):
                enrolment = enrolment.queried_with(settings)
            self._fitted = open_classifier(chain_of(self.bundle), enrolment, threshold="auto")

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether it has examples, or uses an adapted bundle's head, which needs none."""
        stored = chain_of(self.bundle).bundle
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

    @property
    def _reader(self) -> Reader:
        return Reader(self.bit_depth, regions=regions_of(self.regions) or {})

    def _by_image(self, values: list[Any], kind: type[Any], *shape: int) -> np.ndarray:
        """Return an array with an axis for the images, and one for any named regions."""
        regions = self._reader.regions
        return np.array(values, kind).reshape(-1, *[len(regions)] * bool(regions), *shape)

    def _listed(self, X: Images) -> list[ImageLike]:
        fitted = vars(self).get("_fitted")
        greys = bool(fitted and fitted.enrolment.header.stacked_greys)
        return list(several(X, stacked_greys=greys))

    def _empty(self) -> FewShotClassifier:
        """Return a classifier with no examples: the parameters, over any tuned settings."""
        empty = open_classifier(chain_of(self.bundle), changes=self._changes())
        enrolment = empty.enrolment.with_region(checked_region(self.region), empty.origin)
        return replace(empty, enrolment=enrolment, reader=Reader(self.bit_depth))

    def _state(self) -> FewShotClassifier:
        """Return the fitted classifier, brought up to date with parameters that were set since."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This Classifier has no examples. Call fit, or Classifier.load.")
        if "_fitted" not in vars(self):
            return self._empty()
        if self._updated(self._fitted) is not self._fitted:
            with chain_of(self.bundle).changing:
                self._keep(self._fitted)
        return self._fitted

    def _updated(self, state: FewShotClassifier) -> FewShotClassifier:
        """Return `state` with this bundle, reader and `accept`."""
        enrolment, chain = state.enrolment, chain_of(self.bundle)
        depth = enrolment.header.bit_depth
        reader = Reader(depth if self.bit_depth is None else self.bit_depth)
        if self.accept != enrolment.header.accept:
            enrolment = enrolment.with_defaults(threshold=None, accept=self.accept, bit_depth=depth)
        elif (chain, reader) == (state.chain, state.reader):
            return state
        return replace(state, chain=chain, enrolment=enrolment, reader=reader)

    def _keep(self, state: FewShotClassifier) -> None:
        self._fitted = self._updated(state).fitted()  # A failure leaves the earlier state.

    def _ready(self) -> FewShotClassifier:
        """Return the state with this `threshold` and these `regions`."""
        if not (state := self._state()).is_ready:
            raise NotFittedError("Classifying needs examples of a class. Call partial_fit.")
        threshold = "auto" if self.threshold is None else self.threshold
        return state.with_threshold(threshold, self._reader.regions)

    def _add(
        self,
        X: Images | DatasetPath,
        y: Iterable[Label] | None,
        descriptions: Mapping[Any, str],
        unlabelled: Images | DatasetPath | None,
        validation: _Validation | None,
        reading: dict[str, Any],
        *,
        fresh: bool,
    ) -> Classifier:
        examples, integers, dataset = examples_of(X, y, self._reader, **reading)
        exact = dataset.reader.exact_labels if dataset else bool(reading.get("exact_labels"))
        described, numbered = label_names(descriptions)
        if examples and described and integers != numbered:
            raise InputError("The keys of descriptions must be of the same type as the labels.")
        checks = _validation(validation, self._reader, exact)
        classes = {*(str(one.label) for one in examples), *described}
        if (validation and not checks) or not (classes or checks or unlabelled is not None):
            raise InputError(_NO_IMAGES)
        if fresh and not examples and len(set(classes_of(classes, exact=exact).values())) < 2:
            raise InputError("fit needs examples of a class, or descriptions of two or more.")
        kinds = {"integer_labels": integers or numbered, "stacked_greys": is_grey_stack(X)}
        with chain_of(self.bundle).changing:
            if fresh or "_fitted" not in vars(self):
                before = self._empty()
                before = replace(before, enrolment=before.enrolment.with_header(**kinds))
            else:
                before = self._state()
            header = before.enrolment.header
            before.head.check_learns(
                "It has been fitted already, so call predict. To fit other examples with its "
                "encoder, give head='prototype'."
            )
            if classes and kinds["integer_labels"] != header.integer_labels:
                raise InputError("Labels must be all strings or all integers, as the earlier are.")
            pool: Sequence[ImageLike] | None = None
            if isinstance(unlabelled, str | os.PathLike):
                pool = list_unlabelled(Path(unlabelled), before.reader)
            elif unlabelled is not None:
                pool, _ = sample_pool(several(unlabelled, stacked_greys=header.stacked_greys))
            texts = dict(zip(described, map(str, descriptions.values()), strict=True))
            reader = replace(before.reader, exact_labels=exact, videos=bool(dataset))
            after = replace(before, reader=reader).add(
                examples, descriptions=texts, validation=checks, unlabelled=pool
            )
            enrolment = after.enrolment
            if dataset:
                enrolment = enrolment.with_folders(dataset.spelt_like(enrolment.counts).classes)
            self._keep(replace(after, enrolment=enrolment, reader=Reader(after.reader.bit_depth)))
        return self


def _validation(given: _Validation | None, reader: Reader, exact: bool) -> list[Source]:
    if isinstance(given, str | os.PathLike):
        return examples_of(given, None, reader, exact_labels=exact).sources
    if not isinstance(given, tuple | list | None) or (given and len(given) != 2):
        raise InputError(
            "validation must be a pair of images and their labels, (X, y), or a dataset's path."
        )
    return examples_of(given[0], given[1], reader).sources if given else []


def _label_type(state: FewShotClassifier) -> type[Any]:
    return int if state.enrolment.header.integer_labels else str
