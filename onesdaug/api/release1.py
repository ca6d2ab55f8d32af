"""Loading a `Classifier` that release 1 pickled, with objects of modules that have since moved.

Each old module name is registered with stand-ins that only collect an object's fields.
`Classifier.__setstate__` then makes the enrolment from those fields, and fits the head again.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import EnrolmentHeader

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


def upgrade(fitted: object) -> tuple[Enrolment, Settings]:
    """Return the examples and settings from the `_fitted` attribute of such a pickle."""
    enrolment, settings = vars(fitted)["enrolment"], vars(fitted)["settings"]
    header = EnrolmentHeader.model_validate(enrolment["header"])
    return Enrolment(header, enrolment["features"]), Settings.model_validate(settings)


for _name, _classes in _PICKLED_CLASSES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(dict.fromkeys(_classes, _Fields))
