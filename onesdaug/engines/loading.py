"""Choosing a backend, and loading a graph on it only once it has proved itself there."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from onesdaug.bundle import Bundle, Target
from onesdaug.engines.base import NO_CUDA_GRAPHS, Backend
from onesdaug.engines.compare import probe_error
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.engines.device import Device, Engine
from onesdaug.errors import BackendError, InputError, NumericalError, require
from onesdaug.files import key_of, write_atomically
from onesdaug.progress import SILENT, Progress


def open_device(
    bundle: Bundle,
    target: Target | None = None,
    progress: Progress = SILENT,
    *,
    compile: bool = False,
) -> Device:
    """The backend that the bundle was made for, or the one asked for. Never any other."""
    backend = _open_backend(bundle, target or bundle.manifest.target, progress, compile)
    if os.environ.get(NO_CUDA_GRAPHS):
        backend.records = "nothing"
    return Device(backend)


def _open_backend(bundle: Bundle, target: Target, progress: Progress, compile: bool) -> Backend:
    if target == "torch":
        require("torch", "The torch backend")
        from onesdaug.engines.torch.backend import TorchBackend

        return TorchBackend(bundle.folder, progress, compile=compile)
    if compile:
        raise InputError(f"--compile is for the torch backend, not {target}. Add --backend torch.")
    if target == "cpu":
        require("cpu", "Running on the CPU")
        from onesdaug.engines.ort import CpuBackend

        return CpuBackend(bundle.folder)
    try:
        gpu = describe_gpu()
    except NoGpuError as error:
        raise BackendError(
            f"The {target} backend needs an NVIDIA GPU, and none can be used here: {error}. "
            "To run the bundle's ONNX on the CPU instead, add --backend cpu."
        ) from error
    if target == "cuda":
        require("cuda", "The cuda backend")
        from onesdaug.engines.ort import CudaBackend

        return CudaBackend(bundle.folder, gpu, progress)
    from onesdaug.engines.tensorrt import TensorRTBackend

    return TensorRTBackend(bundle, gpu, progress)


def load_engine(
    device: Device, bundle: Bundle, name: str, batch: int, progress: Progress = SILENT
) -> Engine:
    """Load a graph. The first time on a device, check its files' digests and run its probe."""
    backend, graph = device.backend, bundle.manifest.graphs[name]
    files = backend.files(graph)
    batch = min(batch, graph.max_batch, 2)
    stats = [(file.sha256, bundle.path(file).stat().st_mtime_ns) for file in files]
    stamp = key_of(stats, backend.name, backend.version, backend.device, batch)
    item = Path(files[0].path).parts[1].partition(".")[0]
    stamps = bundle.cache / f"{item}.checked"
    passed = stamps.read_text(errors="replace").split() if stamps.is_file() else []
    progress.update(f"loading {name}")
    if stamp in passed:
        return Engine(device, graph)

    for file in files:
        bundle.path(file, verify=True)
    engine = Engine(device, graph)
    progress.update(f"checking {name} against its probe")
    error = probe_error(engine.run_once, graph, bundle.arrays(graph.probe), batch)
    if error > graph.tolerance:
        raise NumericalError(
            f"On {backend.device}, the {name} engine is off by {error:.2g} from its original "
            f"model, past the tolerance of {graph.tolerance:g}. Export again with --keep-fp32 "
            f"{name.partition('-')[0]}, or try another --backend."
        )
    with suppress(OSError):  # A read-only bundle is checked at every load.
        write_atomically(stamps, "\n".join([*passed[-7:], stamp]))
    return engine
