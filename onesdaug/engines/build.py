"""Building a bundle's TensorRT engines from its ONNX files. It needs no torch."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

from onesdaug.bundle import Bundle, EngineRecord, Graph, StoredFile, fault_in
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.engines.table import check_runs
from onesdaug.engines.tensorrt import CLASSIC, RTX, check_gpu_takes
from onesdaug.errors import BackendError, install_command, require
from onesdaug.files import key_of, staged, write_atomically
from onesdaug.progress import SILENT, Progress
from onesdaug.workspace import ENGINES, read_record

Flavour = Literal["auto", "rtx", "classic"]
_FP8_CARDS = [(8, 9), (12, 0), (12, 1)]
ENGINE_VERSION = 1
"""Raise it when a change to `build_worker` changes the engines, so that they are built again."""


@dataclass(frozen=True)
class Builder:
    """The TensorRT that will build, and the GPU that it builds for."""

    library: str
    version: str
    gpu: str | None


def find_builder(flavour: Flavour = "auto") -> Builder:
    """With `auto`, TensorRT-RTX if it is installed and classic TensorRT otherwise."""
    wanted = {"auto": (RTX, CLASSIC), "rtx": (RTX,), "classic": (CLASSIC,)}[flavour]
    library = next((name for name in wanted if find_spec(name)), None)
    if library is None:
        extra = "trt-classic" if flavour == "classic" else "trt"
        raise BackendError(
            f"Building engines needs {' or '.join(wanted)}, which is not installed. "
            f"Run: {install_command(extra)}"
        )
    require("trt", "Building engines")
    try:
        version = import_module(library).__version__
    except (ImportError, OSError) as error:
        raise BackendError(f"{library} cannot be imported ({error}). Install it again.") from error
    if library == CLASSIC and int(version.split(".")[0]) < 10:
        raise BackendError(f"TensorRT {version} is too old. Install TensorRT 10 or 11.")
    try:
        return Builder(library, version, describe_gpu())
    except NoGpuError as error:
        if library == RTX:
            return Builder(library, version, None)
        raise BackendError(
            f"Classic TensorRT builds only on a GPU, and {error}. Use --tensorrt rtx, or export "
            "with --target cuda and run `onesdaug build` on the machine with the GPU."
        ) from error


def build_engines(bundle: Bundle, builder: Builder, progress: Progress = SILENT) -> Bundle:
    """The bundle with an engine for each graph. The caller holds the folder, and commits."""
    graphs = bundle.manifest.graphs
    for graph in graphs.values():
        check_runs("trt", graph.precision, graph.int8_form)
        check_gpu_takes(graph.precision, builder.gpu)
    engines = {}
    for done, graph in enumerate(graphs.values()):
        progress.update(f"{graph.name}: building the engine", done, len(graphs))
        engines[graph.name] = _engine(bundle, graph, builder, progress)
    manifest = bundle.manifest.model_copy(update={"target": "trt", "engines": engines})
    return Bundle(bundle.folder, manifest)


def build_job(bundle: Bundle, graph: Graph, gpu: str | None) -> dict[str, object]:
    """What `build_worker` must know to build a graph for `gpu`, or portably with none."""
    return {
        "onnx": str(bundle.folder / graph.onnx.path),
        # Tuned for one image, the case that latency is measured on; larger batches are accepted.
        "profile": {
            name: [spec.full_shape(1, 1), spec.full_shape(1), spec.full_shape(graph.max_batch)]
            for name, spec in graph.inputs.items()
        },
        "current_gpu": gpu is not None,
        # The usual portable engine would include Ampere, which cannot run FP8.
        "capabilities": _FP8_CARDS if graph.precision == "fp8" and not gpu else None,
    }


def _engine(bundle: Bundle, graph: Graph, builder: Builder, progress: Progress) -> EngineRecord:
    job = build_job(bundle, graph, builder.gpu)
    sources = graph.onnx.sha256, graph.weights.sha256
    key = key_of(ENGINE_VERSION, sources, job["profile"], asdict(builder))
    path = f"{ENGINES}/{graph.name}-{key}.engine"
    record_path = (bundle.folder / path).with_suffix(".json")
    record = read_record(EngineRecord, record_path)
    if record and not fault_in(bundle.folder, record.file):
        progress.note(f"{graph.name} engine: up to date")
        return record
    started = time.monotonic()
    for file in (graph.onnx, graph.weights):
        bundle.path(file, verify=True)
    with staged(bundle.folder / path) as scratch:
        _run_worker(job | {"engine": str(scratch)}, graph, builder)
        record = EngineRecord(file=StoredFile.of(scratch, path), **asdict(builder))
    write_atomically(record_path, record.model_dump_json(indent=2))
    progress.note(
        f"{graph.name} engine: built in {time.monotonic() - started:.0f} s, "
        f"{record.file.size / 2**20:.1f} MiB"
    )
    return record


def _run_worker(job: dict[str, object], graph: Graph, builder: Builder) -> None:
    """In a child process, because the builder can crash outright and keeps what it allocates."""
    environment = os.environ | {
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(builder.library == RTX)),
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
    }
    worker = subprocess.run(
        [sys.executable, "-m", "onesdaug.engines.build_worker"],
        input=json.dumps(job),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if worker.returncode:
        ending = (
            f"was killed by signal {-worker.returncode}"
            if worker.returncode < 0
            else f"failed with status {worker.returncode}"
        )
        log = "\n".join(worker.stdout.strip().splitlines()[-12:])
        raise BackendError(
            f"The builder of {builder.library} {builder.version} {ending} on the {graph.name} "
            "graph. Finished graphs and engines are kept. If memory ran out, free some or lower "
            "--size; otherwise try the other --tensorrt, or --target torch. Its last words:\n" + log
        )
