"""Classifying the queries of one episode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.episodes import Episode, Example
from onesdaug.runtime.heads import Head, softmax
from onesdaug.runtime.images import load_image


@dataclass(frozen=True)
class Prediction:
    query: Example
    label: str
    scores: dict[str, float]
    plain_label: str
    """The answer without augmentation."""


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
    """`on_views` is given the generated pictures of each image, support first."""
    examples = episode.support + episode.queries
    head, steps = Head.of(chain.bundle, settings), chain.steps(settings)
    images = (load_image(example.path) for example in examples)
    embeddings = chain.embed(images, settings, keep_pictures=on_views is not None)
    found = []
    for done, example in enumerate(examples):
        progress.update("augmenting" if settings.views else "encoding", done, len(examples))
        embedding = next(embeddings)
        found.append(embedding.features)
        if on_views:
            on_views(example, embedding.pictures)

    support, queries = np.split(np.stack(found), [len(episode.support)])
    numbers = {name: number for number, name in enumerate(episode.classes)}
    labels = np.array([numbers[str(example.label)] for example in episode.support])
    augmented, plain = (
        head.logits(support[:, used], labels, queries[:, used]) for used in (slice(None), slice(1))
    )
    predictions = [
        Prediction(
            query,
            episode.classes[scores.argmax()],
            dict(zip(episode.classes, softmax(scores).tolist(), strict=True)),
            episode.classes[plain_scores.argmax()],
        )
        for query, scores, plain_scores in zip(episode.queries, augmented, plain, strict=True)
    ]
    backend = chain.device.backend
    return Result(
        backend.name, backend.device, chain.bundle.manifest.weights, settings, steps, predictions
    )
