"""The images of each step. The pool stays on disk, so its size costs no memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data
from torchvision import transforms

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.fewshot.vectors import view_weights
from onesdaug.inputs.images.resizing import fit
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.runtime.chain import Chain
from onesdaug.train.adapt.plan import AdaptationPlan
from onesdaug.train.batches import step_seed


@dataclass(frozen=True)
class LoadedGenerator:
    """A loaded chain, and the settings with which it generates views."""

    chain: Chain
    settings: Settings


def pictures_of(
    paths: Sequence[Path],
    sizing: Preprocessing,
    generator: LoadedGenerator | None = None,
    reader: Reader = DEFAULT_READER,
) -> np.ndarray:
    """Load images and any generated views, as (images, 1 + views, side, side, 3) bytes."""
    rows = [[fit(reader.load(path), sizing)] for path in paths]
    if generator:
        images = (reader.load(path) for path in paths)
        generated = generator.chain.generate(images, generator.settings)
        for row, views in zip(rows, generated, strict=True):
            row += [fit(Image.fromarray(picture), sizing) for picture in views.pictures]
    return np.array(rows)


@dataclass(frozen=True)
class Support:
    """The labelled images of an episode, with any generated views."""

    pictures: np.ndarray
    """(images, 1 + views, side, side, 3), as the encoder takes them."""
    labels: np.ndarray
    original_weight: float = 0.5
    """How often an image is drawn as itself, and not as one of its views."""


@dataclass(frozen=True)
class FileBatches(data.Dataset):
    """Batches of `size` preprocessed image files, in order, with each image once."""

    paths: Sequence[Path]
    sizing: Preprocessing
    size: int
    reader: Reader = DEFAULT_READER

    def __getitem__(self, index: int) -> list[Tensor] | InputError:
        try:
            paths = self.paths[index * self.size : (index + 1) * self.size]
            pictures = [fit(self.reader.load(path), self.sizing) for path in paths]
            return [torch.from_numpy(np.stack(pictures))]
        except InputError as error:
            return error


@dataclass(frozen=True)
class StepBatches(data.Dataset):
    """The batch of each fine-tuning step.

    It holds the augmented pictures (support first, then pool), the support's labels, and the pool's
    row numbers.
    """

    support: Support
    pool: Sequence[Path]
    sizing: Preprocessing
    plan: AdaptationPlan
    reader: Reader = DEFAULT_READER

    def __getitem__(self, step: int) -> list[Tensor] | InputError:
        plan, support = self.plan, self.support
        shots = in_turns(len(support.labels), plan.support_count, step, (plan.seed, 0))
        rows = in_turns(len(self.pool), plan.pool_count, step, (plan.seed, 1))
        views = support.pictures.shape[1] - 1
        weights = view_weights(views, support.original_weight)
        chosen = np.random.default_rng([plan.seed, 2, step]).choice(
            1 + views, len(shots), p=weights
        )
        try:
            others = [fit(self.reader.load(self.pool[row]), self.sizing) for row in rows]
        except InputError as error:
            return error
        harsh = [
            transforms.RandomCrop(self.sizing.crop, padding=round(self.sizing.crop * 8 / 84)),
            transforms.ColorJitter(0.4, 0.4, 0.4),
        ]
        augment = transforms.Compose(
            [*(harsh if plan.augment == "full" else []), transforms.RandomHorizontalFlip()]
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(step_seed(plan.seed, 3, step))
            pictures = [
                np.asarray(augment(Image.fromarray(picture)))
                for picture in (*support.pictures[shots, chosen], *others)
            ]
        return [torch.from_numpy(a) for a in (np.stack(pictures), support.labels[shots], rows)]


def in_turns(total: int, count: int, step: int, seed: tuple[int, ...]) -> np.ndarray:
    """Return a step's `count` indices below `total`. Shuffled passes draw all equally often."""
    if not count:
        return np.zeros(0, np.int64)
    first, start = divmod(step * count, total)
    passes = range(first, first + (start + count - 1) // total + 1)
    order = np.concatenate([np.random.default_rng([*seed, n]).permutation(total) for n in passes])
    return order[start : start + count]
