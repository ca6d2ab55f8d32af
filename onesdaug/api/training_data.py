"""The arguments of `Classifier.fit`: checking them, and adding them to an enrolment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from PIL import Image

from onesdaug.api.images import Images, is_grey_stack, several
from onesdaug.api.labels import Label, check_lengths, example_name, label_names, labelled
from onesdaug.api.loaded import PythonWarnings
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.fewshot import knowledge
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import EnrolledExample
from onesdaug.fewshot.unlabelled import sample_pool
from onesdaug.inputs.decoding import ImageLike, as_image
from onesdaug.runtime.chain import Chain


class TrainingData:
    """Labelled images, with any descriptions, unlabelled images and validation images."""

    def __init__(
        self,
        images: Images,
        y: Iterable[Label],
        descriptions: Mapping[Any, str],
        unlabelled: Images | None,
        validation: tuple[Images, Iterable[Label]] | None,
    ) -> None:
        (labels, integers), (described, numbered) = label_names(y), label_names(descriptions)
        if labels and described and integers != numbered:
            raise InputError("The keys of descriptions must be of the same type as the labels.")
        self._labels, self._integers = labels, integers or numbered
        self._sources, self._stacked_greys = labelled(images, labels), is_grey_stack(images)
        self._texts = dict(zip(described, map(str, descriptions.values()), strict=True))
        if self._sources or labels or not (self._texts or unlabelled is not None or validation):
            check_lengths(len(self._sources), len(labels))
        if not isinstance(validation, tuple | list | None) or (validation and len(validation) != 2):
            raise InputError("validation must be a pair of images and their labels: (X, y).")
        self._unlabelled, self._validation = unlabelled, validation
        self.classes = {*labels, *self._texts}

    def empty_enrolment(self, bundle: Bundle, settings: Settings) -> Enrolment:
        """Return an enrolment with no examples, for labels and arrays of these kinds."""
        return Enrolment.empty(bundle, settings).changed(
            integer_labels=self._integers, stacked_greys=self._stacked_greys
        )

    def added_to(self, before: Enrolment, chain: Chain, bit_depth: int | None) -> Enrolment:
        """Encode all this, and return a copy of the enrolment that has it too."""
        before.check(chain.bundle, "This classifier", adding=True)
        if self.classes and self._integers != before.header.integer_labels:
            raise InputError("Labels must be all strings or all integers, as the earlier are.")
        examples = _examples(self._sources, self._labels, len(before.features), bit_depth)
        after = knowledge.described(before, chain.bundle, self._texts).adding(chain, examples)
        if self._validation:
            truth = label_names(self._validation[1])[0]
            others = labelled(self._validation[0], truth)
            check_lengths(len(others), len(truth))
            checks = _examples(others, truth, 0, bit_depth)
            after = knowledge.with_validation(after, chain, checks, len(truth), PythonWarnings())
        if self._unlabelled is not None:
            given = several(self._unlabelled, stacked_greys=after.header.stacked_greys)
            pool, _ = sample_pool(given)
            decoded = (as_image(source, bit_depth) for source in pool)
            after = knowledge.with_unlabelled(after, chain, decoded, len(pool))
        return knowledge.named(after, chain)


def _examples(
    sources: list[ImageLike], labels: list[str], first: int, bit_depth: int | None
) -> Iterator[tuple[EnrolledExample, Image.Image]]:
    for number, (source, label) in enumerate(zip(sources, labels, strict=True), first):
        image = as_image(source, bit_depth)
        yield EnrolledExample.of(label, example_name(source, number), image), image
