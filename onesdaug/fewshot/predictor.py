"""A head that has been fitted to its examples, answering a stream of images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.vectors import gated, softmax, unit
from onesdaug.runtime.chain import Chain, Embedding, PreparedImage

UNKNOWN = "unknown"
_GROUP = 64
"""The most images to collect before applying the gate, so that those it picks fill batches."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image: its class, each class's probability, and how clear it was."""

    label: str
    scores: dict[str, float]
    plain_label: str
    """The answer without augmentation."""
    views: int
    margin: float
    """How clearly the original image belongs to its best class. The gate is a threshold on it."""
    distance: float
    """Cosine distance to the nearest class mean, from 0 to 2. Other classes do not affect it."""
    pictures: Sequence[np.ndarray] = ()

    def is_unknown(self, threshold: float | None) -> bool:
        """Return whether the image is farther than `threshold` from every class."""
        return threshold is not None and self.distance > threshold

    def document(self, image: str, threshold: float | None = None) -> dict[str, object]:
        """Return the prediction as JSON values, with the label `unknown` past `threshold`."""
        unknown = self.is_unknown(threshold)
        return {
            "image": image,
            "label": UNKNOWN if unknown else self.label,
            "scores": self.scores,
            "views": self.views,
            "margin": self.margin,
            "distance": self.distance,
            "unknown": unknown,
            "plain_label": self.plain_label,
        }


class Predictor:
    """Classifies images with a head and its examples. It is immutable, so threads may share it."""

    def __init__(
        self,
        head: Head,
        settings: Settings,
        support: np.ndarray,
        labels: Sequence[str],
        order: Iterable[str] | None = None,
    ) -> None:
        """Fit the head to `support`, of (images, 1 + views, width), with a label for each image.

        The classes are in the given `order`, or else in that of their first labels.
        """
        head.check_installed()
        self.settings = settings
        self.classes = head.classes_for(order or labels)
        if len(self.classes) < 2:
            raise InputError(
                f"Classifying needs two classes to choose between, and there "
                f"{'is one' if self.classes else 'are none'}. Enrol more."
            )
        numbers = {name: number for number, name in enumerate(self.classes)}
        support, numbered = head.condense(support, np.array([numbers[label] for label in labels]))
        self._head = head
        self._fitted = head.fit(support, numbered)
        self._without_views = head.fit(support[:, :1], numbered)
        self._directions = head.class_directions(support, numbered)

    @classmethod
    def of(cls, head: Head, settings: Settings, enrolment: Enrolment) -> Predictor:
        """Fit the head to an enrolment's examples, with the classes in the order of their names."""
        labels = [entry.label for entry in enrolment.header.examples]
        return cls(head, settings, enrolment.features, labels, enrolment.counts)

    @classmethod
    def if_ready(cls, head: Head, settings: Settings, enrolment: Enrolment) -> Predictor | None:
        """Fit as `of` does, or return None if there are fewer than two classes."""
        ready = len(head.classes_for(enrolment.counts)) > 1
        return cls.of(head, settings, enrolment) if ready else None

    def check_threshold(self, threshold: float | None, answer: str = UNKNOWN) -> None:
        """Refuse a threshold outside 0 to 2, or one whose `answer` is also a class's name."""
        if threshold is not None and not 0 <= threshold <= 2:
            raise InputError(f"The threshold is a distance from 0 to 2 (got {threshold}).")
        if threshold is not None and answer in self.classes:
            raise InputError(
                f"A class is named {answer!r}, which is also the threshold's answer. Rename the "
                "class, or leave out the threshold."
            )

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
                yield from self._answers(batch)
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
            yield from self._answers(found)

    def _margins(self, originals: np.ndarray) -> np.ndarray:
        return self._fitted.margins(self._head.merge_queries(originals))

    def _answers(self, embeddings: list[Embedding]) -> Iterator[Prediction]:
        head, originals = self._head, np.stack([one.features[:1] for one in embeddings])
        plain, margins = self._without_views.logits(originals).argmax(-1), self._margins(originals)
        for one, plain_class, margin in zip(embeddings, plain, margins, strict=True):
            (logits,) = self._fitted.logits(one.features[None])
            cosine = (self._directions @ unit(head.merge(one.features))).max()
            yield Prediction(
                self.classes[logits.argmax()],
                dict(zip(self.classes, softmax(logits).tolist(), strict=True)),
                self.classes[plain_class],
                len(one.features) - 1,
                float(margin),
                max(0.0, 1 - float(cosine)),
                one.pictures,
            )


def describe(chain: Chain, settings: Settings) -> dict[str, object]:
    """Return how predictions are made, as the first fields of each JSON document of them."""
    return {
        "backend": chain.run_info.backend,
        "device": chain.run_info.device,
        "precision": chain.run_info.precision(views=settings.views > 0),
        "weights": chain.bundle.manifest.weights,
        "noise": settings.noise,
        "steps": chain.steps(settings),
        "seed": settings.seed,
        "settings": settings.model_dump(),
    }
