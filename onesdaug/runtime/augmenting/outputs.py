"""The folder that views go to, and its log, which says what is finished."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import Field, ValidationError

from onesdaug.bundle import Bundle
from onesdaug.errors import InputError
from onesdaug.files import key_of, locked, write_atomically
from onesdaug.runtime.augmenting.rendering import ImageTask, RenderedViews, ViewRequest
from onesdaug.schema import Schema, refuse_newer

FORMAT_VERSION = 1
LOG = "augment-log.jsonl"
SHEET = "contact-sheet.png"


class LogRecord(Schema):
    """A line of the log. It is added once all of an image's files are whole."""

    version: Literal[1] = 1
    image: str
    digest: str
    made_with: str
    """A key of the generator and the settings."""
    endings: list[Annotated[str, Field(pattern=r"^\.(view|warp)\d+\.[a-z]+$")]]
    seconds: float
    peak_mib: float
    backend: str


class OutputFolder:
    """The folder of written views, with the log that lets a later run skip finished images."""

    def __init__(self, folder: Path, request: ViewRequest, key: str, log: IO[bytes]) -> None:
        self.folder = folder
        self._request = request
        self._key = key
        self._log = log
        self._records = {record.image: record for record in _read(log, folder / LOG)}

    def paths(self, task: ImageTask) -> list[Path]:
        """Return the files to write for an image, in the order of the request's endings."""
        return [self.folder / (task.name + ending) for ending in self._request.endings]

    def check(self, tasks: Sequence[ImageTask], *, overwrite: bool, sheet: bool) -> None:
        """Refuse to replace an input, or views from other settings or models unless `overwrite`.

        Call it before any work starts.
        """
        inputs = {os.path.realpath(task.file.path) for task in tasks}
        written = (path for task in tasks for path in [*self.paths(task), *self._earlier(task)])
        for path in (*written, *[self.folder / SHEET] * sheet):
            if os.path.realpath(path) in inputs:
                raise InputError(f"{path} is an input, and would be replaced. Give another --out.")
        others = [t for t in tasks if (r := self._records.get(t.name)) and r.made_with != self._key]
        if others and not overwrite:
            raise InputError(
                f"{self.folder} holds views of {len(others)} of these images that were made with "
                "other settings or models. Give another --out, or add --overwrite."
            )

    def has(self, task: ImageTask) -> bool:
        """Return whether all of an image's requested files exist and are up to date."""
        record = self._current(task)
        finished = record is not None and set(self._request.endings) <= set(record.endings)
        return finished and all(path.is_file() for path in self.paths(task))

    def write(self, rendered: RenderedViews, backend: str) -> LogRecord:
        """Write an image's files in place of any stale ones, then log it and return the record."""
        task, kept = rendered.task, self._current(rendered.task)
        if kept is None:  # Delete stale files first, so no mix of old and new looks finished.
            for path in self._earlier(task):
                path.unlink(missing_ok=True)
            if task.name in self._records:
                self._append(self._records[task.name].model_copy(update={"endings": []}))
        for path, data in zip(self.paths(task), rendered.files, strict=True):
            write_atomically(path, data)
        record = LogRecord(
            image=task.name,
            digest=task.file.digest.hex(),
            made_with=self._key,
            endings=sorted({*self._request.endings, *(kept.endings if kept else ())}),
            seconds=round(rendered.seconds, 5),
            peak_mib=round(rendered.peak_mib, 1),
            backend=backend,
        )
        self._append(record)
        return record

    def _append(self, record: LogRecord) -> None:
        self._log.write(json.dumps(record.model_dump()).encode() + b"\n")
        self._log.flush()

    def _current(self, task: ImageTask) -> LogRecord | None:
        record = self._records.get(task.name)
        same = record and (record.digest, record.made_with) == (task.file.digest.hex(), self._key)
        return record if same else None

    def _earlier(self, task: ImageTask) -> list[Path]:
        record = self._records.get(task.name)
        return [self.folder / (task.name + ending) for ending in record.endings] if record else []


def _read(log: IO[bytes], path: Path) -> Iterator[LogRecord]:
    """Yield the log's records. A line that a crash cut short is skipped, so its image is redone."""
    log.seek(0)
    line = b"\n"
    for line in log:
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            continue
        refuse_newer(path, data, FORMAT_VERSION)
        with suppress(ValidationError):
            yield LogRecord.model_validate(data)
    if not line.endswith(b"\n"):
        log.write(b"\n")


@contextmanager
def open_outputs(folder: Path, bundle: Bundle, request: ViewRequest) -> Iterator[OutputFolder]:
    """Lock the output folder against other runs, and open its log."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    busy = f"Another run is writing to {folder}. Wait for it, or give another --out."
    with (
        locked(folder / ".lock", busy, abandoned="**/.*.????????"),
        (folder / LOG).open("ab+") as log,
    ):
        yield OutputFolder(
            folder, request, key_of(bundle.generator_key, request.settings.of_views), log
        )
