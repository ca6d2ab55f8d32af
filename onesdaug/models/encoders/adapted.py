"""The file that `adapt` and `distill` write: an encoder with any heads, needing no other file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.models.encoders.networks import Blueprint, Encoder
from onesdaug.models.weights import load_tensors, save_tensors
from onesdaug.portable import located, portable
from onesdaug.schema import Schema, refuse_newer, validate

FORMAT_VERSION = 2
_ABOUT = "onesdaug_adapted"


class TeacherRecord(Schema):
    """What a distilled encoder inherits from the bundle that taught it."""

    key: str
    """A hash of the teacher, the pool and the options, by which a finished run is known."""
    random_weights: bool = False
    """True in files that were taught by random weights, which `distill` now refuses."""
    caveat: str | None
    temperature: float
    text_model: str | None
    """The CLIP or SigLIP checkpoint whose text tower reads names into the student's space."""
    text_digest: str | None
    start_agreement: float
    agreement: float


class AdaptedMetadata(Schema):
    """What an adapted encoder's file records besides weights: architecture, pixels and classes."""

    version: Literal[1, 2] = 2
    blueprint: Blueprint
    preprocessing: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: dict[str, tuple[str, ...]]
    """The class names of each head, by the head's name."""
    teacher: TeacherRecord | None = None

    def placed(self, change: Callable[[str], str]) -> AdaptedMetadata:
        """Return a copy with `change` applied to the path of the teacher's text tower."""
        if not (self.teacher and self.teacher.text_model):
            return self
        teacher = self.teacher.model_copy(update={"text_model": change(self.teacher.text_model)})
        return self.model_copy(update={"teacher": teacher})


@dataclass(frozen=True)
class AdaptedEncoder:
    """An encoder from `adapt`, with its linear heads and its metadata."""

    about: AdaptedMetadata
    network: nn.Module
    heads: Mapping[str, np.ndarray]
    """`NAME.rows` are a head's weights and biases, and `NAME.means` its classes' mean features."""

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        heads: Mapping[str, np.ndarray],
        classes: dict[str, tuple[str, ...]],
        teacher: TeacherRecord | None = None,
    ) -> AdaptedEncoder:
        """Describe a trained encoder, with the heads that go with it."""
        about = AdaptedMetadata(
            blueprint=encoder.blueprint,
            preprocessing=encoder.pixels.preprocessing,
            mean=tuple(encoder.pixels.mean),
            std=tuple(encoder.pixels.std),
            classes=classes,
            teacher=teacher,
        )
        return cls(about, encoder.network, heads)

    def save(self, path: Path) -> None:
        """Write the encoder, heads and metadata to one file, which `load_adapted` reads."""
        weights = {name: v.cpu().contiguous() for name, v in self.network.state_dict().items()}
        heads = {name: torch.from_numpy(array) for name, array in self.heads.items()}
        about = self.about.placed(lambda model: portable(model, path.parent)).model_dump(
            mode="json"
        )
        save_tensors({_ABOUT: about, "weights": weights, "heads": heads}, path)


def teacher_of(path: Path) -> TeacherRecord | None:
    """Return what a file from `distill` says of its teacher, without reading its weights."""
    about = _about(load_tensors(path, lazily=True), path) if path.suffix == ".pt" else None
    return about.teacher if about else None


def _about(saved: object, path: Path) -> AdaptedMetadata | None:
    if not (isinstance(saved, Mapping) and _ABOUT in saved):
        return None
    refuse_newer(path, saved[_ABOUT], FORMAT_VERSION)
    about = validate(AdaptedMetadata, saved[_ABOUT], f"{path} is damaged; copy it again")
    return about.placed(lambda model: located(model, path.parent))


def load_adapted(path: Path) -> AdaptedEncoder | None:
    """Load a file that `adapt` or `distill` wrote. Return None for a checkpoint of another kind."""
    saved = load_tensors(path, lazily=True)
    if not (about := _about(saved, path)):
        return None
    network = about.blueprint.build()
    network.load_state_dict(saved["weights"])
    return AdaptedEncoder(
        about, network.eval(), {name: v.numpy().copy() for name, v in saved["heads"].items()}
    )
