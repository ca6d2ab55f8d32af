"""Reading `episode.json`: labelled support images, and queries to classify."""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.folders.listing import images_in
from onesdaug.inputs.labels import classes_of
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import class_name, parse_json, read_text

FORMAT_VERSION = 1
_BACKSLASHES = "In JSON, write a path with forward slashes, or double each backslash."


@dataclass(frozen=True)
class EpisodeImage:
    """A support image or a query. Only a query may lack a label."""

    name: str
    """The path as the episode file gives it."""
    path: Path
    label: str | None


@dataclass(frozen=True)
class Episode:
    """One few-shot task: its classes, labelled support images, and queries to classify."""

    classes: list[str]
    support: list[EpisodeImage]
    queries: list[EpisodeImage]
    reader: Reader = DEFAULT_READER


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_label(value: object) -> object:
    if isinstance(value, float) and value.is_integer():  # As pandas and spreadsheets write 1.
        value = int(value)
    return class_name(str(value)) if type(value) in (str, int, float) else value


def _as_item(value: object) -> object:
    if isinstance(value, list) and len(value) == 2:
        return {"image": value[0], "label": value[1]}
    if not isinstance(value, str | dict):
        raise ValueError('an image is a path, {"image": path, "label": class} or [path, class]')
    return {"image": value} if isinstance(value, str) else value


_Path = Annotated[str, Field(min_length=1, max_length=4096)]
_Label = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_LENGTH), BeforeValidator(_as_label)
]
_Paths = Annotated[list[_Path], Field(min_length=1, fail_fast=True), BeforeValidator(_as_list)]


class _Item(Schema):
    image: _Path
    label: _Label | None = None


_Items = Annotated[
    list[Annotated[_Item, BeforeValidator(_as_item)]],
    Field(fail_fast=True, max_length=limits.IMAGES),
    BeforeValidator(_as_list),
]


class _ByClass(Schema):
    version: Literal[1] = 1
    support: dict[_Label, _Paths]
    query: _Items = Field(default_factory=list)


class _Listed(Schema):
    version: Literal[1] = 1
    support: _Items
    query: _Items = Field(default_factory=list)


def is_episode(path: Path) -> bool:
    """Return whether a path that may also be a dataset is meant as an episode file."""
    if path.suffix.lower() == ".json" or not path.is_file():
        return path.suffix.lower() == ".json" and not path.is_dir()
    with path.open("rb") as file:
        start = file.read(4096)
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")


def load_episode(
    path: Path, reader: Reader = DEFAULT_READER, *, needs_queries: bool = True
) -> Episode:
    """Read an episode file, and decode each image so that a bad one is named before models load."""
    episode = list_episode(path, reader, needs_queries=needs_queries)
    paths = dict.fromkeys(one.path for one in episode.support + episode.queries)
    episode.reader.check(paths)
    return episode


def list_episode(
    path: Path, reader: Reader = DEFAULT_READER, *, needs_queries: bool = True
) -> Episode:
    """Read an episode file and find its images. The supports settle any bit depth."""
    parsed, finder = _parse(path), _Finder(path, reader)
    entries = list(_support(parsed, path))
    names = classes_of((label for _, _, label in entries), exact=reader.exact_labels)
    entries = [(place, entry, names[label]) for place, entry, label in entries]
    if blank := [place for place, _, label in entries if not label]:
        raise InputError(f"{path}: {blank[0]} has a blank class. Give it a name.")
    classes = dict.fromkeys(label for _, _, label in entries)
    asked = (query.label for query in parsed.query if query.label is not None)
    names = classes_of(asked, classes, exact=reader.exact_labels)
    limits.check_size(len(classes), len(entries) + len(parsed.query), path)
    _check_choice(len(classes), f"{path}: support")
    if needs_queries and not parsed.query:
        raise InputError(f"{path}: query needs at least 1 image to classify. Add some.")
    support = [example for entry in entries for example in finder.examples(*entry)]
    queries = []
    for index, query in enumerate(parsed.query):
        label = None if query.label is None else names[query.label]
        if label is not None and label not in classes:
            close = get_close_matches(label, classes, 1)
            raise InputError(
                f"{path}: query.{index} has the label {query.label!r}, which is not a class in "
                f"support. {f'Did you mean {close[0]!r}? ' if close else ''}Correct the label or "
                "leave it out."
            )
        queries += finder.examples(f"query.{index}", query.image, label)
    return Episode(
        list(classes), support, queries, reader.with_depth_of(one.path for one in support)
    )


