"""Classifying the queries of one episode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.episodes import Episode, Example
from onesdaug.runtime.heads import Head, gated, softmax
from onesdaug.runtime.images import load_image


@dataclass(frozen=True)
class Prediction:
    query: Example
    label: str
    scores: dict[str, float]
    plain_label: str
    """The answer without augmentation."""
    views: int
    margin: float
    """Of the original image, which the gate compares with its threshold."""


@dataclass(frozen=True)
class Result:
    backend: str
    device: str
    weights: str
    settings: Settings
    steps: int
    predictions: list[Prediction]

    @property
    def accuracy(self) -> float | None:
        """In percent, over the queries that have a label."""
        return self._percent_right([p.label for p in self.predictions])

    @property
    def plain_accuracy(self) -> float | None:
        return self._percent_right([p.plain_label for p in self.predictions])

    def _percent_right(self, answers: list[str]) -> float | None:
        truths = [p.query.label for p in self.predictions]
        marks = [a == t for a, t in zip(answers, truths, strict=True) if t is not None]
        return 100 * sum(marks) / len(marks) if marks else None


def classify(
    chain: Chain,
    episode: Episode,
    settings: Settings,
    progress: Progress = SILENT,
    on_views: Callable[[Example, list[np.ndarray]], None] | None = None,
) -> Result:
    """`on_views` is given the generated pictures of each image that gets any, support first."""
    head, steps = Head.of(chain.bundle, settings), chain.steps(settings)

    def embed(activity: str, examples: list[Example], how: Settings, skip: int = 0) -> np.ndarray:
        images = (load_image(example.path) for example in examples)
        embeddings = chain.embed(images, how, keep_pictures=on_views is not None, skip=skip)
        found = []
        for done, example in enumerate(examples):
            progress.update(activity, done, len(examples))
            embedding = next(embeddings)
            found.append(embedding.features)
            if on_views and how.views:
                on_views(example, embedding.pictures)
        return np.stack(found)

    numbers = {name: number for number, name in enumerate(episode.classes)}
    labels = np.array([numbers[str(example.label)] for example in episode.support])
    support = embed("preparing the support", episode.support, settings)
    originals = embed("encoding the queries", episode.queries, settings.replace(views=0))
    prototypes = head.fit(support, labels)
    plain = head.logits(originals, head.fit(support[:, :1], labels))
    logits = head.logits(originals, prototypes)
    margins = head.margins(head.merge_queries(originals), prototypes)
    views = settings.views * gated(margins, settings.gate)
    if len(rows := np.flatnonzero(views)):
        more = embed("augmenting the queries", [episode.queries[row] for row in rows], settings, 1)
        logits[rows] = head.logits(np.concatenate([originals[rows], more], 1), prototypes)
    predictions = [
        Prediction(
            query,
            episode.classes[logits[row].argmax()],
            dict(zip(episode.classes, softmax(logits[row]).tolist(), strict=True)),
            episode.classes[plain[row].argmax()],
            int(views[row]),
            float(margins[row]),
        )
        for row, query in enumerate(episode.queries)
    ]
    backend = chain.device.backend
    return Result(
        backend.name, backend.device, chain.bundle.manifest.weights, settings, steps, predictions
    )
