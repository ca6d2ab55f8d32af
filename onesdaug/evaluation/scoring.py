"""Answering many episodes from stored features, a few at a time and for all variants at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from onesdaug.classifier.light_views import safe_light_views
from onesdaug.evaluation.variants import Variant
from onesdaug.fewshot.examples import Examples
from onesdaug.fewshot.fitting import fit_with_unlabelled
from onesdaug.fewshot.heads.auto import AutoHead
from onesdaug.fewshot.heads.base import FittedEpisodes, FittedHead, Head
from onesdaug.fewshot.vectors import gated
from onesdaug.inputs.images.light import EXAMPLES_A_CLASS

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
    unlabelled: bool = False

    @classmethod
    def of(cls, variant: Variant, views: int) -> _Side:
        if not views:
            return _ORIGINALS
        weight = variant.settings.original_weight
        return cls(view_source(variant), views, weight, variant.origin == "oracle")


_ORIGINALS = _Side(None, 0, 1.0, False)


@dataclass(frozen=True)
class VariantAnswers:
    """One variant's predictions for a stack of episodes."""

    classes: np.ndarray
    """(episodes, way, queries): the predicted class of each query."""
    augmented: int
    """How many of those queries got views."""


def _described(head: Head) -> str:
    choice = head.choice("rule")
    assert choice is not None
    return f"{choice.head} {choice.strength:g}{' with names' * bool(choice.name_weight)}"


class EpisodeScorer:
    """Classifies the queries of many episodes from precomputed features."""

    def __init__(
        self,
        head: Head,
        originals: np.ndarray,
        views: Mapping[Hashable, np.ndarray],
        shot: int,
        pool: np.ndarray | None = None,
        light: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """Take features of (images, vectors, width). The keys of `views` are from `view_source`.

        `pool` is the unlabelled images' features, of (images, width), and `light` is what
        `DatasetFeatures.light` gives.
        """
        self.chosen = Counter[str]()
        """How often the auto head chose each head, in the episodes without views."""
        self._pool = pool
        self._light = light
        self._head = head
        self._originals = originals
        self._views = views
        self._shot = shot
        self._tables: dict[tuple[_Side, _Merge], np.ndarray] = {}

    def answers(
        self, variants: Sequence[Variant], episodes: np.ndarray, names: np.ndarray | None = None
    ) -> list[VariantAnswers]:
        """Return each variant's predictions for a stack of episodes from `draw_episodes`.

        `names` is the vectors of their classes' names, of (episodes, way, width).
        """
        support, queries = np.split(episodes, [self._shot], 2)
        kind, shifts = type(self._head), dict[int, np.ndarray]()

        @cache
        def fitted(side: _Side) -> FittedHead:
            alone = to_examples(replace(side, unlabelled=False))
            return self._corrected(side, support, alone, shifts) if side.unlabelled else alone

        @cache
        def to_examples(side: _Side) -> FittedHead:
            found = self._head.fit_episodes(self._merged(side, kind.merge_support, support), names)
            if side == _ORIGINALS and kind is AutoHead and isinstance(found, FittedEpisodes):
                self.chosen.update(_described(one.head) for one in found.episodes)
            return found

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

        def answer(one: Variant) -> VariantAnswers:
            if one.origin == "light":
                found = self._with_light_views(support[..., 0], names).choose(merged(_ORIGINALS))
                return VariantAnswers(found.reshape(queries.shape[:3]), 0)
            side = replace(_Side.of(one, one.support_views), unlabelled=one.unlabelled)
            gate = one.settings.gate
            found = classes(side, _Side.of(one, one.query_views))
            if gate >= 1 or not one.query_views:
                return VariantAnswers(found, found.size * bool(one.query_views))
            chosen = gated(margins(side), gate)
            return VariantAnswers(
                np.where(chosen, found, classes(side, _ORIGINALS)), int(chosen.sum())
            )

        return [answer(one) for one in variants]

    def _with_light_views(self, support: np.ndarray, names: np.ndarray | None) -> FittedHead:
        """Fit to each episode of (episodes, way, shot) with the views that `enroll` would give."""
        assert self._light is not None
        _, way, shot = support.shape
        labels, fitted = np.arange(way).repeat(shot), []
        owners = np.flatnonzero(np.arange(way * shot) % shot < EXAMPLES_A_CLASS)
        for number, images in enumerate(support.reshape(len(support), -1)):
            of_owners = (one[images[owners]] for one in (self._originals[:, 0], *self._light))
            head = self._head.with_light_views(safe_light_views(owners, labels[owners], *of_owners))
            named = head.with_names(None if names is None else names[number])
            fitted.append(named.fit(self._originals[images], labels))
        return FittedEpisodes(self._head, fitted)

    def _corrected(
        self, side: _Side, support: np.ndarray, before: FittedHead, shifts: dict[int, np.ndarray]
    ) -> FittedHead:
        """Fit the heads that were chosen `before` again, with the unlabelled images."""
        features = self._originals[support[..., : 1 + side.views * side.oracle], 0]
        if side.views and not side.oracle:
            views = self._views[side.source][support[..., 0], : side.views]
            features = np.concatenate([features, views], -2)
        count, way, shot = support.shape[:3]
        labels, fitted = np.arange(way).repeat(shot), []
        for number in range(count):
            head = (
                before.episodes[number].head if isinstance(before, FittedEpisodes) else self._head
            )
            examples = Examples(np.concatenate(features[number]), labels, unlabelled=self._pool)
            head = replace(head, original_weight=side.original_weight)
            one, shifts[number] = fit_with_unlabelled(head, examples, shifts.get(number))
            fitted.append(one)
        return FittedEpisodes(self._head, fitted)

    def _merged(self, side: _Side, merge: _Merge, images: np.ndarray) -> np.ndarray:
        head = replace(self._head, original_weight=side.original_weight)
        if side.oracle:  # Its views change from episode to episode, and are merged as they come.
            return head.merge(self._merged(_ORIGINALS, merge, images[..., : 1 + side.views, None]))
        if (side, merge) not in self._tables:
            views = [self._views[side.source][:, : side.views]] if side.views else []
            self._tables[side, merge] = merge(head, np.concatenate([self._originals, *views], 1))
        return self._tables[side, merge].take(images[..., 0], 0)
