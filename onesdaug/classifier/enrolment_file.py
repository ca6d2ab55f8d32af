"""The enrolment file: a zip of a JSON header and arrays of features."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Annotated, Any, Final, Literal

import numpy as np
from PIL import Image
from pydantic import AfterValidator, Field, model_validator

from onesdaug import limits, migrations
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.inputs.images import light, scenes
from onesdaug.inputs.images.region import Region, Regions, checked_region
from onesdaug.inputs.images.resizing import identity
from onesdaug.inputs.lists.regions import regions_of
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import class_name, parse_json, storable

FORMAT_VERSION: Final = 7
REMEDY = "Give a file that `onesdaug enroll` wrote, or copy it again."
_HEADER = "enrolment.json"
_Label = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
_Description = Annotated[str, Field(min_length=1, max_length=limits.DESCRIPTION_LENGTH)]


def image_id(image: Image.Image) -> str:
    """Return the hash of an image's pixels by which an enrolment knows it."""
    return f"{identity(image):032x}"[:16]


class EnrolledExample(Schema):
    """The label, name and id of one enrolled image."""

    label: _Label
    name: str
    """The name of its file, if it had one."""
    id: str
    """A hash of its pixels."""

    @classmethod
    def of(cls, label: str, name: str, id: str) -> EnrolledExample:
        """Describe an image, with its label normalised and validated."""
        fields = {"label": class_name(label), "name": storable(name), "id": id}
        return validate(cls, fields, "Invalid class")


class EnrolmentHeader(Schema):
    """The JSON part of an enrolment file: its examples, and how their features were made."""

    version: Literal[7] = FORMAT_VERSION
    encoder: str
    """The `encoder_key` of the bundle that made the features."""
    generator: str | None
    """That bundle's `generator_key`, or None if there are no views."""
    encoder_name: str
    """The encoder's name, for messages."""
    settings: Settings
    """The settings that made the examples' features, and that score the queries."""
    query_settings: Settings | None = None
    """The settings for queries, if those are to get other views than the examples did."""
    width: int = Field(ge=1)
    integer_labels: bool = False
    """Whether the labels were given to the Python API as integers."""
    stacked_greys: bool = False
    """Whether the images were given to the Python API as one array of (images, height, width)."""
    precision: Annotated[str, Field(pattern=r"^[a-z0-9+, ]{1,100}$")] | None = None
    """The precisions that the graphs ran in, joined by commas. Version 1 did not record it."""
    threshold: Annotated[float, Field(ge=0, le=2)] | Literal["auto", "off"] = "auto"
    """When the answer is `unknown`, for a run that gives no threshold."""
    bit_depth: int | None = Field(default=None, ge=8, le=32)
    """The bits that the camera filled in 16- and 32-bit images, for a run that gives none."""
    region: Annotated[Region | None, AfterValidator(checked_region)] = None
    """The part of every image that is classified, if not all of it."""
    regions: Annotated[Regions, AfterValidator(regions_of)] = Field(default_factory=dict)
    """The named regions of a query, which are classified in the place of `region`."""
    shrinks_first: bool = False
    """Whether its region was cut from shrunk photos. Its queries must then be as blurred."""
    accept: float | None = Field(default=None, gt=0, lt=1)
    """The share of known images that the threshold `auto` is to accept, if not nearly all."""
    descriptions: dict[_Label, _Description] = Field(default_factory=dict)
    """By class, the words that stand for its name. A class that has them needs no example."""
    named: list[_Label] = Field(default_factory=list)
    """The classes whose names or descriptions have a vector, in the order of those vectors."""
    unlabelled: int = Field(default=0, ge=0, le=limits.UNLABELLED)
    """The number of unlabelled images whose features are stored."""
    validation: list[EnrolledExample] = Field(default_factory=list)
    """Labelled images that only measure the head, for its confidence and its threshold."""
    folders: dict[str, list[str]] = Field(default_factory=dict)
    """By class, where `enroll` read its examples, so that a report can show them."""
    references: int = Field(default=0, ge=0, le=100)
    """The number of reference pictures whose features are stored. Version 3 had none."""
    light_views: list[str] = Field(default_factory=list)
    """The ids of the examples whose light views and fingerprints are stored."""
    fit: HeadFit | None = None
    """What was fitted to all this under `settings`. Any change drops it until the next fit."""
    examples: list[EnrolledExample]

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, data: Any) -> Any:
        return migrations.upgrade_enrolment(data)

    @model_validator(mode="after")
    def _check_names(self) -> EnrolmentHeader:
        if not self.descriptions.keys() <= set(self.named):
            raise ValueError("a description has no vector")
        return self

    @property
    def region_to_decode(self) -> Region | None:
        """The region that is cut as an image is decoded."""
        return None if self.shrinks_first else self.region

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that goes with this header, by name."""
        vectors, moved = 1 + self.settings.views, self.fit and self.fit.unlabelled
        rows = {
            "names": (len(self.named),),
            "unlabelled": (self.unlabelled,),
            "references": (self.references,),
            "validation": (len(self.validation), vectors),
            "shifts": (len({entry.label for entry in self.examples}) if moved else 0,),
        }
        used = {name: (*shape, self.width) for name, shape in rows.items() if shape[0]}
        if count := len(self.light_views):
            used["light_views"] = (count, len(light.KINDS), self.width)
            used["fingerprints"] = (count, scenes.FINGERPRINT)
        return {"features": (len(self.examples), vectors, self.width), **used}


def write_enrolment(
    file: IO[bytes], header: EnrolmentHeader, arrays: Mapping[str, np.ndarray]
) -> None:
    """Write a header with those of the arrays that it names."""
    # The server writes all of this at each change, so nothing is compressed or copied.
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header.model_dump_json())
        for name in header.shapes():
            data = np.ascontiguousarray(arrays[name], "<f4").reshape(-1).view(np.uint8)
            archive.writestr(zipfile.ZipInfo(f"{name}.f32"), data.data)


def read_enrolment(data: bytes, origin: object) -> tuple[EnrolmentHeader, dict[str, np.ndarray]]:
    """Parse what `write_enrolment` wrote, in any version. `origin` names the data in an error."""
    try:
        return _read(zipfile.ZipFile(io.BytesIO(data)), origin)
    except InputError:
        raise
    except (
        zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, OSError, RuntimeError
    ) as error:  # fmt: skip
        raise InputError(
            f"{origin} is damaged, or is not an enrolment ({error}). {REMEDY}"
        ) from error


def _read(
    archive: zipfile.ZipFile, origin: object
) -> tuple[EnrolmentHeader, dict[str, np.ndarray]]:
    def member(name: str, most: int) -> bytes:
        if archive.getinfo(name).file_size > most:
            raise ValueError(f"its {name} is too large")
        with archive.open(name) as stored:
            return stored.read(most + 1)

    data = parse_json(member(_HEADER, 4 * limits.TEXT_BYTES).decode(), origin, REMEDY)
    refuse_newer(origin, data, FORMAT_VERSION)
    header, arrays = validate(EnrolmentHeader, data, f"{origin} is damaged; copy it again"), {}
    for name, shape in header.shapes().items():
        most = min(4 * math.prod(shape), limits.ENROLMENT_BYTES)
        arrays[name] = np.frombuffer(member(f"{name}.f32", most), "<f4").reshape(shape)
        if not np.isfinite(arrays[name]).all():
            raise ValueError("it holds NaN or infinity")
    return header, arrays
