"""Reading version 1 of a pickled `Classifier`, which names classes of modules that have moved.

Stand-ins that only collect each object's fields are registered under the old names when such a
pickle is first met. `Classifier.__setstate__` then makes the enrolment from those fields.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import EnrolmentHeader

_PICKLED_CLASSES = {
    "onesdaug.recipe": ("Settings",),
    "onesdaug.runtime.enrolment": ("Enrolment", "Entry", "Header"),
    "onesdaug.runtime.heads": ("Head",),
    "onesdaug.runtime.linear_heads": ("LinearHead",),
    "onesdaug.runtime.predictor": ("Predictor",),
}


class _Fields(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state.get("__dict__", state))  # pydantic nests its fields under that key.


def upgrade(fitted: dict[str, Any]) -> tuple[Enrolment, Settings]:
    """Return the examples and settings from the `_fitted` attribute of such a pickle."""
    enrolment, settings = fitted["enrolment"], fitted["settings"]
    header = EnrolmentHeader.model_validate(enrolment["header"])
    return Enrolment(header, enrolment["features"]), Settings.model_validate(settings)


def register_stand_ins() -> type[Any]:
    """Make the old modules importable, and return the stand-in for the fitted state."""
    for name, classes in _PICKLED_CLASSES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(classes, _Fields))
    return _Fields
