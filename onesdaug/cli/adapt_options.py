"""The options of an adaptation, which `adapt` and `eval` share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

Method = Literal["hallucinate", "features", "finetune"]
DeviceName = Literal["auto", "cpu", "cuda"]
POOL_HELP = "Other images, in any tree. They need no labels."
DEVICE_HELP = "Where torch trains. `auto` takes a GPU if it can."
Pool = Annotated[Path | None, Option(metavar="DIR", help=POOL_HELP)]
Device = Annotated[DeviceName, Option(help=DEVICE_HELP)]

OPTIONS: dict[str, tuple[Any, str]] = {
    "quick": (bool, "50 steps, on at most 19,200 pool images."),
    "published": (bool, "Start from the paper's settings, which were made for ResNet-12."),
    "steps": (int, "Default: 200."),
    "rate": (float, "The encoder's learning rate. Default: 0.025."),
    "head_rate": (float, "Default: twice the encoder's."),
    "temperature": (float, "Of the distillation. Default: 4."),
    "batch_size": (int, "Support and pool images together. Default: 100."),
    "ratio": (float, "Pool images for each support image in a batch. Default: 3."),
    "pool_size": (int, "Use at most this many of the pool's images."),
    "augment": (Literal["full", "flip"], "`full` adds a padded crop and jitter. Default: flip."),
    "teacher_c": (float, "More makes the soft labels surer. Default: 125 / supports, at least 1."),
    "head_start": (Literal["random", "teacher"], "The head's first weights. Default: teacher."),
    "batch_norm": (Literal["train", "frozen"], "Its statistics. Default: train."),
}
