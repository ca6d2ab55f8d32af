"""Which examples get light views, and which kinds of those a head may learn from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.inputs.images.light import EXAMPLES_A_CLASS, KINDS
from onesdaug.inputs.images.scenes import Scenes


class EncodedViews(NamedTuple):
    """The light views of one example."""

    features: np.ndarray
    """(kinds, width)."""
    fingerprint: np.ndarray
    """The example's own, by which the kinds that would hide its class are found."""


class ViewCollector:
    """Gives light views to new examples until each class has enough, and gathers their features."""

    def __init__(
        self, having: Iterable[EnrolledExample], stored: Mapping[str, EncodedViews]
    ) -> None:
        """`having` is the examples that have views already, and `stored` any that can be reused."""
        self._stored, self._having = stored, defaultdict[str, set[str]](set)
        self._vectors: dict[str, list[np.ndarray]] = {}
        for entry in having:
            self._having[entry.label].add(entry.id)

    def wants(self, entry: EnrolledExample) -> bool:
        """Take the next example, and return whether its views are to be encoded."""
        if len(self._having[entry.label]) >= EXAMPLES_A_CLASS:
            return False
        self._having[entry.label].add(entry.id)
        if entry.id in self._vectors:
            return False
        stored = self._stored.get(entry.id)
        self._vectors[entry.id] = [*stored.features, stored.fingerprint] if stored else []
        return not stored

    def add(self, id: str, vector: np.ndarray) -> None:
        """Take the next of an example's vectors, in the order of `ImageLoader.light_views`."""
        self._vectors[id].append(vector)

    def collected(self) -> dict[str, EncodedViews]:
        """Return the views of the new examples, by id."""
        return {id: EncodedViews(np.array(one[:-1]), one[-1]) for id, one in self._vectors.items()}


def first_of_each_class(entries: Iterable[EnrolledExample]) -> Iterator[EnrolledExample]:
    """Yield as many of each class's entries as get light views."""
    seen = Counter[str]()
    for entry in entries:
        seen[entry.label] += 1
        if seen[entry.label] <= EXAMPLES_A_CLASS:
            yield entry


def safe_light_views(
    owners: np.ndarray,
    labels: np.ndarray,
    originals: np.ndarray,
    views: np.ndarray,
    fingerprints: np.ndarray,
) -> LightViews:
    """Return the kinds of view that hide no class. Each array has a row for each of `owners`."""
    scenes = Scenes.of(fingerprints, labels)
    safe = views[:, np.isin(list(KINDS), scenes.safe_kinds)]
    features = np.concatenate([originals[:, None], safe], 1)
    return LightViews(tuple(scenes.safe_kinds), owners, features, scenes.is_fixed)