def of_dataset(dataset: Dataset) -> Episode:
    """Make an episode with all of a dataset's images as the support, and no queries."""
    limits.check_size(len(dataset.classes), len(dataset.paths), dataset.origin)
    _check_choice(len(dataset.classes), dataset.origin)
    dataset.reader.check(dataset.paths)
    support = [
        EpisodeImage(str(p), p, name) for name, paths in dataset.classes.items() for p in paths
    ]
    return Episode(list(dataset.classes), support, [], dataset.reader)


def _check_choice(classes: int, origin: object) -> None:
    if classes < 2:
        raise InputError(
            f"{origin} needs at least two classes to choose between, and has {classes}."
        )


def _parse(path: Path) -> _ByClass | _Listed:
    remedy = "`onesdaug demo` writes an example."
    text = read_text(path, f"Check the path; {remedy}")
    data = parse_json(text, path, _BACKSLASHES if "\\" in text else remedy)
    if not isinstance(data, dict):
        raise InputError(f'{path} must hold one object, with the keys "support" and "query".')
    refuse_newer(path, data, FORMAT_VERSION)
    data.pop("$schema", None)
    support = data.get("support")
    if isinstance(support, list):
        return validate(_Listed, data, str(path))
    if isinstance(support, dict):
        limits.check_size(len(support), len(support), path)
    parsed = validate(_ByClass, data, str(path))
    if len(parsed.support) < len(data["support"]):
        raise InputError(
            f"{path}: support has the same class name twice, with its accents encoded in two ways. "
            "Merge them."
        )
    return parsed


def _support(parsed: _ByClass | _Listed, path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each support entry's place in the file, its path and its label."""
    if isinstance(parsed, _ByClass):
        for label, entries in parsed.support.items():
            yield from ((f"support.{label}", entry, label) for entry in entries)
        return
    for index, item in enumerate(parsed.support):
        if item.label is None:
            raise InputError(f'{path}: support.{index} has no class. Give it a "label".')
        yield f"support.{index}", item.image, item.label


class _Finder:
    def __init__(self, file: Path, reader: Reader) -> None:
        self._file, self._reader = file, reader
        self._images_in = cache(
            lambda folder: [p for p in images_in(folder) if reader.takes(p.name)]
        )
        self._count = 0

    def examples(self, place: str, entry: str, label: str | None) -> list[EpisodeImage]:
        file, typed = self._file, entry.replace("\\", "/")
        spellings = (entry, typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD")))
        name = next((one for one in spellings if os.path.exists(file.parent / one)), None)
        if name is None:
            raise InputError(
                f"{file}: {place} names {entry!r}, but {file.parent / typed} does not exist. Paths "
                f"are relative to the episode file. {'' if entry.isprintable() else _BACKSLASHES}"
            )
        path = file.parent / name
        found = self._images_in(path) if path.is_dir() else None
        if found == []:
            raise InputError(
                f"{file}: {place} names the folder {path}, which has no images directly in it"
                f"{self._reader.among}. Add some, or name its subfolders."
            )
        self._count += len(found or [path])
        limits.check_size(0, self._count, file)
        if found is None:
            return [EpisodeImage(name, path, label)]
        return [EpisodeImage(f"{name.rstrip('/')}/{image.name}", image, label) for image in found]
