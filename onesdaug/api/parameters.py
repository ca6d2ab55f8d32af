"""The settings of a run as keyword arguments, with scikit-learn's `get_params` and `set_params`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

import numpy as np

from onesdaug.errors import InputError
from onesdaug.recipe import Settings

Self = TypeVar("Self", bound="Parameters")


@dataclass(kw_only=True, eq=False, repr=False)
class Parameters:
    """Each is the command line's flag of the same name. None leaves it to the bundle."""

    views: int | None = None
    noise: float | None = None
    noise_map: Literal["variance", "strength"] | None = None
    schedule_steps: int | None = None
    sampler: Literal["ddim", "dpm++", "lcm"] | None = None
    steps: int | None = None
    guidance: float | None = None
    guided_share: float | None = None
    reuse_interval: int | None = None
    adapter_scale: float | None = None
    shape_tweak: bool | None = None
    original_weight: float | None = None
    seed: int | None = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self: Self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(
                f"{type(self).__name__} has no parameter {min(unknown)!r}. It has "
                f"{', '.join(self.get_params())}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        given = (f"{n}={value!r}" for n, value in self.get_params().items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def _changes(self) -> dict[str, Any]:
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params().items()
            if name in Settings.model_fields and value is not None
        }
