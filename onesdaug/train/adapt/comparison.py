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
from scipy import stats

from onesdaug import __version__
from onesdaug.files import file_digest, key_of, write_atomically
from onesdaug.progress import Progress
from onesdaug.runtime.datasets import Dataset
from onesdaug.runtime.decoding import ImageFile, check_images
from onesdaug.runtime.heads import Head
from onesdaug.runtime.linear_heads import LinearHead
from onesdaug.runtime.sampling import Shape, draw_episodes
from onesdaug.schema import Schema
from onesdaug.train.adapt.adaptation import Adapter
from onesdaug.train.adapt.batches import Support
from onesdaug.train.adapt.inputs import Generator, pictures_of
from onesdaug.train.adapt.plan import Plan
from onesdaug.train.adapt.student import rows_of
from onesdaug.workspace import read_record

_TRAINING = ("adaptation.py", "batches.py", "plan.py", "student.py")


class Score(Schema):
    name: str
    support_views: int
    query_views: int
    accuracy: float


class Row(Score):
    """In percent. Each `ci95` is half the width of Student's t interval over episodes."""

    ci95: float
    gain: float
    gain_ci95: float


class _Saved(Schema):
    version: Literal[1] = 1
    scores: list[Score]


@dataclass(frozen=True)
class Comparison:
    dataset: Dataset
    shape: Shape
    episodes: int
    seed: int
    plans: Sequence[Plan]
    generator: Generator | None
    """With one, each row is also measured with views."""

    def run(
        self, adapter: Adapter, key: object, folder: Path, progress: Progress
    ) -> tuple[list[Row], int]:
        """The rows, and how many results were not in `folder`. `key` names the encoder."""
        drawn = islice(draw_episodes(self.dataset, self.shape, [self.seed]), self.episodes)
        episodes = [[[self.dataset.paths[i] for i in row] for row in e[..., 0]] for e in drawn]
        check_images({path for one in episodes for row in one for path in row}, progress)
        progress.update("reading the pool")
        code = [file_digest(Path(__file__).with_name(name)) for name in _TRAINING]
        common = key_of(key, code, __version__, torch.__version__, self.shape.shot)
        pool, table, computed = _digests(adapter.pool.paths), [], 0
        for number, paths in enumerate(episodes):
            episode = _Episode(adapter, paths, self.shape.shot, f"{number + 1}/{self.episodes}")
            images, scores = [_digests(row) for row in paths], list[Score]()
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
    ) -> Iterator[tuple[object, Callable[[], Iterator[Score]]]]:
        """Each piece of an episode's work that is saved apart, with all else that shapes it."""
        for generator in [None, *([self.generator] if self.generator else [])]:
            views = generator and [
                generator.chain.bundle.generator_key,
                generator.settings.model_dump(exclude={"gate", "head", "metric", "temperature"}),
            ]
            strength = self.plans[0].teacher_strength(self.shape.way * self.shape.shot)
            yield [views, strength], partial(episode.frozen, generator, strength)
            for plan in self.plans:
                own = plan.model_copy(update={"seed": (self.seed * 1_000_003 + number) % 2**63})
                yield [views, pool, own.model_dump()], partial(episode.adapted, generator, own)


class _Episode:
    def __init__(self, adapter: Adapter, paths: list[list[Path]], shot: int, name: str) -> None:
        self._adapter, self._name = adapter, name
        self._paths = [[p for row in paths for p in row[s]] for s in np.s_[:shot, shot:]]
        self._labels, self._truth = (
            np.arange(len(paths)).repeat(len(side) // len(paths)) for side in self._paths
        )
        self._pictures = cache(self._read)

    def _read(self, generator: Generator | None) -> list[np.ndarray]:
        how = self._adapter.encoder.pixels.preprocessing
        return [pictures_of(side, how, generator) for side in self._paths]

    def frozen(self, generator: Generator | None, strength: float) -> Iterator[Score]:
        support, queries = map(self._adapter.features, self._pictures(generator))
        weight, views = _weight(generator), support.shape[1] - 1
        heads = {
            "frozen, logistic head": LinearHead(original_weight=weight, strength=strength),
            "frozen, prototypes": Head(original_weight=weight),
        }
        for name, head in heads.items():
            yield self._score(name, views, head, head.fit(support, self._labels), queries)

    def adapted(self, generator: Generator | None, plan: Plan) -> Iterator[Score]:
        (shots, asked), weight = self._pictures(generator), _weight(generator)
        support, activity = Support(shots, self._labels, weight), f"{plan.method}: {self._name}"
        student = self._adapter.adapt(support, plan, activity).student
        queries, views = self._adapter.features(asked, student.network), shots.shape[1] - 1
        for count in sorted({0, views}):
            head, rows = LinearHead(original_weight=weight), rows_of(student.head)
            yield self._score(plan.method, views, head, rows, queries[:, : 1 + count])

    def _score(
        self, name: str, views: int, head: Head, fitted: np.ndarray, queries: np.ndarray
    ) -> Score:
        right = head.logits(queries, fitted).argmax(1) == self._truth
        return Score(
            name=name,
            support_views=views,
            query_views=queries.shape[1] - 1,
            accuracy=100 * float(right.mean()),
        )


def _weight(generator: Generator | None) -> float:
    return generator.settings.original_weight if generator else 1.0


def _digests(paths: Sequence[Path]) -> str:
    return key_of([ImageFile.at(path).digest.hex() for path in paths])


def _rows(table: list[list[Score]]) -> list[Row]:
    accuracies = np.array([[score.accuracy for score in scores] for scores in table])

    def interval(values: np.ndarray) -> float:
        return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))

    return [
        Row(
            **score.model_dump(exclude={"accuracy"}),
            accuracy=column.mean(),
            ci95=interval(column),
            gain=(column - accuracies[:, 0]).mean(),
            gain_ci95=interval(column - accuracies[:, 0]),
        )
        for score, column in zip(table[0], accuracies.T, strict=True)
    ]
