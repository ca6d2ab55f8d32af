"""Keeping a graph's compiled stages on disk, since compiling a large one takes tens of seconds.

OpenVINO writes and reads the files. Its own keys would hash a model that had first been read and
rewritten, which is much of the cost, so the keys are ours.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from onesdaug.bundle.workspace import read_record
from onesdaug.engines.openvino import ov
from onesdaug.engines.openvino.stages import Stage
from onesdaug.errors import InputError
from onesdaug.files import locked, remove, staged
from onesdaug.schema import Schema

Compile = Callable[[Stage, Mapping[str, object]], Any]
"""A function that compiles a stage, with these further OpenVINO properties."""
CompiledStages = list[tuple[Stage, Any]]
_RECORD = "stages.json"


class _StoredStage(Schema):
    is_network: bool
    inputs: list[str]
    outputs: list[str]
    checksum: str
    """Of its file. OpenVINO would run one with damaged weights."""


class _Record(Schema):
    stages: list[_StoredStage]


@dataclass(frozen=True)
class CompiledCache:
    """One graph's folder of compiled forms. Where it cannot be written, nothing is kept."""

    folder: Path
    key: str
    """A hash of the graph, the library and the processor. Forms with another key are deleted."""
    variant: str
    """Which of the forms with that key is wanted, such as its precision."""

    @property
    def entry(self) -> Path:
        """The folder of the wanted form."""
        return self.folder / f"{self.key}-{self.variant}"

    def load(self, compile: Compile) -> CompiledStages | None:
        """Return the stored stages, or None if any is absent or damaged."""
        with suppress(OSError, RuntimeError):
            record, found = read_record(_Record, self.entry / _RECORD), []
            for number, stored in enumerate(record.stages if record else ()):
                if _checksum(self.entry / f"{number}.blob") != stored.checksum:
                    return None
                # Where OpenVINO cannot use its file, it compiles the model that it is given.
                stage = Stage(ov.Model([], []), stored.is_network, stored.inputs, stored.outputs)
                compiled = compile(stage, _properties(self.entry, number))
                if len(compiled.outputs) != len(stage.outputs):
                    return None
                found.append((stage, compiled))
            return found or None
        return None

    def store(self, stages: Sequence[Stage], compile: Compile, size: int) -> CompiledStages:
        """Compile the stages, and keep them if there is room for twice their weights' `size`."""
        found: CompiledStages = []
        with suppress(OSError, InputError), locked(self.folder / ".lock", "It is being written."):
            for old in self.folder.glob("[!.]*"):
                if old == self.entry or not old.name.startswith(self.key):
                    remove(old)
            if shutil.disk_usage(self.folder).free > 2 * size + 2**28:
                with staged(self.entry) as scratch:
                    found = [(s, compile(s, _properties(scratch, n))) for n, s in enumerate(stages)]
                    _write_record(scratch, stages)
        return found or [(stage, compile(stage, {})) for stage in stages]


def _properties(folder: Path, number: int) -> dict[str, object]:
    return {"CACHE_DIR": str(folder), "CACHE_BLOB_ID": number}


def _write_record(folder: Path, stages: Sequence[Stage]) -> None:
    stored = []
    for number, stage in enumerate(stages):
        blob = folder / f"{number}.blob"
        blob.chmod(folder.stat().st_mode & 0o666)  # OpenVINO hides it from a service's own user.
        ports = {"inputs": stage.inputs, "outputs": stage.outputs}
        stored.append(_StoredStage(is_network=stage.is_network, **ports, checksum=_checksum(blob)))
    (folder / _RECORD).write_text(_Record(stages=stored).model_dump_json(), "utf-8")


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
