"""Reading `episode.json`: labelled support images, and queries to classify."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from onesdaug.errors import InputError
from onesdaug.progress import SILENT, Progress
from onesdaug.runtime.decoding import check_images
from onesdaug.runtime.folders import images_in
from onesdaug.schema import Schema, validate


@dataclass(frozen=True)
class Example:
    name: str
    """The path as the episode file gives it."""
    path: Path
    label: str | None


@dataclass(frozen=True)
class Episode:
    classes: list[str]
    support: list[Example]
    queries: list[Example]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_query(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError('a query is a path, or {"image": path, "label": class}')
    return {"image": value} if isinstance(value, str) else value


_Path = Annotated[str, Field(min_length=1)]


class _Query(Schema):
    image: _Path
    label: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None


class _EpisodeFile(Schema):
    version: Literal[1] = 1
    support: dict[str, Annotated[list[_Path], BeforeValidator(_as_list), Field(min_length=1)]]
    query: Annotated[
        list[Annotated[_Query, BeforeValidator(_as_query)]],
        BeforeValidator(_as_list),
        Field(min_length=1),
    ]


def load_episode(path: Path, progress: Progress = SILENT) -> Episode:
    """Every image is decoded once here, so that a bad one is named before any model loads."""
    parsed = validate(_EpisodeFile, _read_json(path), str(path))
    if len(parsed.support) < 2:
        raise InputError(
            f"{path}: support needs at least two classes to choose between, and has "
            f"{len(parsed.support)}."
        )
    support = [
        example
        for label, entries in parsed.support.items()
        for entry in entries
        for example in _examples(path, f"support.{label}", entry, label)
    ]
    queries = []
    for index, query in enumerate(parsed.query):
        if query.label is not None and query.label not in parsed.support:
            raise InputError(
                f"{path}: query.{index} has the label {query.label!r}, which is not a class in "
                f"support ({', '.join(parsed.support)}). Correct the label or leave it out."
            )
        queries += _examples(path, f"query.{index}", query.image, query.label)
    check_images(dict.fromkeys(example.path for example in support + queries), progress)
    return Episode(list(parsed.support), support, queries)


def _read_json(path: Path) -> object:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(f"{path}: the key {key!r} appears {count} times. Merge them.")
        return dict(pairs)

    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read the episode file {path}: {error.strerror}. Check the path; "
            "`onesdaug demo` writes an example."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise InputError(f'{path} must hold one object, with the keys "support" and "query".')
    return data


def _examples(file: Path, place: str, entry: str, label: str | None) -> list[Example]:
    name = entry if os.path.exists(file.parent / entry) else entry.replace("\\", "/")
    path = file.parent / name
    if not os.path.exists(path):
        raise InputError(
            f"{file}: {place} names {entry!r}, but {path} does not exist. Paths are relative to "
            "the episode file."
        )
    if not path.is_dir():
        return [Example(entry, path, label)]
    found = images_in(path)
    if not found:
        raise InputError(
            f"{file}: {place} names the folder {path}, which has no images directly in it. Add "
            "some, or name its subfolders."
        )
    return [Example(f"{name.rstrip('/')}/{image.name}", image, label) for image in found]
