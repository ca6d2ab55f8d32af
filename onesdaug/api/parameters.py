"""scikit-learn's `get_params` and `set_params`, for the classes of the Python API."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from onesdaug.errors import InputError
from onesdaug.settings import DEFINITIONS

Self = TypeVar("Self", bound="Parameters")


@dataclass(kw_only=True, eq=False, repr=False)
class Parameters:
    """The base of `Classifier` and `Augmenter`, whose dataclass fields are their parameters."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name. `deep` is for scikit-learn, and is unused."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self: Self, **params: Any) -> Self:
        """Change some of the constructor's arguments, and return this object.

        Raises:
            InputError: A name is not one of them.
        """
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
            if name in DEFINITIONS and value is not None
        }
