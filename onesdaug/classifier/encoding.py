"""From decoded images to the features of examples, with no image encoded twice."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import progress
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample, EnrolmentHeader
from onesdaug.classifier.file_cache import FileCache
from onesdaug.classifier.reading import InputImage
from onesdaug.inputs.reader import Stream
from onesdaug.runtime.chain import Chain, Embedding, PreparedImage

OnViews = Callable[[InputImage, Sequence[np.ndarray]], None]
"""A callback that is given each image that gets views, with their pictures."""
Embed = Callable[[Iterator[PreparedImage]], Iterator[Embedding]]


def embedded(
    images: Iterable[InputImage], embed: Embed, cache: FileCache | None
) -> Iterator[tuple[InputImage, Embedding]]:
    """Yield each image with its features, in order. Those that are new are put in the cache."""
    waiting = deque[InputImage]()

    def prepared(run: Iterable[InputImage]) -> Iterator[PreparedImage]:
        for image in run:
            assert image.prepared is not None
            waiting.append(image)
            yield image.prepared

    for are_new, run in groupby(images, lambda image: image.features is None):
        if not are_new:
            yield from ((one, Embedding(np.asarray(one.features), [])) for one in run)
            continue
        for embedding in embed(prepared(run)):
            image = waiting.popleft()
            if cache and image.slot:
                cache.put(image.slot, embedding.features)
            yield image, embedding


def encode_examples(
    chain: Chain,
    enrolment: Enrolment,
    images: Stream[InputImage],
    cache: FileCache | None,
    earlier: Enrolment | None = None,
    on_views: OnViews | None = None,
) -> EncodedExamples:
    """Augment and encode labelled images as the enrolment's examples were.

    `earlier` is another source of features, which is used if they were made in the same way.
    """
    settings, precision = enrolment.header.settings, None
    if images.total != 0:
        precision = precision_of(chain, settings)
    alike = earlier and _made_with(earlier.header) == _made_with(
        enrolment.header.model_copy(update={"precision": precision})
    )
    stores = [earlier, enrolment] if earlier and alike else [enrolment]
    entries, known = list[EnrolledExample](), dict[str, Any]()

    def unknown() -> Iterator[InputImage]:
        for image in images:
            progress.update("enrolling", len(entries), images.total)
            name = (
                image.name or Path(image.path or str(len(enrolment.features) + len(entries))).name
            )
            entries.append(EnrolledExample.of(str(image.label), name, image.id))
            if image.id not in known:
                stored = (store.features_of(image.id) for store in stores)
                known[image.id] = next((one for one in stored if one is not None), None)
                if known[image.id] is None:
                    yield image

    embed = partial(chain.embed, settings=settings, keep_pictures=on_views is not None)
    for image, embedding in embedded(unknown(), embed, cache):
        known[image.id] = embedding.features
        if on_views and embedding.pictures:
            on_views(image, embedding.pictures)
    features = np.array([known[entry.id] for entry in entries], np.float32)
    return EncodedExamples(entries, features.reshape(-1, *enrolment.features.shape[1:]), precision)


def precision_of(chain: Chain, settings: Settings) -> str:
    """Return the precision in which the chain makes features with these settings."""
    chain.load(settings.replace(views=0))  # Only then is the encoder's precision known.
    return chain.run_info.precision(views=settings.views > 0)


def _made_with(header: EnrolmentHeader) -> tuple[object, ...]:
    settings = header.settings
    of_views = header.generator, settings.views, settings.of_views
    return header.encoder, header.precision, header.region, header.shrinks_first, of_views
