"""The classifier that the command line, the server and the Python API all call."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import limits, progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import MANIFEST
from onesdaug.bundle.settings import Settings
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.classifier import knowledge
from onesdaug.classifier.encoding import OnViews, embedded, encode_examples, precision_of
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.file_cache import FileCache
from onesdaug.classifier.reading import InputImage, Reading
from onesdaug.classifier.references import reference_features
from onesdaug.errors import InputError, option
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.predictor import Predictor
from onesdaug.fewshot.result import Result
from onesdaug.fewshot.suggesting import suggest
from onesdaug.fewshot.unknown import Threshold, checked_threshold
from onesdaug.inputs.clips import with_frames
from onesdaug.inputs.decoding import ImageLike
from onesdaug.inputs.labels import classes_of
from onesdaug.inputs.reader import DEFAULT_READER, Reader, Source, Stream
from onesdaug.runtime.chain import Chain, Embedding, PreparedImage
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.text import class_name

log = logging.getLogger(__name__)
Sources = Iterable[Source | ImageLike]
_GATED_AT_ONCE = 64
"""The most waiting images to gate together, so that those which get views fill batches."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A bundle, labelled examples and the head that is fitted to them.

    It is immutable, so threads may share it, and a change that fails loses nothing. Each change
    returns a new classifier. The device opens, and the head is fitted, when they are first needed.
    """

    chain: SharedChain
    enrolment: Enrolment
    settings: Settings
    """The settings for queries. Those of the examples are in the enrolment."""
    threshold: Threshold = "auto"
    """When an image is unknown."""
    reader: Reader = DEFAULT_READER
    origin: object = "This classifier"
    """What to call it in messages."""
    class_order: Sequence[str] = ()
    """The order of the scores, if it is not that of the classes' names."""
    as_published: bool = False
    """Whether the head gets every example, near copies too, as in the papers' episodes."""
    cache: FileCache | None = None
    """Where the features of files are kept between runs, if they are."""

    @classmethod
    def new(
        cls,
        chain: SharedChain,
        changes: Mapping[str, object],
        threshold: object = None,
        reader: Reader = DEFAULT_READER,
        *,
        tuned: bool = True,
    ) -> Classifier:
        """Make one with no examples. `changes` override the tuned settings or the recipe's."""
        bundle = chain.bundle
        settings = bundle.settings(tuned_settings(bundle) if tuned else {}, **changes)
        empty = Enrolment.empty(bundle, settings)
        stored = empty.with_defaults(threshold=threshold, bit_depth=reader.bit_depth)
        return cls(chain, stored, settings, stored.header.threshold, reader)

    @classmethod
    def open(
        cls,
        file: Path,
        chain: SharedChain,
        changes: Mapping[str, object],
        threshold: object = None,
        reader: Reader = DEFAULT_READER,
    ) -> Classifier:
        """Open an enrolment, or the adapted bundle that `chain` runs.

        `changes`, `threshold` and the reader's bit depth override what the file stores.
        """
        if file.is_dir() and file.resolve() == chain.folder.resolve():
            enrolment = cls.new(chain, {}, tuned=False).enrolment
            if not head_of(chain.bundle, enrolment.header.settings).own_classes:
                raise InputError(
                    f"{file} is a bundle with no classes of its own. Give it as "
                    f"{option('bundle')}, with a file that `onesdaug enroll` wrote."
                )
        else:
            enrolment = Enrolment.load(file)
        return cls(
            chain,
            enrolment,
            enrolment.settings_for(chain.bundle, file, changes),
            enrolment.header.threshold if threshold is None else checked_threshold(threshold),
            replace(reader, bit_depth=reader.bit_depth or enrolment.header.bit_depth),
            file,
        )

    @property
    def bundle(self) -> Bundle:
        """The stored bundle."""
        return self.chain.bundle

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
        """Whether it has the two classes that classifying needs."""
        return len(self.classes) > 1

    @cached_property
    def predictor(self) -> Predictor:
        """The fitted head. Reading it raises `InputError` unless the classifier `is_ready`."""
        examples = self._with_references.named_examples(self.settings)
        examples = replace(examples, classes=self.classes, as_published=self.as_published)
        return Predictor(self.head, self.settings, examples)

    @cached_property
    def _with_references(self) -> Enrolment:
        """The enrolment with its references. A file from before version 4 needs the device."""
        if self.enrolment.header.references:
            return self.enrolment
        self.enrolment.check(self.bundle, self.origin)
        with self.chain.turn() as chain:
            return self.enrolment.with_references(reference_features(chain))

    def fitted(self) -> Classifier:
        """Fit the head now if there are enough classes, so that any failure shows here."""
        if self.is_ready:
            _ = self.predictor
        return self

    def with_options(self, threshold: object, reader: Reader | None = None) -> Classifier:
        """Return a copy with this threshold and reader, which shares the fitted head."""
        checked = checked_threshold(threshold)
        self.predictor.boundary(checked)
        other = replace(self, threshold=checked, reader=reader or self.reader)
        vars(other).update(head=self.head, predictor=self.predictor)
        return other

    def read(self, sources: Sources, *, identify: bool = False) -> Stream[InputImage]:
        """Decode and resize queries, for `answer`. It needs no device."""
        return self._read(sources, self.settings, identify)

    def answer(
        self, images: Iterable[InputImage], on_views: OnViews | None = None
    ) -> Iterator[Result[str]]:
        """Yield each image's result in order, in constant memory however many there are.

        Images that are already waiting run in batches. One from a live source is answered before
        the next is asked for.
        """
        self.enrolment.check(self.bundle, self.origin)
        _ = self.predictor  # Before any turn, since fitting may take one.
        stream = images if isinstance(images, Stream) else Stream(iter(images))
        runs: Iterable[Iterable[InputImage]] = (
            ([one] for one in stream) if stream.live else [stream]
        )
        results = (
            result
            for run in runs
            for result in self.chain.in_turns(partial(self._results, run, on_views))
        )
        for done, result in enumerate(results, 1):
            progress.update("classifying", done, stream.total)
            yield result

    def classify(self, sources: Sources) -> Iterator[Result[str]]:
        """Read images and yield their results. It is `read` followed by `answer`."""
        return self.answer(self.read(sources))

    def embed(self, sources: Sources) -> Iterator[np.ndarray]:
        """Yield the features of each image and all its views, as (1 + views, width)."""
        return (features for _, features in self.encoded(self.read(sources)))

    def encoded(self, images: Iterable[InputImage]) -> Iterator[tuple[InputImage, np.ndarray]]:
        """Yield each image that `read` gave, with what `embed` gives for it."""
        found = self.chain.in_turns(
            lambda chain: embedded(images, partial(chain.embed, settings=self.settings), self.cache)
        )
        return ((image, embedding.features) for image, embedding in found)

    def suggest(self, sources: Sources, count: int) -> list[int]:
        """Return the numbers of the images that are most worth labelling next, the best first."""
        plain = replace(self, settings=self.settings.replace(views=0))
        features = np.array(list(plain.embed(sources))).reshape(-1, 1, self.bundle.width)
        return self.suggest_among(features, count)

    def suggest_among(self, features: np.ndarray, count: int) -> list[int]:
        """Do what `suggest` does, for features of (images, 1, width)."""
        knows = self.is_ready and len(features)
        doubts = self.predictor.answers(features, self.threshold).doubts if knows else None
        return suggest(features[:, 0], self.enrolment.features[:, 0], count, doubts)

    def describe(self) -> dict[str, Any]:
        """Load the graphs, and return how results are made, as the first keys of their JSON."""
        settings, then = self.settings, self.enrolment.header.precision
        with self.chain.turn() as chain:
            chain.load(settings)
            now = precision_of(chain, self.enrolment.header.settings)
            run_info, steps = chain.run_info, chain.steps(settings)
        if then not in (None, now):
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

    def add(
        self,
        examples: Sequence[Source] = (),
        *,
        descriptions: Mapping[str, str] | None = None,
        validation: Sequence[Source] = (),
        unlabelled: Sequence[ImageLike] | None = None,
        earlier: Enrolment | None = None,
        on_views: OnViews | None = None,
    ) -> Classifier:
        """Return a copy that also knows these examples and descriptions.

        Validation and unlabelled images replace any earlier ones. `earlier` is an enrolment whose
        features may be reused.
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
        described = knowledge.described(
            self.enrolment, self.bundle, [(names[label], text) for label, text in texts.items()]
        )
        reader = self.reader.with_depth_of(one.image for one in examples)
        if reader.bit_depth != self.reader.bit_depth:
            log.info(f"The examples' pixels fill {reader.bit_depth} bits, so all are read so.")
            described = described.validated(bit_depth=reader.bit_depth)
        grown = replace(self, enrolment=described, reader=reader)
        new, checks = grown.read_examples(examples), grown.read_examples(validation)
        pool = grown._read(unlabelled or (), self.settings.replace(views=0), identify=False)
        enrolment = grown.join([grown.encode(new, earlier, on_views)]).enrolment
        with self.chain.turn() as chain:
            if validation:
                found = encode_examples(chain, enrolment, checks, self.cache)
                enrolment = knowledge.with_validation(enrolment, found)
            if unlabelled is not None:
                enrolment = knowledge.with_unlabelled(enrolment, chain, pool, self.cache)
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
        knowledge.check_names(self.enrolment, self.bundle, classes)

    def read_examples(self, sources: Iterable[Source]) -> Stream[InputImage]:
        """Decode and resize labelled images, for `encode`. It needs no device."""
        return self._read(sources, self.enrolment.header.settings, identify=True)

    def encode(
        self,
        examples: Stream[InputImage],
        earlier: Enrolment | None = None,
        on_views: OnViews | None = None,
    ) -> EncodedExamples:
        """Do the device's part of `add`: the examples' features, and the classes' names."""
        with self.chain.turn() as chain:
            found = encode_examples(chain, self.enrolment, examples, self.cache, earlier, on_views)
            labels = {entry.label for entry in found.entries}
            names = knowledge.name_vectors(self.enrolment, chain, labels)
            references = None if self.enrolment.header.references else reference_features(chain)
            return replace(found, names=names, references=references)

    def join(self, parts: Sequence[EncodedExamples]) -> Classifier:
        """Return a copy with the examples that `encode` gave. It needs no device."""
        names = {name: vector for part in parts for name, vector in part.names.items()}
        enrolment = self.enrolment.joined(parts).with_names(names)
        for references in (part.references for part in parts if part.references is not None):
            enrolment = enrolment.with_references(references)
        return replace(self, enrolment=enrolment)

    def remove(self, label: str, examples: Collection[str] = ()) -> Classifier:
        """Return a copy without a class, or without only its `examples`, given by name or id."""
        return replace(self, enrolment=self.enrolment.without(label, examples))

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

    def _read(self, sources: Sources, settings: Settings, identify: bool) -> Stream[InputImage]:
        header = self.enrolment.header
        reading = Reading(self.bundle, settings, self.reader, header, identify, self.cache)
        return self.reader.stream(with_frames(sources, self.reader), reading)

    def _results(
        self, images: Iterable[InputImage], on_views: OnViews | None, chain: Chain
    ) -> Iterator[Result[str]]:
        embed = partial(self._embeddings, chain, keep_pictures=on_views is not None)
        found = embedded(images, embed, self.cache)
        while batch := list(islice(found, chain.batch_size)):
            results = self.predictor.results([one.features for _, one in batch], self.threshold)
            for (image, embedding), result in zip(batch, results, strict=True):
                if on_views and embedding.pictures:
                    on_views(image, embedding.pictures)
                yield replace(result, image=image.name or image.path)

    def _embeddings(
        self, chain: Chain, images: Iterator[PreparedImage], *, keep_pictures: bool
    ) -> Iterator[Embedding]:
        """Yield each query's features, with those of its views if the gate gives it any."""
        settings = self.settings
        if settings.gate >= 1 or not settings.views:
            yield from chain.embed(images, settings, keep_pictures=keep_pictures)
            return
        while group := list(islice(images, min(_GATED_AT_ONCE, 8 * chain.batch_size))):
            found = list(chain.embed(group, settings.replace(views=0)))
            originals = np.stack([embedding.features for embedding in found])
            rows = np.flatnonzero(self.predictor.wants_views(originals))
            doubtful = [group[row] for row in rows]
            more = chain.embed(doubtful, settings, keep_pictures=keep_pictures, skip=1)
            for row, views in zip(rows, more, strict=True):
                found[row] = Embedding(np.vstack([originals[row], views.features]), views.pictures)
            yield from found


def head_of(bundle: Bundle, settings: Settings) -> Head:
    """Make the head that the settings name, with any weights that the bundle stores for it."""
    classes = bundle.manifest.graphs["encode"].classes
    return make_head(settings).with_weights(bundle.head_weights(), classes)


def bundle_for(file: Path, folder: Path) -> Path:
    """Return the bundle that runs `file`: `folder`, unless `file` is itself an adapted bundle."""
    return file if (file / MANIFEST).is_file() else folder


@contextmanager
def open_classifier(
    file: Path,
    bundle: Path,
    device: DeviceOptions,
    changes: Mapping[str, object],
    threshold: object,
    reader: Reader,
) -> Iterator[Classifier]:
    """Open and fit a classifier as `Classifier.open` does, on a device that closes afterwards."""
    with SharedChain(bundle_for(file, bundle), device) as chain, closing(FileCache(chain)) as cache:
        classifier = replace(Classifier.open(file, chain, changes, threshold, reader), cache=cache)
        yield classifier.with_options(classifier.threshold)
