"""Answering many episodes from stored features, a few at a time and for all variants at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from onesdaug.evaluation.variants import Variant
from onesdaug.fewshot.heads.base import FittedHead, Head
from onesdaug.fewshot.vectors import gated

_Merge = Callable[[Any, np.ndarray], np.ndarray]


def view_source(variant: Variant) -> Hashable:
    """Return a key that is equal for variants that can share their views."""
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
    """One variant's predictions for a stack of episodes."""

    classes: np.ndarray
    """(episodes, way, queries): the predicted class of each query."""
    augmented: int
    """How many of those queries got views."""


class EpisodeScorer:
    """Classifies the queries of many episodes from precomputed features."""

    def __init__(
        self, head: Head, originals: np.ndarray, views: Mapping[Hashable, np.ndarray], shot: int
    ) -> None:
        """Take features of (images, vectors, width). The keys of `views` are from `view_source`."""
        self._head = head
        self._originals = originals
        self._views = views
        self._shot = shot
        self._tables: dict[tuple[_Side, _Merge], np.ndarray] = {}

    def answers(self, variants: Sequence[Variant], episodes: np.ndarray) -> list[Answers]:
        """Return each variant's predictions for a stack of episodes from `draw_episodes`."""
        support, queries = np.split(episodes, [self._shot], 2)
        kind = type(self._head)

        @cache
        def fitted(side: _Side) -> FittedHead:
            return self._head.fit_episodes(self._merged(side, kind.merge_support, support))

        @cache
        def merged(side: _Side) -> np.ndarray:
            vectors = self._merged(side, kind.merge_queries, queries)
            return vectors.reshape(len(vectors), -1, vectors.shape[-1])

        @cache
        def classes(support_side: _Side, query_side: _Side) -> np.ndarray:
            return fitted(support_side).choose(merged(query_side)).reshape(queries.shape[:3])

        @cache
        def margins(side: _Side) -> np.ndarray:
            return fitted(side).margins(merged(_ORIGINALS)).reshape(queries.shape[:3])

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
