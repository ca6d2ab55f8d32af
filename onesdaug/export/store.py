"""The cache of exported graphs: each is written once, checked, and stored under its key."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import progress
from onesdaug.bundle.folder import fault_in, read_arrays
from onesdaug.bundle.manifest import FP16_LIMIT, Form, Graph, Precision, StoredFile
from onesdaug.bundle.workspace import GRAPHS, read_record
from onesdaug.engines.base import BackendRequest
from onesdaug.engines.compare import probe_error
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.host import release_memory
from onesdaug.engines.ort import CpuBackend
from onesdaug.errors import BackendError, NumericalError, is_out_of_memory
from onesdaug.export.forms import marked_path
from onesdaug.files import key_of, remove, staged

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
WHOLE_GRAPH = "the whole graph"
"""Among the parts of a graph that keep a higher precision, all of it."""
SENTENCES = ("a photo of a cat.", "a white cup of black coffee, on a saucer with a spoon.", "7")
"""The inputs of the text graph's probe."""


@dataclass(frozen=True)
class ExportRequest:
    """Where and how `GraphStore` wants one graph to be written."""

    name: str
    path: Path
    weights: str
    """The name of the weights' file, beside `path`."""
    max_batch: int
    in_fp16: bool
    """Whether to convert the graph to FP16."""


@dataclass(frozen=True)
class WrittenGraph:
    """A graph written as ONNX, with what `GraphStore` needs to check and record it."""

    fused: dict[Form, Path]
    probe: Arrays
    """Sample inputs, and the original model's outputs for them."""
    fields: dict[str, Any]
    """The fields of `bundle.Graph` that the writer knows."""
    head: Mapping[str, np.ndarray] | None = None
    tokenizer: str | None = None


def refuse_damaged(name: str, answers: Arrays) -> None:
    """Raise `NumericalError` if the original model's outputs hold NaN or infinity."""
    if not all(np.isfinite(value).all() for value in answers.values()):
        raise NumericalError(
            f"The original model of {name} gives NaN or infinity even in FP32. Its weights "
            "are damaged: download them again, or choose another model."
        )


TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}
"""The largest `relative_error` allowed, for a graph at export and for its engine on first load."""
VERSIONS = {
    "tables": 1,
    "upscale": 1,
    "condition": 1,
    "perturb": 1,
    "denoise": 3,
    "decode": 1,
    "encode": 5,
    "text": 2,
    "small": 1,
}
"""Raise an item's number when a change to `export` or `models` changes what is stored for it."""
_RECORD = "record.json"
Writer = Callable[[ExportRequest], WrittenGraph]


