"""Giving an enrolment more than examples: class names, unlabelled images and validation images."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from functools import partial

import numpy as np

from onesdaug import limits, progress
from onesdaug.bundle import Bundle
from onesdaug.classifier.encoding import embedded
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.file_cache import FileCache
from onesdaug.classifier.reading import InputImage
from onesdaug.errors import InputError, for_caller
from onesdaug.inputs.reader import Stream
from onesdaug.runtime.chain import Chain
from onesdaug.text import storable

log = logging.getLogger(__name__)


def check_names(enrolment: Enrolment, bundle: Bundle, classes: Iterable[str]) -> None:
    """Refuse a new class that would have no vector of its name, among classes that have them."""
    header = enrolment.header
    new = set(classes) - set(header.named)
    if new and header.named and header.settings.names and not bundle.reads_names:
        raise InputError(
            f"These classes use their names, and {bundle.folder} has no text tower to read the "
            f"name {min(new)!r}. Add it with the bundle that made them, or turn names off with "
            f"{for_caller('--no-names', 'names=False')}."
        )


def described(
    enrolment: Enrolment, bundle: Bundle, texts: Collection[tuple[str, str]]
) -> Enrolment:
    """Return a copy in which these classes have these descriptions, with no vectors yet."""
    if not texts:
        return enrolment
    if not (bundle.reads_names and enrolment.header.settings.names):
        raise InputError(
            "A description needs class names to be on, and a bundle with the text tower of CLIP or "
            "SigLIP, such as that of `onesdaug export --recipe edge`."
        )
    given: dict[str, str] = {}
    for label, words in texts:
        if given.setdefault(label, text := storable(words.strip() or label)) != text:
            raise InputError(f"The class {label!r} is given two descriptions. Keep one.")
        if (
            not 0 < len(label.strip()) <= limits.NAME_LENGTH
            or len(text) > limits.DESCRIPTION_LENGTH
        ):
            raise InputError(
                f"A class's name has 1 to {limits.NAME_LENGTH} characters, and its description at "
                f"most {limits.DESCRIPTION_LENGTH:,}. Correct {label[:40]!r}."
            )
    before = enrolment.header.descriptions
    kept = {
        n: v for n, v in enrolment.name_vectors.items() if given.get(n) in (None, before.get(n))
    }
    changed = enrolment.with_header(descriptions=before | given, named=[]).with_names(kept)
    limits.check_size(len(changed.counts), 0, "The enrolment")
    return changed


def name_vectors(
    enrolment: Enrolment, chain: Chain, classes: Iterable[str]
) -> dict[str, np.ndarray]:
    """Return the vectors of the enrolled names and of `classes`. Only a new one loads the tower."""
    header = enrolment.header
    missing = sorted({*classes, *enrolment.counts} - set(header.named))
    check_names(enrolment, chain.bundle, missing)
    if not (missing and header.settings.names and chain.bundle.reads_names):
        return enrolment.name_vectors
    texts = [header.descriptions.get(name, name) for name in missing]
    vectors = chain.text_encoder.encode_names(texts)
    return enrolment.name_vectors | dict(zip(missing, vectors, strict=True))


def with_unlabelled(
    enrolment: Enrolment, chain: Chain, images: Stream[InputImage], cache: FileCache | None
) -> Enrolment:
    """Return a copy with the features of these unlabelled images, in the place of earlier ones."""
    found = list[np.ndarray]()
    embed = partial(chain.embed, settings=enrolment.header.settings.replace(views=0))
    for _, embedding in embedded(images, embed, cache):
        progress.update("encoding the unlabelled images", len(found), images.total)
        found.append(embedding.features[0])
    # Copies of one image would be each other's only neighbours.
    pool = np.unique(np.reshape(found, (-1, enrolment.header.width)), axis=0)
    return enrolment.with_array("unlabelled", pool.astype(np.float32), unlabelled=len(pool))


def with_validation(enrolment: Enrolment, found: EncodedExamples) -> Enrolment:
    """Return a copy with the features of these validation images, in the place of earlier ones."""
    entries, examples = found.entries, {entry.id for entry in enrolment.header.examples}
    others = [entry for entry in entries if not enrolment.counts.get(entry.label)]
    copies = [entry for entry in entries if entry.id in examples]
    if len({*others, *copies}) == len(set(entries)):
        raise InputError(
            "No validation image can be used: each is an example too, or is of a class that has "
            "no examples. Give other photos, with the examples' class names."
        )
    if others:
        log.warning(
            f"{len(others):,} validation images are of classes that have no examples, such as "
            f"{others[0].label!r}. They are not used while that is so."
        )
    if copies:
        log.warning(
            f"{len(copies):,} validation images are examples too, such as {copies[0].label}/"
            f"{copies[0].name}. They are not used for validation."
        )
    return enrolment.with_array("validation", found.features, validation=entries)
