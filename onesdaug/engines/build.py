"""Building a bundle's TensorRT engines from its ONNX files. It needs no torch."""

from __future__ import annotations

import json
import logging
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from onesdaug import progress
from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.folder import fault_in
from onesdaug.bundle.manifest import EngineRecord, Graph, Precision, StoredFile
from onesdaug.bundle.workspace import ENGINES, read_record
from onesdaug.engines.cards import (
    ADA,
    CLASSIC,
    NO_FP32_ON_TURING,
    RTX,
    RTX_CARDS,
    TURING,
    Capability,
    Library,
    capability_of,
    check_card_takes,
    fp32_advice,
)
from onesdaug.engines.cuda import NoGpuError, OldDriverError, describe_gpu
from onesdaug.engines.table import check_runs
from onesdaug.errors import BackendError, InputError, require
from onesdaug.files import key_of, staged, write_atomically
from onesdaug.installation import install_command

log = logging.getLogger(__name__)
Flavour = Literal["auto", "rtx", "classic"]
ENGINE_VERSION = 1
"""Raise it when a change to `build_worker` changes the engines, so that they are built again."""
HAS_FP32_PRODUCTS = 75
"""The exit status with which `build_worker` refuses FP32 matrix products for Turing."""


@dataclass(frozen=True)
class Builder:
    """The TensorRT that will build, and the GPU that it builds for."""

    library: Library
    version: str
    gpu: str | None
    """The description of the local GPU, if the engines are built for it."""
    card: str | None = None
    """A name in `RTX_CARDS`, if they are built for that card. With neither, they are portable."""

    @property
    def capability(self) -> Capability | None:
        """The target's compute capability, or None for portable engines."""
        return capability_of(self.gpu) if self.gpu else RTX_CARDS.get(self.card or "")

    @property
    def is_rtx_on_turing(self) -> bool:
        """Whether TensorRT-RTX builds for Turing, where it has no FP32 matrix products."""
        return (self.library, self.capability) == (RTX, TURING)

    def cards(self, precision: Precision) -> tuple[str, ...]:
        """Return the cards for TensorRT-RTX to target.

        With none, it builds for the local GPU, or for Ampere and later.
        """
        if self.capability is None and precision == "fp8":
            return tuple(name for name, capability in RTX_CARDS.items() if capability >= ADA)
        return (self.card,) if self.card else ()

    def check_takes(self, precision: Precision) -> None:
        """Refuse a precision that the card lacks."""
        check_card_takes(precision, self.capability)
        if precision == "fp32" and self.card and self.capability == TURING:
            raise InputError(f"{NO_FP32_ON_TURING}. Export in fp16, or with --target cuda.")

    def fp32_advice(self, kind: str) -> str:
        """Return a sentence that says how to run a kind of graph in FP32 on the target card."""
        return fp32_advice(kind, self.library, self.capability)


def find_builder(flavour: Flavour = "auto", card: str | None = None) -> Builder:
    """Return the builder for `card`, else for the local GPU, else for portable engines.

    `auto` takes TensorRT-RTX if it is installed and lists the card, and else classic TensorRT.
    """
    if card:
        if flavour == "classic":
            raise InputError(
                "Classic TensorRT builds only for the GPU that it runs on. Leave out --gpu, or use "
                "--tensorrt rtx."
            )
        return Builder(*_find_library("rtx"), None, card)
    try:
        gpu = describe_gpu()
    except OldDriverError as error:
        raise BackendError(
            f"Engines could not run here, because {error}. To build for another machine, name its "
            "card, as in --gpu sm86."
        ) from error
    except NoGpuError as error:
        library, version = _find_library(flavour)
        if library == RTX:
            return Builder(library, version, None)
        raise BackendError(
            f"Classic TensorRT builds only on a GPU, and {error}. Use --tensorrt rtx, or export "
            "with --target cuda and run `onesdaug build` on the machine with the GPU."
        ) from error
    if flavour == "auto" and capability_of(gpu) not in RTX_CARDS.values():
        if not find_spec(CLASSIC):
            raise BackendError(
                f"TensorRT-RTX does not list the {gpu}, and classic TensorRT is not installed. "
                f"Run: {install_command('trt-classic')}. Or try anyway with --tensorrt rtx."
            )
        flavour = "classic"
    return Builder(*_find_library(flavour), gpu)


def _find_library(flavour: Flavour) -> tuple[Library, str]:
    """Return the module name and version of the installed TensorRT of this flavour."""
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
    return library, version