@dataclass(frozen=True)
class GraphStore:
    """The `graphs` folder of a bundle that is being exported."""

    folder: Path
    precision: Precision
    keep_fp32: frozenset[str]
    common_key: str
    """A hash of what affects every item: the libraries, the precision and the sample images."""
    fp32_advice: Callable[[str], str]
    """Gives the sentence that tells a user how to keep a kind of graph in FP32 on the target."""
    finished: Mapping[str, Graph] = field(default_factory=dict)
    """8-bit graphs that are up to date. Each stands in for the graph that it was made from."""

    def graph(self, name: str, key: object, max_batch: int, write: Writer) -> Graph:
        """Return the graph stored for `key`, writing and checking it first if there is none.

        `write`, which loads models, is called only in that case.
        """
        kind = name.partition("-")[0]
        kept = kind in self.keep_fp32

        def make(scratch: Path) -> Graph:
            graph = self._write(name, max_batch, write, scratch, kept=kept)
            release_memory()  # The torch model must be gone before ONNX Runtime loads its copy.
            return self._check(graph, scratch)

        key = key_of(VERSIONS[kind], self.common_key, key, max_batch, kept)
        graph = self.finished.get(name) or self.find_or_make(name, key, make)
        if graph.usage:
            log.info(f"{name}: {graph.usage}")
        if graph.fp32_parts and not kept:
            log.warning(
                f"{name} would overflow FP16 (limit {FP16_LIMIT:,.0f}), so this stays in "
                f"FP32, which is slower: {', '.join(graph.fp32_parts)}."
            )
        return graph

    def find(self, name: str, key: str) -> Graph | None:
        """Return the graph stored under `key`, or None if it is absent or a file is damaged."""
        graph = read_record(Graph, self.folder / GRAPHS / f"{name}-{key}" / _RECORD)
        whole = graph and not any(fault_in(self.folder, file) for file in graph.files)
        return graph if whole else None

    def find_or_make(self, name: str, key: str, make: Callable[[Path], Graph]) -> Graph:
        """Return the graph stored under `key`, or make and store it.

        `make` writes a graph's files in the folder that it is given.
        """
        if graph := self.find(name, key):
            log.info(f"{name}: up to date")
            return graph
        item, started = f"{GRAPHS}/{name}-{key}", time.monotonic()
        remove(self.folder / item)
        with staged(self.folder / item) as scratch, _naming(name):
            scratch.mkdir()
            graph = _moved(make(scratch), item)
            release_memory()
            (scratch / _RECORD).write_text(graph.model_dump_json(indent=2), "utf-8")
        log.info(
            f"{name}: {graph.precision}, error {graph.error:.1e} (tolerance "
            f"{graph.tolerance:.2g}), largest activation {graph.largest_activation:,.0f}, "
            f"{time.monotonic() - started:.0f} s"
        )
        return graph

    def tables(self, key: object, compute: Callable[[], Arrays]) -> StoredFile:
        """Return the file of the denoise graph's tables for `key`, computing them if needed."""
        item = f"{GRAPHS}/tables-{key_of(VERSIONS['tables'], self.common_key, key)}"
        file = read_record(StoredFile, self.folder / item / _RECORD)
        if file and not fault_in(self.folder, file):
            log.info("tables: up to date")
            return file
        progress.update("tables: encoding the prompt and the timesteps")
        remove(self.folder / item)
        with staged(self.folder / item) as scratch:
            scratch.mkdir()
            np.savez(scratch / "tables.npz", allow_pickle=False, **compute())
            file = StoredFile.of(scratch / "tables.npz", f"{item}/tables.npz")
            (scratch / _RECORD).write_text(file.model_dump_json(indent=2), "utf-8")
        release_memory()
        log.info("tables: written")
        return file

    def arrays(self, file: StoredFile) -> Arrays:
        """Read the arrays of a stored `.npz` file."""
        return read_arrays(self.folder / file.path)

    def _write(
        self, name: str, max_batch: int, write: Writer, scratch: Path, *, kept: bool
    ) -> Graph:
        progress.update(f"{name}: loading")
        files = {"onnx": f"{name}.onnx", "weights": f"{name}.onnx.data", "probe": "probe.npz"}
        in_fp16 = self.precision == "fp16"
        path = scratch / files["onnx"]
        written = write(
            ExportRequest(name, path, files["weights"], max_batch, in_fp16 and not kept)
        )
        np.savez(scratch / files["probe"], allow_pickle=False, **written.probe)
        if written.head:
            files["head"] = "head.npz"
            np.savez(scratch / files["head"], allow_pickle=False, **written.head)
        if written.tokenizer:
            files["tokenizer"] = "tokenizer.json"
            (scratch / files["tokenizer"]).write_text(written.tokenizer, "utf-8")
        files["marked"] = marked_path(path).name
        fields = dict(written.fields)
        fields |= {role: StoredFile.of(scratch / file, file) for role, file in files.items()}
        if in_fp16 and kept:
            fields["fp32_parts"] = (WHOLE_GRAPH,)
        return Graph(
            name=name,
            error=0.0,
            tolerance=TOLERANCE["fp16" if in_fp16 else fields["precision"]],
            fused={form: StoredFile.of(path, path.name) for form, path in written.fused.items()},
            **fields,
        )

    def _check(self, graph: Graph, scratch: Path) -> Graph:
        progress.update(f"{graph.name}: comparing with the original")
        probe = read_arrays(scratch / graph.probe.path)
        # A second image tests the batch axis. On a large graph it would cost gigabytes and minutes.
        batch = 1 if graph.is_large else 2
        with closing(CpuBackend(BackendRequest(scratch, None))) as backend:
            error = probe_error(Engine(Device(backend), graph).run_once, graph, probe, batch)
        if error > graph.tolerance:
            remedy = (
                self.fp32_advice(graph.kind)
                if graph.precision == "fp16"
                else "Upgrade the packages that export uses."
            )
            raise NumericalError(
                f"The {graph.name} graph is off by {error:.2g} from its original model, past the "
                f"tolerance of {graph.tolerance:g}. {remedy} Or choose another model."
            )
        return graph.model_copy(update={"error": error})


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise BackendError(
            f"Out of memory while exporting the {name} graph. Close other programs, or lower "
            "--size. A rerun keeps the graphs that are finished."
        ) from error


def _moved(graph: Graph, item: str) -> Graph:
    def moved(file: StoredFile) -> StoredFile:
        return file.model_copy(update={"path": f"{item}/{file.path}"})

    files = {role: moved(file) for role, file in graph if isinstance(file, StoredFile)}
    fused = {form: moved(file) for form, file in graph.fused.items()}
    return graph.model_copy(update={**files, "fused": fused})
