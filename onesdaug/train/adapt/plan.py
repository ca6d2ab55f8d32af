"""The options and the image pool of fine-tuning. It needs no torch, so bad options fail at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from onesdaug.errors import InputError
from onesdaug.fewshot.vectors import spread_out
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.schema import Schema, validate

Method = Literal["hallucinate", "features", "finetune"]
_QUICK = {"steps": 50, "pool_size": 300 * 64}
_PUBLISHED = {
    "steps": 300,
    "batch_size": 250,
    "ratio": 1,
    "augment": "full",
    "head_start": "random",
}
_PUBLISHED_QUICK = {"rate": 0.1}
LEAST_HELD_OUT, _MOST_HELD_OUT = 10, 256


class AdaptationPlan(Schema):
    """The hyperparameters of fine-tuning."""

    method: Method = "hallucinate"
    steps: int = Field(default=200, ge=1, le=1_000_000)
    rate: float = Field(default=0.025, gt=0)
    head_rate: float = Field(gt=0)
    temperature: float = Field(default=4.0, ge=1e-3)
    batch_size: int = Field(default=100, ge=2, le=65_536)
    ratio: float = Field(default=3.0, gt=0)
    """Pool images for each support image."""
    pool_size: int | None = Field(default=None, ge=1)
    augment: Literal["full", "flip"] = "flip"
    teacher_c: float | None = Field(default=None, gt=0)
    head_start: Literal["random", "teacher"] = "teacher"
    batch_norm: Literal["train", "frozen"] = "train"
    keep_pool: bool = False
    seed: int = Field(default=0, ge=0, lt=2**63)

    @property
    def support_count(self) -> int:
        """The support images in a batch. Plain fine-tuning has as many, but no pool images."""
        count = min(max(1, round(self.batch_size / (1 + self.ratio))), self.batch_size - 1)
        return max(count, 2) if self.method == "finetune" else count  # Batch norm needs two.

    @property
    def pool_count(self) -> int:
        """The pool images in a batch, or 0 for plain fine-tuning."""
        return 0 if self.method == "finetune" else self.batch_size - self.support_count

    def teacher_strength(self, supports: int) -> float:
        """Return C, the inverse regularisation of the teacher's logistic regression.

        The published teacher has C = 1, on the supports copied up to 125 rows. Copying the examples
        is the same as multiplying C.
        """
        return self.teacher_c or max(1.0, 125 / supports)


def make_plan(*, quick: bool = False, published: bool = False, **changes: object) -> AdaptationPlan:
    """Build a validated plan from the defaults, the presets that are asked for, and `changes`.

    Unless it is given, the head's learning rate is twice the network's.
    """
    fields: dict[str, object] = {
        **(_PUBLISHED if published else {}),
        **(_QUICK if quick else {}),
        **(_PUBLISHED_QUICK if published and quick else {}),
        **changes,
    }
    rate = fields.get("rate", AdaptationPlan.model_fields["rate"].default)
    plan = validate(AdaptationPlan, {"head_rate": 2 * rate} | fields, "Invalid option")  # type: ignore[operator]
    if plan.keep_pool and plan.method == "finetune":
        raise InputError(
            "--keep-pool needs pool images, and plain fine-tuning uses none. Drop --keep-pool."
        )
    return plan


@dataclass(frozen=True)
class Pool:
    """The extra images that the teacher labels for the student to learn from."""

    paths: list[Path]
    classes: tuple[str, ...] = ()
    labels: np.ndarray | None = None
    """Each image's class number. This and `classes` are set only if the pool's classes are kept."""
    reader: Reader = DEFAULT_READER

    def holding_out(self) -> tuple[Pool, list[Path]]:
        """Return the pool to train on, and a fifth of its images, up to a limit, to judge by."""
        free = np.arange(len(self.paths))
        if self.labels is not None:  # Each class keeps at least its first image.
            free = free[1:][np.diff(self.labels) == 0]
        count = min(len(self.paths) // 5, _MOST_HELD_OUT)
        held = np.sort(np.random.default_rng(0).permutation(free)[:count])
        if len(held) < LEAST_HELD_OUT:
            return self, []
        kept = np.setdiff1d(np.arange(len(self.paths)), held)
        labels = None if self.labels is None else self.labels[kept]
        rest = replace(self, paths=[self.paths[row] for row in kept], labels=labels)
        return rest, [self.paths[row] for row in held]


def load_pool(path: Path, plan: AdaptationPlan, reader: Reader = DEFAULT_READER) -> Pool:
    """List the pool's images from any folder tree or a CSV, thinned to the plan's `pool_size`.

    Keeping its classes needs a folder per class, or a CSV. `include` does not apply.
    """
    reader = Reader(reader.bit_depth, exclude=reader.exclude)
    if plan.keep_pool or path.is_file():
        data = load_dataset(path, None, reader)
        if plan.pool_size:
            data = data.first(max(1, plan.pool_size // len(data.classes)))
        if not plan.keep_pool:
            return Pool(data.paths, reader=reader)
        if len(data.classes) < 2:
            raise InputError(f"--keep-pool needs two classes or more, and {path} has one.")
        return Pool(data.paths, tuple(data.classes), data.labels, reader)
    paths = list(images_under([path], reader))
    kept = spread_out(len(paths), plan.pool_size or len(paths))
    return Pool([paths[row] for row in kept], reader=reader)
