"""The validated settings of a run, as recipes, enrolments and tuned settings store them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from pydantic import Field, create_model, field_validator

from onesdaug.schema import Schema, validate
from onesdaug.settings import DEFINITIONS, HEADS, SCORING, ClassifierSettings

if TYPE_CHECKING:  # A type checker cannot see the fields of `create_model`.

    class _Fields(ClassifierSettings[NoReturn], Schema): ...

else:
    _Fields = create_model(
        "_Fields",
        __base__=Schema,
        **{
            name: (one.kind, Field(one.default, description=one.help, **one.bounds))
            for name, one in DEFINITIONS.items()
        },
    )


class Settings(_Fields):
    """A value for every setting. These can change from run to run without a new export."""

    @field_validator("head")
    @classmethod
    def _known_head(cls, name: str) -> str:
        if name not in HEADS:
            raise ValueError(f"it must be one of {', '.join(HEADS)}")
        return name

    @property
    def of_views(self) -> dict[str, object]:
        """The settings that decide what a generated view looks like, by name."""
        return self.model_dump(exclude={"views", *SCORING})

    @property
    def has_light_views(self) -> bool:
        """Whether examples get light views: they are on, and suit the head and the other views."""
        return self.light_views and self.head in ("auto", "ridge") and not self.views

    def scores_like(self, other: Settings) -> bool:
        """Return whether the same features get the same scores under `other`."""
        return all(getattr(self, n) == getattr(other, n) for n in SCORING if n != "gate")

    def replace(self, **changes: object) -> Settings:
        """Return a validated copy with these changes. A value of None changes nothing."""
        given = {name: value for name, value in changes.items() if value is not None}
        if "temperature" in given:  # A fitted confidence would undo it.
            given.setdefault("calibrate", False)
        return validate(Settings, self.model_dump() | given, "Invalid setting")
