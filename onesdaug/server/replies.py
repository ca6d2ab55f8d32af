"""The server's replies, as its OpenAPI page describes them."""

from typing import Literal

from pydantic import BaseModel, Field

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.head_fit import HeadFit


class Nearest(BaseModel):
    """The example that an image most resembles, and their cosine distance."""

    label: str
    name: str
    distance: float


class Answer(BaseModel):
    """The prediction for one uploaded image."""

    image: str = Field(description="The upload's file name.")
    label: str = Field(description="A class, or `unknown` past the threshold.")
    scores: dict[str, float] = Field(description="The probability of each class.")
    views: int
    margin: float
    distance: float = Field(description="The cosine distance from the nearest class's mean.")
    novelty: float | None = Field(description="How unlike every class it is, from 0 to 1.")
    unknown: bool
    plain_label: str = Field(description="The answer without views.")
    nearest: Nearest | None


class _Reply(BaseModel):
    warnings: list[str] = Field(
        default_factory=list,
        description="Doubts about how the uploads were read. It is left out if there are none.",
    )


class Classified(_Reply):
    """The reply of `/classify`: the predictions, and how they were made."""

    backend: str
    device: str
    precision: str
    weights: Literal["trained", "random"]
    random_graphs: list[str] = Field(description="No answer depends on these graphs.")
    noise: float
    steps: int
    seed: int
    settings: Settings
    fit: HeadFit
    predictions: list[Answer] = Field(description="In the order of the uploads.")


class Example(BaseModel):
    """One enrolled image: its file name, and an id made from its pixels."""

    name: str
    id: str


class Classes(_Reply):
    """The reply of the `/classes` routes: each class, with its examples."""

    classes: dict[str, list[Example]]


class ClassCounts(_Reply):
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
