"""The base of every file schema, and how a failed validation is told to the user."""

from __future__ import annotations

from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from onesdaug.errors import InputError


class Schema(BaseModel):
    """An immutable pydantic model. It refuses unknown fields, so no misspelt one is ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        for name in data if isinstance(data, dict) else ():
            if name not in cls.model_fields:
                close = get_close_matches(str(name)[:100].lower(), cls.model_fields, 1)
                hint = (
                    f"did you mean {close[0]!r}?"
                    if close
                    else f"the fields are {', '.join(cls.model_fields)}"
                )
                raise ValueError(f"unknown field {_short(repr(name))}; {hint}")
            if name.endswith("version") and isinstance(data[name], bool):  # True equals 1.
                raise ValueError(f"{name} must be a number")
        return data


class ExtendedSchema(Schema):
    """A schema whose `extensions` are written only where they are used.

    Cache keys are hashes of what is written, so a field that is added later changes no old key.
    """

    extensions: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: v for name, v in dump(self).items() if v or name not in self.extensions}


def _short(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def refuse_newer(path: object, data: object, known: int, field: str = "version") -> None:
    """Raise `InputError` if a stored file's format version is newer than `known`.

    Call it before validation, to which a newer file would only look damaged.
    """
    version = data.get(field) if isinstance(data, dict) else None
    if isinstance(version, int) and version > known:
        raise InputError(
            f"{path} has format version {version}, but this onesdaug reads up to {known}. "
            "Upgrade onesdaug."
        )


S = TypeVar("S", bound=BaseModel)


def validate(schema: type[S], data: object, origin: str) -> S:
    """Parse `data`, or raise an error that gives `origin` and the place of each fault in it."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:5]:
            text = fault["msg"].removeprefix("Value error, ")
            if isinstance(fault["input"], str | int | float):
                text += f" (got {_short(repr(fault['input']))})"
            place = ".".join(_short(str(part)) for part in fault["loc"])
            faults.append(f"{place}: {text}" if place else text)
        raise InputError(f"{origin}: {'; '.join(faults)}") from error
