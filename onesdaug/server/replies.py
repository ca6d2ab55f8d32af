"""The server's replies, as its OpenAPI page describes them."""

from typing import Literal

from pydantic import BaseModel, Field

from onesdaug.bundle.settings import Settings


class Answer(BaseModel):
    image: str = Field(description="The upload's file name.")
    label: str = Field(description="A class, or `unknown` past the threshold.")
    scores: dict[str, float] = Field(description="The probability of each class.")
    views: int
    margin: float
    distance: float = Field(description="The cosine distance from the nearest class's mean.")
    unknown: bool
    plain_label: str = Field(description="The answer without views.")


class Classified(BaseModel):
    backend: str
    device: str
    precision: str
    weights: Literal["trained", "random"]
    noise: float
    steps: int
    seed: int
    settings: Settings
    predictions: list[Answer] = Field(description="In the order of the uploads.")


class Example(BaseModel):
    name: str
    id: str


class Classes(BaseModel):
    classes: dict[str, list[Example]]


class Health(BaseModel):
    status: Literal["ok", "failing"]
    backend: str
    classes: int
