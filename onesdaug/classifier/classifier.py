"""The classifier that the command line, the server and the Python API all call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import limits, progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import MANIFEST
from onesdaug.bundle.settings import Settings
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.classifier import class_names
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.example_encoder import ExampleEncoder
from onesdaug.classifier.feature_cache import CacheKey, FeatureCache, originals_key
from onesdaug.classifier.images import ImageLoader, ImageStream, InputImage, Sources
from onesdaug.errors import InputError, option
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.predictor import Predictor
from onesdaug.fewshot.result import Result
from onesdaug.fewshot.suggesting import suggest
from onesdaug.fewshot.unknown import Threshold, checked_threshold
from onesdaug.inputs.images.decoding import ImageLike
from onesdaug.inputs.images.region import Region, Regions
from onesdaug.inputs.labels import classes_of
from onesdaug.inputs.reader import DEFAULT_READER, Reader, Source
from onesdaug.inputs.samples import REFERENCES
from onesdaug.runtime.chain import Embedding
from onesdaug.runtime.shared import SharedChain
from onesdaug.text import class_name

log = logging.getLogger(__name__)
OnViews = Callable[[InputImage, Sequence[np.ndarray]], None]
"""For a report: it is shown each image that gets views, with their pictures."""
_GATED_AT_ONCE = 64
"""The most waiting images to gate together, so that those which get views fill batches."""


@dataclass(frozen=True, eq=False)
class FewShotClassifier:
    """A bundle, labelled examples and the head that is fitted to them. See `open_classifier`.

    It is immutable, so threads may share it, and a change that fails loses nothing. Each change
    returns a new classifier. The device opens, and the head is fitted, when they are first needed.
    """

    chain: SharedChain
    enrolment: Enrolment
    settings: Settings
    """The settings for queries. Those of the examples are in the enrolment."""
    threshold: Threshold
    """When an image is unknown."""
    reader: Reader
    origin: object
    """What to call it in messages."""
    cache: FeatureCache | None
    """Where the features of files are kept between runs, if they are."""
    regions: Regions
    """The named regions of each query, if it is not classified as one."""
    class_order: Sequence[str] = ()
    """The order of the scores, if it is not that of the classes' names."""
    as_published: bool = False
    """Whether the head gets every example, near copies too, as in the papers' episodes."""

    # Classifying

    def classify(
        self, sources: Sources | ImageStream, on_views: OnViews | None = None
    ) -> Iterator[Result[str]]:
        """Yield the result of each image, or of its regions, in order and in constant memory.

        Images that are already waiting run in batches. One from a live source is answered before
        the next is asked for.
        """
        self.enrolment.check(self.bundle, self.origin)
        predictor, done = self.predictor, 0
        is_gated = self.settings.views and self.settings.gate < 1
        size = self.chain.batch_size

        # The stream reads each file. It finds it in the cache, or decodes, cuts and resizes it.
        images = self.read(sources, regions=self.regions)
        for batch in images.batches(min(_GATED_AT_ONCE, 8 * size) if is_gated else size):
            if is_gated:
                features = self._encode_with_gate(batch, on_views)
            else:
                features = self._cached_or_encoded(batch, images, on_views)
            results = predictor.results(features, self.threshold)
            for image, result in zip(batch, results, strict=True):
                progress.update("classifying", done := done + 1, images.total)
                yield replace(result, image=image.name or image.path, region=image.region)

    def read(
        self,
        sources: Sources | ImageStream,
        *,
        identify: bool = False,
        regions: Regions | None = None,
    ) -> ImageStream:
        """Decode and resize images, unless that has been done. Any thread may do it beforehand.

        With `regions`, each source gives one image for each of those.
        """
        if isinstance(sources, ImageStream):
            return sources
        return self.loader(identify=identify, regions=regions).stream(sources)

    def loader(self, *, identify: bool = False, regions: Regions | None = None) -> ImageLoader:
        """Return the loader that decodes, cuts and resizes images for this classifier."""
        given = self.chain, self.enrolment.header, self.settings, self.reader, self.cache
        return ImageLoader(*given, identify=identify, regions=regions or {})

    def embed(
        self, sources: Sources | ImageStream, on_views: OnViews | None = None
    ) -> Iterator[tuple[InputImage, np.ndarray]]:
        """Yield each image with its features and those of all its views, as (1 + views, width)."""
        images = self.read(sources)
        for batch in images.batches(self.chain.batch_size):
            yield from zip(batch, self._cached_or_encoded(batch, images, on_views), strict=True)

    def _cached_or_encoded(
        self, batch: list[InputImage], images: ImageStream, on_views: OnViews | None
    ) -> list[np.ndarray]:
        """Return the features of a batch from `images`. Those that are new go into the cache."""
        embeddings = list[Embedding]()
        if new := [image.prepared for image in batch if image.prepared]:
            with self.chain.locked() as chain:
                wait = chain.submit(new, self.settings, keep_pictures=on_views is not None)
                images.prefetch(chain.batch_size)  # The host decodes while the device works.
                embeddings = wait()
        features, encoded = [], iter(embeddings)
        for image in batch:
            if image.features is not None:
                features.append(image.features)
                continue
            embedding = next(encoded)
            features.append(embedding.features)
            if self.cache and image.cache_key:
                self.cache.put(image.cache_key, embedding.features)
            if on_views and embedding.pictures:
                on_views(image, embedding.pictures)
        return features

    def _encode_with_gate(
        self, batch: list[InputImage], on_views: OnViews | None
    ) -> list[np.ndarray]:
        """Return each query's features, with those of its views if the gate gives it any."""
        prepared = [image.prepared for image in batch if image.prepared]
        with self.chain.locked() as chain:
            originals = chain.embed(prepared, self.settings.replace(views=0))
            features = [embedding.features for embedding in originals]
            rows = np.flatnonzero(self.predictor.wants_views(np.stack(features)))
            doubtful, keep = [prepared[row] for row in rows], on_views is not None
            more = chain.embed(doubtful, self.settings, keep_pictures=keep, skip=1)
            for row, views in zip(rows, more, strict=True):
                features[row] = np.vstack([features[row], views.features])
                if on_views:
                    on_views(batch[row], views.pictures)
        return features

    def suggest(self, sources: Sources, count: int) -> list[int]:
        """Return the numbers of the images that are most worth labelling next, the best first."""
        return self.suggest_among(self._without_views.features_of(sources), count)

    def suggest_among(self, features: np.ndarray, count: int) -> list[int]:
        """Do what `suggest` does, for features of (images, 1, width)."""
        can_answer = self.is_ready and len(features)
        doubts = self.predictor.answers(features, self.threshold).doubts if can_answer else None
        return suggest(features[:, 0], self.enrolment.features[:, 0], count, doubts)

    def features_of(self, sources: Sources) -> np.ndarray:
        """Return what `embed` gives, as one array of (images, 1 + views, width)."""
        rows = np.array([features for _, features in self.embed(sources)], np.float32)
        return rows.reshape(-1, 1 + self.settings.views, self.bundle.width)

    # The head

    @property
    def bundle(self) -> Bundle:
        """The stored bundle."""
        return self.chain.bundle

    @property
    def region(self) -> Region | None:
        """The part of each picture that is classified, if not all of it."""
        return self.enrolment.header.region

    @cached_property
    def head(self) -> Head:
        """The head, before it is fitted. Most need no bundle, so none is opened for them."""
        head = make_head(self.settings)
        return head_of(self.bundle, self.settings) if head.takes_weights else head

    @property
    def classes(self) -> list[str]:
        """The classes, in the order of the scores."""
        return self.head.classes_for(self.class_order or self.enrolment.counts)

    @property
    def is_ready(self) -> bool:
        """Whether it can classify: it has examples, or the names of two classes."""
        return len(self.classes) > 1 or bool(self.enrolment.header.examples)

    @cached_property
    def predictor(self) -> Predictor:
        """The fitted head. Reading it raises `InputError` unless the classifier `is_ready`."""
        examples = self.with_references.named_examples(self.settings)
        examples = replace(examples, classes=self.classes, as_published=self.as_published)
        return Predictor(self.head, self.settings, examples)

    def check_ready(self) -> FewShotClassifier:
        """Fit the head now, and raise unless it can classify with its threshold."""
        self.predictor.boundary(self.threshold)
        return self

    def fitted(self) -> FewShotClassifier:
        """Do what `check_ready` does, but allow a classifier that is not ready."""
        return self.check_ready() if self.is_ready else self

    def with_threshold(
        self, threshold: object, regions: Regions | None = None
    ) -> FewShotClassifier:
        """Return a copy with this threshold, and perhaps these regions, that shares the head."""
        regions = self.regions if regions is None else regions
        other = replace(self, threshold=checked_threshold(threshold), regions=regions)
        object.__setattr__(other, "predictor", self.predictor)
        return other.check_ready()

    def describe(self) -> dict[str, Any]:
        """Load the graphs, and return how results are made, as the first keys of their JSON."""
        settings, then = self.settings, self.enrolment.header.precision
        with self.chain.locked() as chain:
            chain.load(settings)
            run_info, steps = chain.run_info, chain.steps(settings)
        if then not in (None, now := self.precision):
            log.info(
                f"{self.origin} was enrolled in {then}, and this run is in {now}. Scores will "
                "differ a little. To enrol in this precision, run `enroll --replace` with this "
                "bundle."
            )
        manifest = self.bundle.manifest
        of_views = {"noise": settings.noise, "steps": steps, "seed": settings.seed}
        return {
            "backend": run_info.backend,
            "device": run_info.device,
            "precision": run_info.precision(views=settings.views > 0),
            "weights": manifest.weights,
            "random_graphs": list(manifest.random_graphs),
            **(of_views if manifest.recipe.generates else dict.fromkeys(of_views)),
            "settings": settings.model_dump(),
            "fit": self.predictor.fit.model_dump() if self.is_ready else None,
        }

    def stored(self, *, with_settings: bool = False) -> Enrolment:
        """Return the enrolment with the head's fit, so that opening it fits nothing again.

        `with_settings` stores the settings in effect, in the place of the enrolment's own.
        """
        enrolment = self.enrolment.queried_with(self.settings) if with_settings else self.enrolment
        scored_alike = self.settings.scores_like(enrolment.header.settings)
        if not (enrolment.header.references and self.is_ready and scored_alike):
            return enrolment
        if (shifts := self.predictor.shifts) is not None:
            return enrolment.with_array("shifts", shifts, fit=self.predictor.fit)
        return enrolment.with_header(fit=self.predictor.fit)

    # Changing the examples

    def add(
        self,
        examples: Sequence[Source] = (),
        *,
        descriptions: Mapping[str, str] | None = None,
        validation: Sequence[Source] = (),
        unlabelled: Sequence[ImageLike] | None = None,
        earlier: Enrolment | None = None,
        on_views: OnViews | None = None,
        frees_text: bool = False,
    ) -> FewShotClassifier:
        """Return a copy that also knows these examples and descriptions.

        Validation and unlabelled images replace any earlier ones. `earlier` is an enrolment whose
        features may be reused. With `frees_text`, the text tower goes before the encoder comes.
        """
        texts = descriptions or {}
        names = self.classes_of([*(str(one.label) for one in examples), *texts])
        known = {*self.enrolment.counts, *names.values()}
        tested = (str(one.label) for one in validation)
        names |= classes_of(tested, known, exact=self.reader.exact_labels)
        examples, validation = (
            [one._replace(label=names[str(one.label)]) for one in given]
            for given in (examples, validation)
        )
        self.check_can_add(
            [str(one.label) for one in examples], encodes=bool(examples or validation)
        )
        described = class_names.described(
            self.enrolment, self.bundle, [(names[label], text) for label, text in texts.items()]
        )
        reader = self.reader.with_depth_of(one.image for one in examples)
        if reader.bit_depth != self.reader.bit_depth:
            log.info(f"The examples' pixels fill {reader.bit_depth} bits, so all are read so.")
            described = described.validated(bit_depth=reader.bit_depth)
        grown = replace(self, enrolment=described, reader=reader)
        # All are read first, so that a bad image is named before the long work.
        encoder = ExampleEncoder(grown)
        new, checks = encoder.read(examples), encoder.read(validation)
        pool = grown._without_views.read(unlabelled or ())
        vectors = class_names.name_vectors(described, self.chain, {str(e.label) for e in examples})
        if frees_text:
            with self.chain.locked() as chain:
                chain.unload_text()
        grown = grown.join([encoder.encode(new, earlier, on_views, names=vectors)])
        enrolment = grown.enrolment
        if validation:
            enrolment = enrolment.with_validation(ExampleEncoder(grown).encode_images(checks))
        if unlabelled is not None:
            found = list[np.ndarray]()
            for _, features in grown._without_views.embed(pool):
                progress.update("encoding the unlabelled images", len(found), pool.total)
                found.append(features[0])
            enrolment = enrolment.with_unlabelled(found)
        return replace(grown, enrolment=enrolment)

    def classes_of(self, labels: Iterable[str]) -> dict[str, str]:
        """Return the class, enrolled or new, that each label means."""
        known = dict.fromkeys(self.head.own_classes) | self.enrolment.counts
        return classes_of(labels, known, exact=self.reader.exact_labels)

    def check_can_add(self, labels: Sequence[str], *, encodes: bool = True) -> None:
        """Refuse new examples with these labels, if that can be known before any is read."""
        classes = list(dict.fromkeys(map(class_name, labels)))
        self.enrolment.check(self.bundle, self.origin, adding=encodes)
        self.head.classes_for([*self.enrolment.counts, *classes])
        limits.check_size(len(classes), len(labels), "The enrolment")
        class_names.check_names(self.enrolment, self.bundle, classes)

    def join(self, parts: Sequence[EncodedExamples]) -> FewShotClassifier:
        """Return a copy with the examples that an `ExampleEncoder` gave. It needs no device."""
        names = {name: vector for part in parts for name, vector in part.names.items()}
        enrolment = self.enrolment.joined(parts).with_names(names)
        for references in (part.references for part in parts if part.references is not None):
            enrolment = enrolment.with_references(references)
        return replace(self, enrolment=enrolment)

    def remove(self, label: str, examples: Collection[str] = ()) -> FewShotClassifier:
        """Return a copy without a class, or without only its `examples`, given by name or id."""
        return replace(self, enrolment=self.enrolment.without(label, examples))

    def warmed_up(self) -> FewShotClassifier:
        """Load the encoder, and any text tower, so that no later change has to wait for them."""
        with self.chain.locked() as chain:
            chain.load(self.settings, text=class_names.are_used(self.enrolment, self.bundle))
        return replace(self, enrolment=self.with_references)

    @property
    def _without_views(self) -> FewShotClassifier:
        return replace(self, settings=self.settings.replace(views=0))

    @cached_property
    def precision(self) -> str:
        """The precision in which this device encodes examples."""
        settings = self.enrolment.header.settings
        with self.chain.locked() as chain:
            chain.load(settings.replace(views=0))  # Only then is the encoder's precision known.
            return chain.run_info.precision(views=settings.views > 0)

    @cached_property
    def with_references(self) -> Enrolment:
        """The enrolment with the features of the reference pictures, which a new one lacks."""
        if self.enrolment.header.references:
            return self.enrolment
        self.enrolment.check(self.bundle, self.origin)
        with self.chain.locked() as chain:
            if not self.cache:
                return self.enrolment.with_references(chain.reference_features)
            chain.load(self.settings.replace(views=0))  # Only then is its precision known.
            key = CacheKey(originals_key(chain.run_info, self.bundle, 0, None), b"references")
            if len(found := self.cache.get(key, REFERENCES)) < REFERENCES:
                self.cache.put(key, features := chain.reference_features)
                return self.enrolment.with_references(features)
        return self.enrolment.with_references(np.array(found))


