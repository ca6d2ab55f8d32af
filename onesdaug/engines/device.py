"""The engine interface: names, shapes, types and results are checked here for every backend."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from onesdaug.bundle import HEALTH, Bundle, Graph, Target, TensorSpec
from onesdaug.engines.base import ALIGNMENT, Backend, Buffer
from onesdaug.engines.compare import split_probe, worst_error
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.errors import BackendError, NumericalError, require
from onesdaug.files import key_of, write_atomically
from onesdaug.progress import SILENT, Progress


class Device:
    """A backend's queue of work. Nothing that it computes is valid until `synchronize`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._health: list[tuple[Graph, np.ndarray]] = []

    def allocate(self, spec: TensorSpec, batch: int = 1) -> Buffer:
        shape, dtype = spec.full_shape(batch), np.dtype(spec.dtype)
        pointer = self.backend.memory.allocate(math.prod(shape) * dtype.itemsize)
        return Buffer(pointer, shape, dtype)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        if (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            raise TypeError(
                f"cannot upload {array.dtype} {array.shape} to {buffer.dtype} {buffer.shape}"
            )
        self.backend.memory.upload(buffer, array)

    def download(self, buffer: Buffer) -> np.ndarray:
        """An array that `synchronize` will fill."""
        array = np.empty(buffer.shape, buffer.dtype)
        self.backend.memory.download(buffer, array)
        return array

    def watch(self, graph: Graph, health: Buffer) -> None:
        self._health.append((graph, self.download(health)))

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if any of it gave NaN or infinity."""
        watched, self._health = self._health, []
        self.backend.memory.synchronize()
        for graph, health in watched:
            if not np.isfinite(health).all():
                remedy = (
                    "FP16 has probably overflowed: export again with "
                    f"--keep-fp32 {graph.name.partition('-')[0]}."
                    if graph.precision == "fp16"
                    else "Check that model's weights, and lower --guidance if you raised it."
                )
                raise NumericalError(f"The {graph.name} stage gave NaN or infinity. {remedy}")


class Engine:
    """One loaded graph."""

    def __init__(self, device: Device, graph: Graph) -> None:
        self.graph = graph
        self._device = device
        self._launch = device.backend.load(graph)
        self._specs = {name: spec for name, spec in graph.tensors.items() if name != HEALTH}
        self._health = device.allocate(graph.outputs[HEALTH], graph.max_batch)

    def allocate(self, tensor: str, batch: int = 1) -> Buffer:
        return self._device.allocate(self._specs[tensor], batch)

    def run(self, **buffers: Buffer) -> None:
        """Queue one run, given a buffer for each input and output."""
        health = self._health.rows(0, self._checked_batch(buffers))
        self._launch({**buffers, HEALTH: health})
        self._device.watch(self.graph, health)

    def run_once(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Arrays in and out, through buffers of its own. For checks, not for steady work."""
        batch = next(len(inputs[n]) for n, spec in self.graph.inputs.items() if spec.batched)
        buffers = {name: self.allocate(name, batch) for name in self._specs}
        try:
            for name in self.graph.inputs:
                self._device.upload(buffers[name], inputs[name])
            self.run(**buffers)
            outputs = {n: self._device.download(b) for n, b in buffers.items() if n not in inputs}
            self._device.synchronize()
        finally:
            for buffer in buffers.values():
                self._device.backend.memory.free(buffer.pointer)
        return outputs

    def _checked_batch(self, buffers: Mapping[str, Buffer]) -> int:
        graph = self.graph
        if buffers.keys() != self._specs.keys():
            raise TypeError(f"{graph.name} takes {sorted(self._specs)}, not {sorted(buffers)}")
        batch = next(buffers[n].shape[0] for n, spec in self._specs.items() if spec.batched)
        if batch > graph.max_batch:
            raise TypeError(f"{graph.name} takes at most {graph.max_batch} images, not {batch}")
        for name, spec in self._specs.items():
            buffer, shape = buffers[name], spec.full_shape(batch)
            if buffer.shape != shape or buffer.dtype != spec.dtype:
                raise TypeError(
                    f"{graph.name} takes {name} as {spec.dtype} {shape}, "
                    f"not {buffer.dtype} {buffer.shape}"
                )
            if buffer.pointer % ALIGNMENT:
                raise TypeError(f"{name} of {graph.name} is not aligned to {ALIGNMENT} bytes")
        return batch


def open_device(
    bundle: Bundle, target: Target | None = None, progress: Progress = SILENT
) -> Device:
    """The backend that the bundle was made for, or the one asked for. Never any other."""
    target = target or bundle.manifest.target
    if target == "cpu":
        require("cpu", "Running on the CPU")
        from onesdaug.engines.ort import CpuBackend

        return Device(CpuBackend(bundle.folder))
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

        return Device(CudaBackend(bundle.folder, gpu))
    from onesdaug.engines.tensorrt import TensorRTBackend

    return Device(TensorRTBackend(bundle, gpu, progress))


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
    if backend.needs_probe:
        progress.update(f"checking {name} against its probe")
        inputs, expected = split_probe(graph, bundle.arrays(graph.probe), batch)
        error = worst_error(engine.run_once(inputs), expected)
        if error > graph.tolerance:
            raise NumericalError(
                f"On {backend.device}, the {name} engine is off by {error:.2g} from its original "
                f"model, past the tolerance of {graph.tolerance:g}. Export again with --keep-fp32 "
                f"{name.partition('-')[0]}, or try another --backend."
            )
    with suppress(OSError):  # A read-only bundle is checked at every load.
        write_atomically(stamps, "\n".join([*passed[-7:], stamp]))
    return engine
