"""The options and data splits of a training run. It needs no torch, so bad options fail at once."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.folders.classes import find_split
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.schema import Schema, validate

_VALIDATION_IMAGES = 100
"""The most validation images used from each class, unless an episode needs more."""


class TrainingPlan(Schema):
    """The hyperparameters of pretraining, distillation and episodic training."""

    arch: Literal["convnet", "resnet12"]
    head: Literal["protonet", "feat"]
    size: int = Field(ge=16, le=1024)
    optimizer: Literal["adam", "sgd"]
    pretrain_epochs: int = Field(ge=0)
    pretrain_rate: float = Field(gt=0)
    batch_size: int = Field(ge=2)
    augment: Literal["full", "light", "none"]
    rotation_weight: float = Field(ge=0)
    distill_epochs: int = Field(ge=0)
    distill_rate: float = Field(gt=0)
    epochs: int = Field(ge=0)
    episodes: int = Field(ge=1)
    way: int = Field(ge=2)
    shot: int = Field(ge=1)
    queries: int = Field(ge=1)
    rate: float = Field(gt=0)
    decay: float = Field(gt=0, le=1)
    decay_every: int = Field(ge=1)
    temperature: float = Field(ge=1e-6)
    auxiliary_temperature: float = Field(ge=1e-6)
    auxiliary_weight: float = Field(ge=0)
    seed: int = Field(ge=0, lt=2**63)

    @property
    def shape(self) -> EpisodeShape:
        """The way, shot and number of queries of training and validation episodes."""
        return EpisodeShape(self.way, self.shot, self.queries)


def make_plan(
    arch: str = "convnet", head: str = "protonet", *, skd: bool = False, **changes: object
) -> TrainingPlan:
    """Build a validated plan from the defaults and `changes`, in which None keeps a default.

    The defaults are the method's, and the FEAT repository's where the method gives none.
    """
    small, feat = arch == "convnet", head == "feat"
    recipe: dict[str, Any] = {
        "arch": arch,
        "head": head,
        "size": 84,
        "optimizer": "adam" if small else "sgd",
        "pretrain_epochs": 100,
        "batch_size": 16 if small else 128,
        "augment": "full",
        "rotation_weight": 2.0 if skd else 0.0,
        "distill_epochs": 8 if skd else 0,
        "epochs": 0 if skd and not feat else 200,
        "episodes": 100,
        "way": 5,
        "shot": 1,
        "queries": 15,
        "rate": 2e-4 if feat else 1e-4,
        "decay": 0.5 if feat else 0.2,
        "decay_every": 40 if feat and not small else 20,
        "temperature": 64.0 if feat else 1.0,
        "auxiliary_temperature": 32.0 if small else 64.0,
        "auxiliary_weight": 1.0 if small else 0.01,
        "seed": 0,
    } | {name: value for name, value in changes.items() if value is not None}
    recipe.setdefault("pretrain_rate", 1e-3 if recipe["optimizer"] == "adam" else 0.1)
    recipe.setdefault("distill_rate", recipe["pretrain_rate"] / 100)
    plan = validate(TrainingPlan, recipe, "Invalid option")
    if plan.arch == "resnet12" and plan.size < 80:
        raise InputError("ResNet-12's DropBlock needs images of 80 pixels. Raise --size.")
    if not plan.epochs and (feat or not (plan.pretrain_epochs or plan.distill_epochs)):
        raise InputError(
            "With --epochs 0 nothing would train "
            f"{'the FEAT head' if feat else 'at all'}. Give --epochs 1 or more."
        )
    return plan


def load_splits(
    path: Path,
    validation: Path | None,
    images: Path | None,
    plan: TrainingPlan,
    per_class: int | None,
    reader: Reader = DEFAULT_READER,
) -> tuple[Dataset, Dataset]:
    """Return the base classes and the validation classes.

    If no validation set is given or found, a fifth of the classes are held out, and at least `way`.
    """
    if path.is_dir() and (split := find_split(path, "train")):
        path, validation = split, validation or find_split(path, "val", "validation", "valid")
    base = load_dataset(path, images, reader).first(per_class)
    if validation:
        held = load_dataset(validation, None if validation.is_dir() else images, reader)
        if shared := sorted(base.classes.keys() & held.classes.keys()):
            raise InputError(
                f"{len(shared)} classes, such as {shared[0]}, are in both {path} and {validation}. "
                f"Validation needs classes that training never sees. Give {path} alone to hold "
                "some out, or another --validation."
            )
    else:
        names = list(base.classes)
        count = max(plan.way, len(names) // 5)
        if len(names) - count < plan.way:
            raise InputError(
                f"{path} has {len(names)} classes, and {plan.way}-way training needs {plan.way} to "
                f"train on and {plan.way} to validate on. Lower --way, or give --validation."
            )
        chosen = set(np.random.default_rng(0).choice(names, count, replace=False))
        held, base = (
            replace(base, classes={n: p for n, p in base.classes.items() if (n in chosen) == side})
            for side in (True, False)
        )
    held = held.first(max(_VALIDATION_IMAGES, plan.shape.per_class))
    plan.shape.check(held)
    if plan.epochs:
        plan.shape.check(base)
    return base, held