def open_classifier(
    chain: SharedChain,
    source: Path | Enrolment | None = None,
    changes: Mapping[str, object] | None = None,
    *,
    threshold: object = None,
    reader: Reader = DEFAULT_READER,
    cache: FeatureCache | None = None,
    tuned: bool = True,
    regions: Regions | None = None,
) -> FewShotClassifier:
    """Open a classifier on the bundle that `chain` runs. Every interface gets its own here.

    Args:
        chain: The bundle on its device.
        source: An enrolment's file, the folder of the adapted bundle that `chain` runs, or None for
            a classifier with no examples. An `Enrolment` is taken with its own settings, and the
            bundle is then opened only if it is needed.
        changes: Settings in the place of the file's or, with no file, of the bundle's.
        threshold: In the place of the file's.
        reader: How images are read. Its bit depth, if it has one, replaces the file's.
        cache: Where to keep the features of files.
        tuned: Whether a classifier with no examples starts from the bundle's tuned settings.
        regions: In the place of the file's named regions.
    """
    origin = source if isinstance(source, Path) else "This classifier"
    if isinstance(source, Enrolment):
        enrolment, settings = source, source.header.query_settings or source.header.settings
    elif source is None:
        bundle = chain.bundle
        settings = bundle.settings(tuned_settings(bundle) if tuned else {}, **changes or {})
        enrolment = Enrolment.empty(bundle, settings).with_defaults(
            threshold=threshold, bit_depth=reader.bit_depth
        )
    else:
        is_bundle = source.is_dir() and source.resolve() == chain.folder.resolve()
        enrolment = _of_adapted_bundle(chain.bundle) if is_bundle else Enrolment.load(source)
        settings = enrolment.settings_for(chain.bundle, source, changes or {})
    header = enrolment.header
    limit = header.threshold if threshold is None else checked_threshold(threshold)
    reader = replace(reader, bit_depth=reader.bit_depth or header.bit_depth)
    regions = header.regions if regions is None else regions
    return FewShotClassifier(chain, enrolment, settings, limit, reader, origin, cache, regions)


def _of_adapted_bundle(bundle: Bundle) -> Enrolment:
    settings = bundle.settings()
    if not head_of(bundle, settings).own_classes:
        raise InputError(
            f"{bundle.folder} is a bundle with no classes of its own. Give it as "
            f"{option('bundle')}, with a file that `onesdaug enroll` wrote."
        )
    return Enrolment.empty(bundle, settings)


def head_of(bundle: Bundle, settings: Settings) -> Head:
    """Make the head that the settings name, with any weights that the bundle stores for it."""
    classes = bundle.manifest.graphs["encode"].classes
    return make_head(settings).with_weights(bundle.head_weights(), classes)


def bundle_for(file: Path, folder: Path) -> Path:
    """Return the bundle that runs `file`: `folder`, unless `file` is itself an adapted bundle."""
    return file if (file / MANIFEST).is_file() else folder
