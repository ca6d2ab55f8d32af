"""Answering many episodes from stored features, a few at a time and for all variants at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from onesdaug.bench.accuracy.variants import Variant
from onesdaug.runtime.heads import Head, gated

_Merge = Callable[[Any, np.ndarray], np.ndarray]


def view_source(variant: Variant) -> Hashable:
    """Equal for variants that can share their views."""
    return variant.origin, *variant.settings.of_views.items()


@dataclass(frozen=True)
class _Side:
    """The supports or the queries of a variant."""

    source: Hashable
    views: int
    original_weight: float
    oracle: bool

    @classmethod
    def of(cls, variant: Variant, views: int) -> _Side:
        if not views:
            return _ORIGINALS
        weight = variant.settings.original_weight
        return cls(view_source(variant), views, weight, variant.origin == "oracle")


_ORIGINALS = _Side(None, 0, 1.0, False)


@dataclass(frozen=True)
class Answers:
    classes: np.ndarray
    """(episodes, way, queries)."""
    augmented: int
    """How many of those queries got views."""


class Scorer:
    def __init__(
        self, head: Head, originals: np.ndarray, views: Mapping[Hashable, np.ndarray], shot: int
    ) -> None:
        """The features are (images, vectors, width), and `views` is by `view_source`."""
        self._head = head
        self._originals = originals
        self._views = views
        self._shot = shot
        self._tables: dict[tuple[_Side, _Merge], np.ndarray] = {}

    def answers(self, variants: Sequence[Variant], episodes: np.ndarray) -> list[Answers]:
        """For each variant, from a stack of what `draw_episodes` gives."""
        support, queries = np.split(episodes, [self._shot], 2)
        kind = type(self._head)

        @cache
        def prototypes(side: _Side) -> np.ndarray:
            return self._head.from_shots(self._merged(side, kind.merge_support, support))

        @cache
        def merged(side: _Side) -> np.ndarray:
            return self._merged(side, kind.merge_queries, queries)

        @cache
        def classes(support: _Side, queries: _Side) -> np.ndarray:
            return self._head.answers(merged(queries), prototypes(support))

        @cache
        def margins(support: _Side) -> np.ndarray:
            flat = merged(_ORIGINALS).reshape(len(queries), -1, self._originals.shape[-1])
            return self._head.margins(flat, prototypes(support)).reshape(queries.shape[:3])

        def answer(one: Variant) -> Answers:
            side, gate = _Side.of(one, one.support_views), one.settings.gate
            found = classes(side, _Side.of(one, one.query_views))
            if gate >= 1 or not one.query_views:
                return Answers(found, found.size * bool(one.query_views))
            chosen = gated(margins(side), gate)
            return Answers(np.where(chosen, found, classes(side, _ORIGINALS)), int(chosen.sum()))

        return [answer(one) for one in variants]

    def _merged(self, side: _Side, merge: _Merge, images: np.ndarray) -> np.ndarray:
        head = replace(self._head, original_weight=side.original_weight)
        if side.oracle:  # Its views change from episode to episode, and are merged as they come.
            return head.merge(self._merged(_ORIGINALS, merge, images[..., : 1 + side.views, None]))
        if (side, merge) not in self._tables:
            views = [self._views[side.source][:, : side.views]] if side.views else []
            self._tables[side, merge] = merge(head, np.concatenate([self._originals, *views], 1))
        return self._tables[side, merge].take(images[..., 0], 0)


class Tally:
    """A mean over episodes and its 95% interval, in constant memory. It counts, so it is exact."""

    def __init__(self) -> None:
        self._episodes = self._sum = self._squares = 0

    def add(self, counts: np.ndarray) -> None:
        self._episodes += len(counts)
        self._sum += int(counts.sum())
        self._squares += int(np.square(counts).sum())

    def percent(self, of: float) -> tuple[float, float]:
        """The interval is 1.96 standard errors, from the population's deviation, as in FEAT."""
        spread = math.sqrt(self._episodes * self._squares - self._sum**2) / self._episodes
        scale = 100 / of
        return scale * self._sum / self._episodes, scale * 1.96 * spread / self._episodes**0.5


class ImageTally:
    """A gain's 95% interval over the choice of images, which more episodes do not narrow.

    Each image is a cluster of the answers that it took part in, as the query or as a support.
    """

    def __init__(self, images: int) -> None:
        self._sums, self._counts = np.zeros((2, images))
        self._total = self._answers = 0

    def add(self, episodes: np.ndarray, gains: np.ndarray) -> None:
        """`episodes` are image numbers, and `gains` are -1, 0 or 1 for each of their queries."""
        support, queries = np.split(episodes, [episodes.shape[2] - gains.shape[2]], 2)
        np.add.at(self._sums, queries, gains)
        np.add.at(self._counts, queries, 1)
        np.add.at(self._sums, support, gains.sum((1, 2), keepdims=True))
        np.add.at(self._counts, support, gains[0].size)
        self._total += int(gains.sum())
        self._answers += gains.size

    def percent(self) -> float:
        pulls = self._sums - self._counts * self._total / self._answers
        return 196 * float(np.linalg.norm(pulls)) / self._answers
