"""Choosing a model's weights file, where its folder may hold a half-precision variant too."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onesdaug.models.checkpoints import load_tensors
from onesdaug.models.file_names import DIFFUSERS_FILES, half_names
from onesdaug.models.pretrained.strict import load_strictly
from onesdaug.models.sources import FoundModel, ModelSource

log = logging.getLogger(__name__)

STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
"""The published model, whose `fp16` files are taken unchecked to save most of the download."""


def choose_files(source: ModelSource, folder: str, names: Sequence[str]) -> list[Path]:
    """Return a model's config and weights files, and report which weights those are.

    The libraries load the plain file. An `fp16` file is taken if it is alone or holds the same
    weights, so that a model has one digest whether or not its plain file was copied too.
    """
    half = source.first(*(folder + name for name in half_names(names)))
    chosen, remark = source.files(folder, *([half.name] if half else names)), ""
    compare = half and (source.local or source.spec != STABLE_DIFFUSION)
    if compare and (found := source.first(*(folder + name for name in names))):
        plain = source.files(folder, found.name)
        with source.explaining():
            same = _same_weights(_tensors(plain), _tensors(chosen))
        if same:
            remark = f", which is {found.name} in half precision"
        else:
            source.warn(
                f"In the {source.role} {source.spec}, {source.name_of(chosen[1])} holds other "
                f"weights than {found.name}. It is passed over, as diffusers passes over it."
            )
            chosen = plain
    log.info(f"{source.role}: weights from {source.name_of(chosen[1])}{remark}")
    return chosen


def find_diffusers_model(kind: Any, source: ModelSource, folder: str) -> FoundModel[Any]:
    """Find the diffusers model of class `kind` that is in this folder of the source."""
    files = choose_files(source, folder, DIFFUSERS_FILES)
    return source.part(files, partial(load_strictly, kind, source, files[1]))


def _tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    return {
        name: value
        for file in files
        if file.suffix != ".json"
        for name, value in load_tensors(file, lazily=True).items()
        if value.is_floating_point() and not name.endswith("position_ids")
    }


def _same_weights(plain: dict[str, Tensor], half: dict[str, Tensor]) -> bool:
    # Files written by different versions of a library may name a weight differently.
    renamed = [value for name, value in half.items() if name not in plain]
    return len(plain) == len(half) and all(
        any(
            value.shape == other.shape and torch.equal(value.half(), other.half())
            for other in ([half[name]] if name in half else renamed)
        )
        for name, value in plain.items()
    )
