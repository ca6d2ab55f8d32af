#!/usr/bin/env python
"""Compare two bundles of one model on the same episodes, and with each other's support features.

    python benchmarks/compare_precision.py DATASET FP32-BUNDLE INT8-BUNDLE --per-class 40

The last two rows are what happens to an enrolment that is used at another precision. Features come
from `onesdaug eval`'s cache in each bundle, and are computed where they are missing.
"""

from __future__ import annotations

import argparse
from itertools import islice
from pathlib import Path

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.evaluation.features import DatasetFeatures
from onesdaug.evaluation.intervals import EpisodeTally
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from onesdaug.runtime.chain import Chain


def encode(folder: Path, dataset: Dataset) -> tuple[str, np.ndarray]:
    """Return the precision that a bundle ran in, and every image's features without views."""
    bundle = Bundle.open(folder)
    with Chain(bundle) as chain, FeatureCache() as cache:
        features = DatasetFeatures(chain, cache, dataset.reader.files(dataset.paths)).originals()
        return chain.run_info.precision(views=False), features[:, 0]


def count_right(support: np.ndarray, queries: np.ndarray, episode: np.ndarray, shot: int) -> int:
    """Count the queries of an episode that Euclidean prototypes classify correctly."""
    fitted = PrototypeHead().fit_means(support[episode[:, :shot]].mean(1))
    return int(
        (fitted.choose(queries[episode[:, shot:]]) == np.arange(len(episode))[:, None]).sum()
    )


def main() -> None:
    """Print the accuracy of each pairing of the two bundles' support and query features."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("bundles", type=Path, nargs=2)
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--shot", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--queries", type=int, default=15)
    given = parser.parse_args()
    dataset = load_dataset(given.dataset).first(given.per_class)
    first, second = (encode(folder, dataset) for folder in given.bundles)
    pairs = [(first, first), (second, second), (first, second), (second, first)]
    print("shot  support    queries    accuracy  change")
    for shot in given.shot:
        shape = EpisodeShape(shot=shot, queries=given.queries)
        shape.check(dataset)
        episodes = list(islice(draw_episodes(dataset, shape, [0]), given.episodes))
        right = [
            np.array([count_right(support, queries, one[..., 0], shot) for one in episodes])
            for (_, support), (_, queries) in pairs
        ]
        for (support, queries), counts in zip(pairs, right, strict=True):
            changes = EpisodeTally()
            changes.add(counts - right[0])
            change, interval = changes.percent(shape.way * shape.queries)
            accuracy = 100 * counts.mean() / (shape.way * shape.queries)
            print(
                f"{shot:<4}  {support[0]:<9}  {queries[0]:<9}  {accuracy:8.2f}  "
                f"{change:+.2f} ± {interval:.2f}"
            )


if __name__ == "__main__":
    main()
