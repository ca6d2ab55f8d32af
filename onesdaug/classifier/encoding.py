"""From decoded images to the features of examples, with no image encoded twice."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import progress
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample, EnrolmentHeader
from onesdaug.inputs.reader import Stream
from onesdaug.runtime.chain import Chain, PreparedImage

OnViews = Callable[["InputImage", Sequence[np.ndarray]], None]
"""A callback that is given each image that gets views, with their pictures."""


@dataclass(frozen=True)
class InputImage:
    """An image that has been decoded and resized for the graphs. It is small, whatever its file."""

    prepared: PreparedImage
    path: str | None
    name: str | None
    label: str | None
    id: str
    """A hash of its pixels, if it was asked for."""


def encode_examples(
    chain: Chain,
    enrolment: Enrolment,
    images: Stream[InputImage],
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
    waiting = deque[InputImage]()

    def unknown() -> Iterator[PreparedImage]:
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
                    waiting.append(image)
                    yield image.prepared

    for embedding in chain.embed(unknown(), settings, keep_pictures=on_views is not None):
        image = waiting.popleft()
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
    return header.encoder, header.generator, header.precision, settings.views, settings.of_views
