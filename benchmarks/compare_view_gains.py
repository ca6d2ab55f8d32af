#!/usr/bin/env python
"""Measure what views add to one-shot accuracy, and whether a lower precision changes that.

    onesdaug augment DATASET --bundle fp32 --noise 0 --out fp32-views
    onesdaug augment DATASET --bundle int8 --noise 0 --out int8-views
    python benchmarks/compare_view_gains.py DATASET --first fp32 fp32-views --second int8 int8-views

Each side is a bundle, whose encoder is used, and a folder of views. Generating them is the slow
part, so the same folders serve for every encoder. All rows score the same five-way episodes with
Euclidean prototypes, and an interval counts the choice of images as well as that of episodes.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.evaluation.features import classical_view
from onesdaug.evaluation.intervals import ImageTally
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from onesdaug.runtime.chain import Chain


def encode(dataset: Dataset, folder: Path, views: Path) -> tuple[str, dict[str, np.ndarray]]:
    """Return the encoder's precision, and each image's features alone and with either view."""
    bundle, images = Bundle.open(folder), [load_image(path) for path in dataset.paths]
    names = [f"{path.relative_to(dataset.origin)}.view1.png" for path in dataset.paths]
    with Chain(bundle) as chain:

        def features(pictures: Iterable[Image.Image]) -> np.ndarray:
            embedded = chain.embed(pictures, bundle.settings(views=0))
            return np.concatenate([one.features for one in embedded])

        plain = features(images)
        classical = features(classical_view(i, bundle.preprocessing.resize, 0, 0) for i in images)
        generated = features(load_image(views / name) for name in names)
        return chain.run_info.precision(views=False), {
            "plain": plain,
            "classical": (plain + classical) / 2,
            "generated": (plain + generated) / 2,
        }


def mark(features: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return (episodes, way, queries), with 1 for each query that is classified correctly."""
    chosen = [
        PrototypeHead().fit_means(features[one[:, 0]]).choose(features[one[:, 1:]])
        for one in episodes
    ]
    return (np.array(chosen) == np.arange(episodes.shape[1])[:, None]).astype(int)


def main() -> None:
    """Print each kind of view's accuracy and gain on both sides, and the change between them."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", type=Path)
    for side in ("--first", "--second"):
        parser.add_argument(side, type=Path, nargs=2, required=True, metavar=("BUNDLE", "VIEWS"))
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--queries", type=int, default=5)
    given = parser.parse_args()
    dataset, shape = load_dataset(given.dataset), EpisodeShape(queries=given.queries)
    shape.check(dataset)
    episodes = np.stack(list(islice(draw_episodes(dataset, shape, [0]), given.episodes)))[..., 0]

    def paired(differences: np.ndarray) -> str:
        tally = ImageTally(len(dataset.paths))
        tally.add(episodes, differences)
        return f"{100 * differences.mean():+.2f} ± {tally.percent():.2f}"

    first: dict[str, np.ndarray] = {}
    print("precision  views      accuracy  gain          change from the first")
    for side in (given.first, given.second):
        precision, by_kind = encode(dataset, *side)
        marks = {kind: mark(features, episodes) for kind, features in by_kind.items()}
        first = first or marks
        for kind, right in marks.items():
            gain, change = paired(right - marks["plain"]), paired(right - first[kind])
            print(f"{precision:<9}  {kind:<9}  {100 * right.mean():8.2f}  {gain}  {change}")


if __name__ == "__main__":
    main()
