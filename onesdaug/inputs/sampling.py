"""Drawing random episodes from a dataset, and a sample from a pool of unlabelled images."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TypeVar

import numpy as np

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.datasets import Dataset, unlabelled_images
from onesdaug.inputs.reader import Reader

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class EpisodeShape:
    """An episode's number of classes (way), and of supports (shot) and queries in each."""

    way: int = 5
    shot: int = 1
    queries: int = 15
    """The number of queries of each class."""

    @property
    def per_class(self) -> int:
        """The number of images of each class: supports and queries together."""
        return self.shot + self.queries

    def check(self, dataset: Dataset, spares: int = 0) -> None:
        """Refuse a dataset with too few classes, or with too few images in any class."""
        if len(dataset.classes) < self.way:
            raise InputError(
                f"A {self.way}-way episode needs {self.way} classes, and {dataset.origin} has "
                f"{len(dataset.classes)}. Lower --way, or add classes."
            )
        needed = self.per_class * (1 + spares)
        short = {name: len(files) for name, files in dataset.classes.items() if len(files) < needed}
        if short:
            oracle = f", and {self.per_class * spares} others as oracle views" if spares else ""
            named = ", ".join(f"{name} has {count}" for name, count in list(short.items())[:5])
            raise InputError(
                f"An episode needs {needed} images of a class ({self.shot} support and "
                f"{self.queries} query{oracle}). {len(short)} of the {len(dataset.classes)} "
                f"classes of {dataset.origin} have fewer: {named}. Lower --shot or --queries, or "
                "give those classes more images."
            )


def draw_episodes(
    dataset: Dataset, shape: EpisodeShape, seed: Sequence[int], spares: int = 0
) -> Iterator[np.ndarray]:
    """Yield random episodes without end, as image numbers of (way, shot + queries, 1 + spares).

    Supports come first. After each image come its spares: others of its class, none of them twice
    in an episode. They have a random stream of their own, so the episodes are the same with any
    number of them.
    """
    random, spare_random = np.random.default_rng(list(seed)).spawn(2)
    counts, size = dataset.counts.tolist(), shape.per_class
    starts = np.cumsum(counts) - counts
    while True:
        classes = random.choice(len(counts), shape.way, replace=False)
        episode = np.empty((shape.way, size, 1 + spares), np.intp)
        for images, label in zip(episode, classes, strict=True):
            images[:, 0] = random.choice(counts[label], size, replace=False)
            if spares:
                ranks = spare_random.choice(counts[label] - size, (size, spares), replace=False)
                unused_before = np.sort(images[:, 0]) - np.arange(size)
                images[:, 1:] = ranks + np.searchsorted(unused_before, ranks, "right")
        yield episode + starts[classes, None, None]


def sample_pool(images: Iterable[T]) -> tuple[list[T], int]:
    """Return a uniform sample of up to `limits.UNLABELLED` images, and how many there were.

    It holds only the sample in memory, and is the same for the same images in the same order.
    """
    kept, count, random = list[T](), 0, Random(0)
    for count, image in enumerate(images, 1):
        if count <= limits.UNLABELLED:
            kept.append(image)
        elif (place := random.randrange(count)) < limits.UNLABELLED:
            kept[place] = image
    return kept, count


def list_unlabelled(path: Path, reader: Reader) -> list[Path]:
    """Return the images for `--unlabelled`, or a sample of them if they are many."""
    kept, count = sample_pool(unlabelled_images(path, reader))
    if len(kept) < count:
        log.info(f"Using a random {len(kept):,} of the {count:,} unlabelled images in {path}.")
    return kept
