"""Changing a bundle's folder safely.

Each stored item is named after all that shaped it and appears whole, and the manifest is replaced
last. So an interrupted export leaves the old bundle working and its own finished items in place.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import MANIFEST
from onesdaug.errors import InputError
from onesdaug.files import locked, remove, remove_abandoned
from onesdaug.schema import S

GRAPHS = "graphs"
ENGINES = "engines"
ADAPTED, REPORT = "adapted.pt", "report.html"
"""The files that `adapt` writes before its folder becomes a bundle."""
DISTILLED = "distilled.pt"
_LOCK = ".lock"
_ITEM = re.compile(r"[a-z]+(-\d+|-[a-z]+)?-[0-9a-f]{16}(\.[a-z]+)?")


@contextmanager
def editing(folder: Path) -> Iterator[None]:
    """Lock a bundle's folder against other writers. It must be new, empty or a bundle."""
    if folder.exists():
        if not folder.is_dir():
            raise InputError(f"{folder} is a file. Give --bundle a folder.")
        names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
        names -= {ADAPTED, REPORT} if ADAPTED in names else set()
        if names - {GRAPHS, ENGINES, DISTILLED, "cache"} and not _is_bundle(folder):
            raise InputError(
                f"{folder} holds other files and is not a bundle. Give --bundle a new or empty "
                "folder."
            )
    busy = f"Another export is writing to {folder}. Wait for it, or choose another --bundle."
    with locked(folder / _LOCK, busy):
        for part in (GRAPHS, ENGINES):
            remove_abandoned(folder / part)
        yield


def _is_bundle(folder: Path) -> bool:
    """Return whether the folder's manifest is ours, even if damaged, and not another program's."""
    graphs = (folder / GRAPHS).glob("*")
    manifest = folder / MANIFEST
    return manifest.is_file() and (
        any(_ITEM.fullmatch(entry.name) for entry in graphs)
        or b'"weight_digests"' in manifest.read_bytes()
    )


def read_record(schema: type[S], path: Path) -> S | None:
    """Read the JSON record of a stored item, or return None if it is missing or damaged."""
    try:
        return schema.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def commit(bundle: Bundle) -> None:
    """Save the bundle's manifest, then delete the stored items that it does not use."""
    bundle.save()
    used = {PurePosixPath(file.path).parts[1].split(".")[0] for file in bundle.manifest.files}
    for part in (bundle.folder / GRAPHS, bundle.folder / ENGINES, bundle.cache):
        for entry in part.glob("*"):
            if _ITEM.fullmatch(entry.name) and entry.stem not in used:
                remove(entry)
