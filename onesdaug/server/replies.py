"""The server's replies, as its OpenAPI page describes them."""

from typing import Literal

from pydantic import BaseModel, Field

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.result import ResultDocument


class Classified(BaseModel):
    """The reply of `/classify`: the predictions, and how they were made."""

    backend: str
    device: str
    precision: str
    weights: Literal["trained", "random"]
    random_graphs: list[str] = Field(description="No answer depends on these graphs.")
    noise: float | None
    steps: int | None
    seed: int | None
    settings: Settings
    fit: HeadFit
    predictions: list[ResultDocument] = Field(description="In the order of the uploads.")


class Example(BaseModel):
    """One enrolled image: its file name, and an id made from its pixels."""

    name: str
    id: str


class Classes(BaseModel):
    """The reply of the `/classes` routes: each class, with its examples."""

    classes: dict[str, list[Example]]


class ClassCounts(BaseModel):
    """The reply of the `/classes` routes with `short`: each class's number of examples."""

    counts: dict[str, int]


class Health(BaseModel):
    """The reply of `/health`: the device's state, the backend and the number of classes."""

    status: Literal["ok", "failing"]
    backend: str
    classes: int


class Readiness(BaseModel):
    """The reply of `/ready`."""

    ready: bool
    detail: str | None = Field(description="Why the server cannot classify, if it cannot.")