def build_engines(bundle: Bundle, builder: Builder) -> Bundle:
    """Build an engine for each graph, reusing any that is up to date, and return the new bundle.

    The caller must hold the folder's lock, and commit the manifest afterwards.
    """
    graphs = bundle.manifest.graphs
    check_runs("trt", bundle)
    for graph in graphs.values():
        check_card_takes(graph.precision, builder.capability)
    if builder.is_rtx_on_turing and any(graph.precision == "int8" for graph in graphs.values()):
        log.warning("On Turing, TensorRT-RTX runs INT8 convolutions in FP16, and gains little.")
    engines = {}
    for done, graph in enumerate(graphs.values()):
        progress.update(f"{graph.name}: building the engine", done, len(graphs))
        engines[graph.name] = _engine(bundle, graph, builder)
    manifest = bundle.manifest.model_copy(update={"target": "trt", "engines": engines})
    return Bundle(bundle.folder, manifest)


def build_job(bundle: Bundle, graph: Graph, builder: Builder) -> dict[str, object]:
    """Return the JSON job from which `build_worker` builds a graph's engine."""
    return {
        "onnx": str(bundle.folder / graph.onnx.path),
        # Tuned for one image, the case that latency is measured on; larger batches are accepted.
        "profile": {
            name: [spec.full_shape(1, 1), spec.full_shape(1), spec.full_shape(graph.max_batch)]
            for name, spec in graph.inputs.items()
        },
        "current_gpu": builder.gpu is not None,
        "capabilities": [RTX_CARDS[card] for card in builder.cards(graph.precision)] or None,
        "refuse_fp32_products": builder.is_rtx_on_turing,
    }


def _engine(bundle: Bundle, graph: Graph, builder: Builder) -> EngineRecord:
    job = build_job(bundle, graph, builder)
    sources = graph.onnx.sha256, graph.weights.sha256
    key = key_of(ENGINE_VERSION, sources, job["profile"], asdict(builder))
    path = f"{ENGINES}/{graph.name}-{key}.engine"
    record_path = (bundle.folder / path).with_suffix(".json")
    record = read_record(EngineRecord, record_path)
    if record and not fault_in(bundle.folder, record.file):
        log.info(f"{graph.name} engine: up to date")
        return record
    started = time.monotonic()
    for file in (graph.onnx, graph.weights):
        bundle.path(file, verify=True)
    with staged(bundle.folder / path) as scratch:
        said = _run_worker(job | {"engine": str(scratch)}, graph, builder)
        record = EngineRecord(
            file=StoredFile.of(scratch, path),
            library=builder.library,
            version=builder.version,
            gpu=builder.gpu,
            cards=builder.cards(graph.precision),
            weights_bytes=_logged_bytes(said, "Weights"),
            activation_bytes=_logged_bytes(said, "Activation"),
        )
    write_atomically(record_path, record.model_dump_json(indent=2))
    log.info(
        f"{graph.name} engine: built in {time.monotonic() - started:.0f} s, "
        f"{record.file.size / 2**20:.1f} MiB"
    )
    return record


def _logged_bytes(log: str, kind: str) -> int | None:
    """Read an engine's memory from the builder's log, the only source of it without a GPU."""
    return max(map(int, re.findall(rf"Total {kind} Memory: (\d+)", log)), default=None)


def _run_worker(job: dict[str, object], graph: Graph, builder: Builder) -> str:
    """Build in a child process, and return its log.

    A child is used because the builder can crash outright, and never frees what it allocates.
    """
    environment = os.environ | {
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(builder.library == RTX)),
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
        "PYTHONIOENCODING": "utf-8",
    }
    worker = subprocess.run(
        [sys.executable, "-m", "onesdaug.engines.build_worker"],
        input=json.dumps(job),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if worker.returncode == HAS_FP32_PRODUCTS and builder.is_rtx_on_turing:
        raise InputError(
            f"{NO_FP32_ON_TURING}, and the {graph.name} graph does. Export again with --target "
            "cuda or torch, which keeps the finished graphs."
        )
    if worker.returncode:
        ending = (
            f"was killed by signal {-worker.returncode}"
            if worker.returncode < 0
            else f"failed with status {worker.returncode}"
        )
        lines = [line for line in worker.stdout.strip().splitlines() if "[V]" not in line]
        log = "\n".join(lines[-12:])
        raise BackendError(
            f"The builder of {builder.library} {builder.version} {ending} on the {graph.name} "
            "graph. Finished graphs and engines are kept. If memory ran out, free some or lower "
            "--size; otherwise try the other --tensorrt, or --target torch. Its log ends:\n" + log
        )
    return worker.stdout


def build_bundle(folder: Path, tensorrt: Flavour, gpu: str | None) -> Bundle:
    """Build the TensorRT engines of an exported bundle, and store them in it."""
    Bundle.open(folder)  # Before the lock, which would make a folder where there is none.
    builder = find_builder(tensorrt, gpu)
    with workspace.editing(folder):
        built = build_engines(Bundle.open(folder), builder)
        workspace.commit(built)
    return built
