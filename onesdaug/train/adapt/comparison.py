"""Adapting to each of many episodes, paired against the frozen encoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from onesdaug import progress
from onesdaug.bundle.workspace import read_record
from onesdaug.evaluation.intervals import student_interval
from onesdaug.fewshot.heads.base import FittedHead, Head
from onesdaug.fewshot.heads.logistic import LogisticHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.files import key_of, write_atomically
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from onesdaug.schema import Schema
from onesdaug.settings import SCORING
from onesdaug.train.adapt.batches import LoadedGenerator, Support, pictures_of
from onesdaug.train.adapt.fine_tuner import FineTuner
from onesdaug.train.adapt.plan import AdaptationPlan

TRAINING_VERSION = 1
"""Part of a saved result's key. Raise it when a change to this package changes the results."""


class EpisodeScore(Schema):
    """One method's accuracy on one episode, in percent."""

    name: str
    support_views: int
    query_views: int
    accuracy: float


class ComparisonRow(EpisodeScore):
    """One method's mean accuracy and its gain over the first row, in percent.

    Each `ci95` is half the width of Student's t interval over episodes.
    """

    ci95: float
    gain: float
    gain_ci95: float


class _Saved(Schema):
    version: Literal[1] = 1
    scores: list[EpisodeScore]


@dataclass(frozen=True)
class Comparison:
    """A comparison of adaptation methods with the frozen encoder, on the same episodes."""

    dataset: Dataset
    shape: EpisodeShape
    episodes: int
    seed: int
    plans: Sequence[AdaptationPlan]
    generator: LoadedGenerator | None
    """The generator of views. If there is one, each row is also measured with views."""

    def run(self, tuner: FineTuner, key: object, folder: Path) -> tuple[list[ComparisonRow], int]:
        """Score every episode, reusing the results that are saved in `folder`.

        Return the rows, and how many results had to be computed. `key` identifies the encoder.
        """
        drawn = islice(draw_episodes(self.dataset, self.shape, [self.seed]), self.episodes)
        episodes = [[[self.dataset.paths[i] for i in row] for row in e[..., 0]] for e in drawn]
        reader = self.dataset.reader
        reader.check({path for one in episodes for row in one for path in row})
        progress.update("reading the pool")
        common = key_of(key, TRAINING_VERSION, torch.__version__, self.shape.shot)
        pool, table, computed = _digests(tuner.pool.paths, reader), [], 0
        for number, paths in enumerate(episodes):
            episode = _Episode(tuner, paths, self.shape.shot, f"{number + 1}/{self.episodes}")
            images, scores = [_digests(row, reader) for row in paths], list[EpisodeScore]()
            for shaping, work in self._parts(episode, number, pool):
                path = folder / f"{key_of(common, images, shaping)}.json"
                saved = read_record(_Saved, path)
                if saved is None:
                    saved, computed = _Saved(scores=list(work())), computed + 1
                    write_atomically(path, saved.model_dump_json())
                scores += saved.scores
            table.append(scores)
        return _rows(table), computed

    def _parts(
        self, episode: _Episode, number: int, pool: str
    ) -> Iterator[tuple[object, Callable[[], Iterator[EpisodeScore]]]]:
        """Yield each separately saved job of an episode, after the values that go into its key."""
        for generator in [None, *([self.generator] if self.generator else [])]:
            views = generator and [
                generator.chain.bundle.generator_key,
                generator.settings.model_dump(exclude=set(SCORING) - {"original_weight"}),
            ]
            strength = self.plans[0].teacher_strength(self.shape.way * self.shape.shot)
            yield [views, strength], partial(episode.frozen, generator, strength)
            for plan in self.plans:
                own = plan.model_copy(update={"seed": (self.seed * 1_000_003 + number) % 2**63})
                yield [views, pool, own.model_dump()], partial(episode.adapted, generator, own)


class _Episode:
    def __init__(self, tuner: FineTuner, paths: list[list[Path]], shot: int, name: str) -> None:
        self._tuner, self._name = tuner, name
        self._paths = [[p for row in paths for p in row[s]] for s in np.s_[:shot, shot:]]
        self._labels, self._truth = (
            np.arange(len(paths)).repeat(len(side) // len(paths)) for side in self._paths
        )
        self._pictures = cache(self._read)

    def _read(self, generator: LoadedGenerator | None) -> list[np.ndarray]:
        sizing = self._tuner.encoder.pixels.preprocessing
        return [
            pictures_of(side, sizing, generator, self._tuner.pool.reader) for side in self._paths
        ]

    def frozen(self, generator: LoadedGenerator | None, strength: float) -> Iterator[EpisodeScore]:
        support, queries = map(self._tuner.features, self._pictures(generator))
        weight, views = _weight(generator), support.shape[1] - 1
        heads: dict[str, Head] = {
            "frozen, logistic head": LogisticHead(original_weight=weight, strength=strength),
            "frozen, prototypes": PrototypeHead(original_weight=weight),
        }
        for name, head in heads.items():
            yield self._score(name, views, head.fit(support, self._labels), queries)

    def adapted(
        self, generator: LoadedGenerator | None, plan: AdaptationPlan
    ) -> Iterator[EpisodeScore]:
        (shots, asked), weight = self._pictures(generator), _weight(generator)
        support, activity = Support(shots, self._labels, weight), f"{plan.method}: {self._name}"
        tuned = self._tuner.adapt(support, plan, activity)
        queries, views = self._tuner.features(asked, tuned.student.network), shots.shape[1] - 1
        for count in sorted({0, views}):
            yield self._score(plan.method, views, tuned.head, queries[:, : 1 + count])

    def _score(self, name: str, views: int, head: FittedHead, queries: np.ndarray) -> EpisodeScore:
        return EpisodeScore(
            name=name,
            support_views=views,
            query_views=queries.shape[1] - 1,
            accuracy=head.accuracy(queries, self._truth),
        )


def _weight(generator: LoadedGenerator | None) -> float:
    return generator.settings.original_weight if generator else 1.0


def _digests(paths: Sequence[Path], reader: Reader) -> str:
    return key_of([reader.file(path).digest.hex() for path in paths])


def _rows(table: list[list[EpisodeScore]]) -> list[ComparisonRow]:
    accuracies = np.array([[score.accuracy for score in scores] for scores in table])

    return [
        ComparisonRow(
            **score.model_dump(exclude={"accuracy"}),
            accuracy=column.mean(),
            ci95=student_interval(column),
            gain=(column - accuracies[:, 0]).mean(),
            gain_ci95=student_interval(column - accuracies[:, 0]),
        )
        for score, column in zip(table[0], accuracies.T, strict=True)
    ]
