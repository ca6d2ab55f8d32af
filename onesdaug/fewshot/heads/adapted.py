"""The linear heads that `onesdaug adapt` trains with an encoder, and stores in its bundle."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, option
from onesdaug.fewshot.heads.base import Head, TrainedClasses, Weights
from onesdaug.fewshot.heads.linear import FittedLinear
from onesdaug.fewshot.vectors import unit


class FixedClassesError(InputError):
    """Examples were to be added to or removed from a head whose classes cannot change."""


@dataclass(frozen=True, kw_only=True)
class AdaptedHead(Head):
    """Answers with its stored weights, whatever examples it is given."""

    name: ClassVar[str] = "adapted"
    takes_weights: ClassVar[bool] = True
    setting: str
    """Which of the bundle's heads this is: `adapted` or `pool`."""
    classes: tuple[str, ...] = ()
    weights: Weights = field(default_factory=dict)
    """`NAME.rows` is the layer, and `NAME.means` each class's mean features after the training."""

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        shared = settings.model_dump(include={"temperature", "original_weight"})
        return cls(setting=settings.head, **shared)

    @override
    def with_weights(self, weights: Weights, classes: TrainedClasses) -> Head:
        return replace(self, weights=weights, classes=classes[self.setting])

    @property
    @override
    def own_classes(self) -> tuple[str, ...]:
        return self.classes

    @override
    def classes_for(self, labels: Iterable[str]) -> list[str]:
        """Return its own classes. Examples of any other set of classes are refused."""
        given = set(labels)
        if given and (odd := sorted(given ^ set(self.classes))):
            raise InputError(
                f"The {self.setting} head knows {len(self.classes)} classes, and these examples "
                f"have others: {odd[0]!r} is in only one of the two. Adapt to these, or add "
                f"{option('head', 'prototype')} to use the encoder alone."
            )
        return list(self.classes)

    @override
    def check_learns(self, remedy: str) -> None:
        raise FixedClassesError(
            f"An adapted head knows only the classes that it was adapted to. {remedy}"
        )

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedLinear:
        return FittedLinear(self, self.weights[f"{self.setting}.rows"])

    @override
    def class_directions(self, support: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return unit(self.weights[f"{self.setting}.means"])
