"""Opening a backend, and loading graphs on it with a check against their reference outputs."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Graph, Target
from onesdaug.engines.base import NO_CUDA_GRAPHS, Backend, BackendRequest
from onesdaug.engines.compare import probe_error
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.table import backend_info, check_runs
from onesdaug.errors import BackendError, InputError, NumericalError, option, require
from onesdaug.files import key_of, write_atomically

log = logging.getLogger(__name__)
BF16_TOLERANCE = 0.1
"""Added to a graph's own tolerance where it runs in BF16, which has 3 bits fewer than FP16."""
_FP16_TOLERANCE = 0.03
"""Added where a graph that is stored in FP32 runs in FP16."""


def open_device(bundle: Bundle, target: Target | None = None, *, compile: bool = False) -> Device:
    """Open the `target` backend, or else the bundle's own. It never falls back to another."""
    backend = _open_backend(bundle, target or bundle.manifest.target, compile)
    if os.environ.get(NO_CUDA_GRAPHS):
        backend.records = "nothing"
    return Device(backend)


def create_backend(target: Target, request: BackendRequest) -> Backend:
    """Import the backend that the table names for `target`, and start it."""
    module, _, name = backend_info(target).implementation.partition(":")
    return getattr(import_module(module), name)(request)


def _open_backend(bundle: Bundle, target: Target, compile: bool) -> Backend:
    info, gpu = backend_info(target), ""
    if compile and target != "torch":
        raise InputError(
            f"{option('compile')} is for the torch backend, not {target}. Add "
            f"{option('backend', 'torch')}."
        )
    graphs = bundle.manifest.graphs.values()
    check_runs(target, bundle)
    if info.device == "gpu":
        try:
            gpu = describe_gpu()
        except NoGpuError as error:
            remedy = (
                "To run on the CPU, export again in another precision."
                if any(graph.precision == "fp8" for graph in graphs)
                else f"To run the bundle's ONNX on the CPU instead, add {option('backend', 'cpu')}."
            )
            raise BackendError(
                f"The {target} backend needs an NVIDIA GPU, and none can be used here: {error}. "
                + remedy
            ) from error
    if target != "trt":  # TensorRT engines name their own library, and need no builder to run.
        require(info.extra, f"The {target} backend")
    request = BackendRequest(bundle.folder, info.form, bundle, gpu, compile)
    return create_backend(target, request)


def probe_tolerance(graph: Graph, precision: str) -> float:
    """Return how far a graph may be from its original model, when it runs in this precision."""
    if precision == "fp16" and graph.precision == "bf16":
        return graph.tolerance + _FP16_TOLERANCE
    return graph.tolerance + BF16_TOLERANCE * ("bf16" in precision)


def load_engine(device: Device, bundle: Bundle, name: str, batch: int) -> Engine:
    """Load a graph. The first time on a device, check its files' digests and run its probe.

    A graph that fails its probe in 16 bits of the backend's own choosing is loaded in FP32.
    """
    backend, graph = device.backend, bundle.manifest.graphs[name]
    files, precision = backend.files(graph), backend.precision(graph)
    batch = min(batch, graph.max_batch, 2)
    # A copy can keep a file's modification time, but on POSIX not the time of its last change.
    found = [(file.sha256, bundle.path(file).stat()) for file in files]
    stats = [(digest, one.st_mtime_ns, one.st_ctime_ns) for digest, one in found]
    stamp = key_of(stats, backend.name, backend.version, backend.device, batch, precision)
    item = Path(files[0].path).parts[1].partition(".")[0]
    stamps = bundle.cache / f"{item}.checked"
    known = stamps.read_text("utf-8", "replace").split() if stamps.is_file() else []
    progress.update(f"loading {name}")
    if stamp in known:
        return Engine(device, graph)

    def remember(outcome: str) -> None:
        with suppress(OSError):  # A read-only bundle is checked at every load.
            write_atomically(stamps, "\n".join([*known[-7:], outcome]))

    failed = f"failed-{stamp}"
    if failed not in known:
        for file in files:
            bundle.path(file, verify=True)
        engine = Engine(device, graph)
        progress.update(f"checking {name} against its probe")
        try:
            _check_probe(engine, bundle, backend, batch)
        except NumericalError:
            if not backend.can_widen(graph):
                raise
            remember(failed)
        else:
            remember(stamp)
            return engine
    backend.widen(graph)
    log.info(f"{name} fails its probe in {precision}, and runs in {backend.precision(graph)}.")
    return load_engine(device, bundle, name, batch)


def _check_probe(engine: Engine, bundle: Bundle, backend: Backend, batch: int) -> None:
    graph = engine.graph
    error = probe_error(engine.run_once, graph, bundle.arrays(graph.probe), batch)
    tolerance = probe_tolerance(graph, backend.precision(graph))
    if error > tolerance:
        raise NumericalError(
            f"On {backend.device}, the {graph.name} engine is off by {error:.2g} from its original "
            f"model, past the tolerance of {tolerance:.2g}. {backend.fp32_advice(graph)} "
            f"Or try another {option('backend')}."
        )
