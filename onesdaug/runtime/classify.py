"""Classifying the queries of one episode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.chain import Chain, Facts, Prepared, prepare
from onesdaug.runtime.decoding import load_image
from onesdaug.runtime.episodes import Episode, Example
from onesdaug.runtime.predictor import Prediction, Predictor
from onesdaug.runtime.reading import read_beforehand


@dataclass(frozen=True)
class Result:
    facts: Facts
    settings: Settings
    steps: int
    answers: list[tuple[Example, Prediction]]

    @property
    def accuracy(self) -> float | None:
        """In percent, over the queries that have a label."""
        return self._percent_right(lambda prediction: prediction.label)

    @property
    def plain_accuracy(self) -> float | None:
        return self._percent_right(lambda prediction: prediction.plain_label)

    def _percent_right(self, answer: Callable[[Prediction], str]) -> float | None:
        marks = [answer(p) == query.label for query, p in self.answers if query.label is not None]
        return 100 * sum(marks) / len(marks) if marks else None


@contextmanager
def episode_images(
    bundle: Bundle, episode: Episode, settings: Settings, progress: Progress
) -> Iterator[Iterator[Prepared]]:
    """The support's images and then the queries', all decoded before the block is entered."""

    def read(example: Example) -> Prepared:
        return prepare(bundle, load_image(example.path), settings)

    with read_beforehand(episode.support + episode.queries, read, progress) as (_, images):
        yield images


def classify(
    chain: Chain,
    episode: Episode,
    images: Iterator[Prepared],
    settings: Settings,
    progress: Progress = SILENT,
    on_views: Callable[[Example, Sequence[np.ndarray]], None] | None = None,
) -> Result:
    """`on_views` is given the generated pictures of each image that gets any, support first."""
    steps, keep, support, answers = chain.steps(settings), on_views is not None, [], []
    needed = [] if chain.bundle.fixed_classes(settings) else episode.support
    images = islice(images, len(episode.support) - len(needed), None)
    embeddings = chain.embed(islice(images, len(needed)), settings, keep_pictures=keep)
    for done, example in enumerate(needed):
        progress.update("preparing the support", done, len(episode.support))
        embedding = next(embeddings)
        support.append(embedding.features)
        if on_views and embedding.pictures:
            on_views(example, embedding.pictures)
    labels = [str(example.label) for example in episode.support]
    predictor = Predictor(chain.bundle, settings, np.array(support), labels)
    predictions = predictor.predict(chain, images, keep_pictures=keep)
    for done, query in enumerate(episode.queries):
        progress.update("classifying the queries", done, len(episode.queries))
        prediction = next(predictions)
        answers.append((query, replace(prediction, pictures=())))
        if on_views and prediction.pictures:
            on_views(query, prediction.pictures)
    return Result(chain.facts, settings, steps, answers)
