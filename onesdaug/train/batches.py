"""Batches, read from disk when they are needed. Each depends only on the seed and its number."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data
from torchvision import transforms

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.images.resizing import fit
from onesdaug.models.encoders.few_shot import Usage
from onesdaug.models.encoders.pixels import PixelFormat

Batch = tuple[Tensor, Tensor]
"""Normalised pixels and class numbers."""


def step_seed(*numbers: int) -> int:
    """Derive one random seed from several numbers, such as a run's seed and a step."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def augmentation(kind: str, side: int) -> Callable[[Image.Image], Image.Image] | None:
    """Build a random crop and flip, with colour jitter if `kind` is "full". None for "none"."""
    if kind == "none":
        return None
    crop = transforms.RandomResizedCrop(side, scale=(0.08 if kind == "full" else 0.5, 1))
    jitter = [transforms.ColorJitter(0.4, 0.4, 0.4)] if kind == "full" else []
    return transforms.Compose([crop, *jitter, transforms.RandomHorizontalFlip()])


@dataclass(frozen=True)
class Batches(data.Dataset):
    """A fixed sequence of labelled batches from a dataset, with optional seeded augmentation."""

    dataset: Dataset
    usage: Usage | PixelFormat
    groups: Sequence[np.ndarray]
    """The image numbers of each batch."""
    augment: Callable[[Image.Image], Image.Image] | None = None
    seed: tuple[int, ...] = ()

    def __getitem__(self, index: int) -> Batch | InputError:
        """Return a batch's pictures as bytes, and its labels.

        An error is returned, since the loader would put a traceback into a raised one.
        """
        try:
            paths = [self.dataset.paths[number] for number in self.groups[index]]
            images = [self.dataset.reader.load(path) for path in paths]
        except InputError as error:
            return error
        if self.augment:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(step_seed(*self.seed, index))
                pictures = [np.asarray(self.augment(image)) for image in images]
        else:
            pictures = [fit(image, self.usage.preprocessing) for image in images]
        labels = self.dataset.labels[self.groups[index]]
        return torch.from_numpy(np.stack(pictures)), torch.from_numpy(labels).long()

    def read(self, device: torch.device, start: int = 0) -> Iterator[Batch]:
        """Yield normalised pixels and labels on `device`, from batch number `start` onwards."""
        for pictures, labels in prefetched(self, range(start, len(self.groups)), device):
            yield normalised(pictures, self.usage.mean, self.usage.std), labels


def prefetched(
    batches: data.Dataset, numbers: range, device: torch.device
) -> Iterator[list[Tensor]]:
    """Yield the batches with these numbers on `device`, raising any error that one returns.

    For a GPU, worker processes decode the images. On the CPU they would only take its cores.
    """
    workers = min(8, (os.cpu_count() or 1) - 1) if device.type == "cuda" else 0
    for batch in data.DataLoader(batches, batch_size=None, sampler=numbers, num_workers=workers):
        if isinstance(batch, InputError):
            raise batch
        yield [part.to(device) for part in batch]


def normalised(pictures: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Convert (images, side, side, 3) bytes to normalised floats of (images, 3, side, side)."""
    centre, spread = (255 * torch.tensor(v, device=pictures.device) for v in (mean, std))
    return ((pictures - centre) / spread).permute(0, 3, 1, 2)
