"""The options of a distillation, and the split of its pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from onesdaug.errors import InputError
from onesdaug.schema import Schema

LEAST_POOL, SMALL_POOL = 6, 500
_STEPS, _MOST_EPOCHS = 1200, 100
_LEAST_HELD_OUT, _MOST_HELD_OUT = 3, 500


class DistillationPlan(Schema):
    """What the student is, and how it is trained. A field that is None has a default by rule."""

    into: Literal["encoder", "map"] = "encoder"
    encoder: str | None = None
    crop: int | None = Field(default=None, ge=16, le=4096)
    epochs: int | None = Field(default=None, ge=1, le=100_000)
    rate: float | None = Field(default=None, gt=0, le=1)
    train_batch_size: int = Field(default=64, ge=2, le=65_536)
    augment: bool | None = None

    def steps_in_epoch(self, images: int) -> int:
        """Return the number of batches that this many images make."""
        return max(1, images // self.train_batch_size)

    def epochs_for(self, images: int) -> int:
        """Return the number of epochs: as given, or enough for about 1,200 steps."""
        return self.epochs or min(math.ceil(_STEPS / self.steps_in_epoch(images)), _MOST_EPOCHS)


def split_pool(paths: Sequence[Path], origin: Path) -> tuple[list[Path], list[Path]]:
    """Return the images to learn from, and a tenth of them, up to a limit, to judge by."""
    if len(paths) < LEAST_POOL:
        raise InputError(
            f"{origin} has {len(paths)} images. Distilling needs {LEAST_POOL} to run at all, and "
            "about a thousand to work. Give a larger pool."
        )
    count = int(np.clip(len(paths) // 10, _LEAST_HELD_OUT, _MOST_HELD_OUT))
    order = np.random.default_rng(0).permutation(len(paths))
    return [paths[row] for row in order[count:]], [paths[row] for row in order[:count]]
