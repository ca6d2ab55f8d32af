"""Reading Fashion-MNIST, and its splits of classes and images for the pocket model."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.files import staged

SEEN = {0: "t-shirt", 1: "trouser", 2: "pullover", 5: "sandal", 8: "bag"}
"""The classes that the few-shot encoder is trained on."""
UNSEEN = {3: "dress", 4: "coat", 6: "shirt", 7: "sneaker", 9: "ankle-boot"}

Split = Literal["train", "validation", "test"]
# No network sees the last 5,000 training images, so settings can be chosen on them.
_SPLITS = {
    "train": ("train", slice(None, -5000)),
    "validation": ("train", slice(-5000, None)),
    "test": ("t10k", slice(None)),
}


def load(folder: Path, split: Split) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a split's grey images (n, 28, 28) and their labels (n,)."""
    prefix, rows = _SPLITS[split]
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
    return images[rows], labels[rows]


def write_classes(folder: Path, split: Split, out: Path) -> int:
    """Write a folder of PNG files for each class, and return the number of images.

    The `train` split gives the seen classes, and the other splits give the unseen ones.
    """
    classes = SEEN if split == "train" else UNSEEN
    if out.exists():
        raise InputError(f"{out} exists already. Give --out a new folder.")
    images, labels = load(folder, split)
    with staged(out) as scratch:
        for label, name in classes.items():
            (scratch / name).mkdir(parents=True)
            for row in np.flatnonzero(labels == label):
                Image.fromarray(images[row]).save(scratch / name / f"{row:05}.png")
    return int(np.isin(labels, list(classes)).sum())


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
