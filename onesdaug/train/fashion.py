"""Fashion-MNIST, and how the pocket model divides it."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onesdaug.errors import InputError

SEEN = (0, 1, 2, 5, 8)
"""The classes that the few-shot encoder is trained on."""
UNSEEN = (3, 4, 6, 7, 9)
"""Dress, coat, shirt, sneaker and ankle boot."""

Split = Literal["train", "validation", "test"]
# No network sees the last 5,000 training images, so settings can be chosen on them.
_SPLITS = {
    "train": ("train", slice(None, -5000)),
    "validation": ("train", slice(-5000, None)),
    "test": ("t10k", slice(None)),
}


def load(folder: Path, split: Split) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Grey images (n, 28, 28) and their labels (n,)."""
    prefix, rows = _SPLITS[split]
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
    return images[rows], labels[rows]


def load_unseen(
    folder: Path, split: Split, per_class: int
) -> tuple[list[Image.Image], NDArray[np.uint8]]:
    """The first `per_class` images of each unseen class, in RGB, and their labels."""
    images, labels = load(folder, split)
    rows = np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in UNSEEN])
    return [Image.fromarray(image).convert("RGB") for image in images[rows]], labels[rows]


def _read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape).copy()
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Give the folder that holds Fashion-MNIST's four "
            ".gz files; on Debian, `apt install dataset-fashion-mnist` puts them in "
            "/usr/share/datasets/fashion-mnist."
        ) from error
