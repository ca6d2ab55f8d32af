"""The engine interface: names, shapes, types and results are checked here for every backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onesdaug.bundle.manifest import HEALTH, Graph, TensorSpec
from onesdaug.engines.base import (
    ALIGNMENT,
    NO_CUDA_GRAPHS,
    Backend,
    Buffer,
    Buffers,
    Launch,
    Program,
    shapes_of,
)
from onesdaug.engines.compare import relative_error
from onesdaug.errors import BackendError, NumericalError, option

_SAME = 1e-3


class Device:
    """A backend's queue of work. Nothing that it computes is valid until `synchronize`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.after_stage: Callable[[str], None] = lambda name: None
        """A callback that gets the name of each graph whose work has been queued."""
        self._health: list[tuple[Graph, np.ndarray]] = []

    def allocate(self, spec: TensorSpec, batch: int = 1, branches: int = 2) -> Buffer:
        """Allocate a buffer for a tensor, at this batch size and number of guidance branches."""
        shape, dtype = spec.full_shape(batch, branches), np.dtype(spec.dtype)
        pointer = self.backend.memory.allocate(math.prod(shape) * dtype.itemsize)
        return Buffer(pointer, shape, dtype)

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        """Queue a copy of an array to a buffer, which must have the same shape and type."""
        if (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            raise TypeError(
                f"cannot upload {array.dtype} {array.shape} to {buffer.dtype} {buffer.shape}"
            )
        self.backend.memory.upload(buffer, array)

    def download(self, buffer: Buffer) -> np.ndarray:
        """Queue a copy to the host, and return the array that `synchronize` will fill."""
        array = np.empty(buffer.shape, buffer.dtype)
        self.backend.memory.download(buffer, array)
        return array

    def watch(self, graph: Graph, health: Buffer) -> None:
        """Have the next `synchronize` check a graph's health output for NaN or infinity."""
        self._health.append((graph, self.download(health)))

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if any of it gave NaN or infinity."""
        watched, self._health = self._health, []
        self.backend.memory.synchronize()
        for graph, health in watched:
            if not np.isfinite(health).all():
                remedy = (
                    f"FP16 has probably overflowed. {self.backend.fp32_advice(graph)}"
                    if graph.precision in ("fp16", "fp8") or graph.int8_form == "signed"
                    else "Check that model's weights, and lower "
                    f"{option('guidance')} if you raised it."
                )
                raise NumericalError(f"The {graph.name} stage gave NaN or infinity. {remedy}")


@dataclass
class _Bound:
    """Runs of a graph on fixed buffers, which were checked when it was made."""

    runs: list[Buffers]
    launches: list[Launch]
    layout: int | None = None
    """The backend's `layout` when these runs were last made."""
    recorded: bool = False
    replay: Launch | None = None

    def launch_each(self) -> None:
        for launch in self.launches:
            launch()


class Engine:
    """One loaded graph, which checks its buffers and queues runs on a `Device`."""

    def __init__(self, device: Device, graph: Graph, program: Program | None = None) -> None:
        self.graph = graph
        self._device = device
        self._program = program or device.backend.load(graph)
        self._specs = {name: spec for name, spec in graph.tensors.items() if name != HEALTH}
        self._health = device.allocate(graph.outputs[HEALTH], graph.max_batch)
        self._bound: dict[object, _Bound] = {}

    def allocate(self, tensor: str, batch: int = 1, branches: int = 2) -> Buffer:
        """Allocate a buffer for the graph's input or output of this name."""
        return self._device.allocate(self._specs[tensor], batch, branches)

    def release(self) -> None:
        """Give back the graph's memory. It is not run again."""
        self._bound.clear()
        self._program.release()

    def run(self, **buffers: Buffer) -> None:
        """Queue one run, given a buffer for each input and output that outlives the engine."""
        self._queue([buffers], record=self._device.backend.records == "everything")

    def loop(self, runs: Sequence[Buffers]) -> None:
        """Queue runs that each feed the next. From its second time, a loop is one CUDA graph.

        Only the last run's health is read, so the graph must carry a NaN from input to output.
        """
        if runs:
            self._queue(runs, record=self._device.backend.records != "nothing")

    def _queue(self, runs: Sequence[Buffers], *, record: bool) -> None:
        key = tuple(tuple(buffers.items()) for buffers in runs)
        bound = self._bound.get(key) or self._bound.setdefault(key, self._bind(runs))
        backend = self._device.backend
        if bound.layout != backend.layout:
            bound.recorded, bound.replay = False, None
            bound.launch_each()
            bound.layout = backend.layout
        elif record and not bound.recorded:
            bound.replay = self._record(bound)
            bound.recorded = True
        else:
            (bound.replay or bound.launch_each)()
        self._device.watch(self.graph, bound.runs[-1][HEALTH])
        self._device.after_stage(self.graph.name)

    def _bind(self, runs: Sequence[Buffers]) -> _Bound:
        whole: list[Buffers] = [
            {**buffers, HEALTH: self._health.rows(0, self._checked_batch(buffers))}
            for buffers in runs
        ]
        return _Bound(whole, [self._program.bind(buffers) for buffers in whole])

    def _record(self, bound: _Bound) -> Launch | None:
        """Record the runs as a CUDA graph, and check that it gives what direct launches give.

        A recording freezes more than its runs' arguments, and a fault in it raises no error.
        """
        device, graph = self._device, self.graph
        outputs = [bound.runs[-1][name] for name in graph.outputs if name != HEALTH]
        written = {buffers[name] for buffers in bound.runs for name in graph.outputs}
        start = {b: device.download(b) for n in graph.inputs if (b := bound.runs[0][n]) in written}
        device.synchronize()

        def results(launch: Launch) -> list[np.ndarray]:
            for buffer in written:  # Nothing that an earlier run left may stand in for a result.
                device.upload(buffer, start.get(buffer, np.zeros(buffer.shape, buffer.dtype)))
            launch()
            found = [device.download(buffer) for buffer in outputs]
            device.watch(graph, bound.runs[-1][HEALTH])
            device.synchronize()
            return found

        def error(launch: Launch) -> float:
            return max(map(relative_error, results(launch), expected))

        expected = results(bound.launch_each)
        try:
            replay = self._program.record(bound.runs)
        except RuntimeError as cause:
            raise BackendError(
                f"{graph.name} could not be recorded as a CUDA graph. Set {NO_CUDA_GRAPHS}=1 to do "
                f"without. The cause: {cause}"
            ) from cause
        # Some kernels add in no fixed order, so even direct launches can differ from each other.
        if replay and (off := error(replay)) > _SAME and off > 4 * error(bound.launch_each):
            raise NumericalError(
                f"On {device.backend.device}, the CUDA graph of {graph.name} is off by {off:.2g} "
                f"from the same work launched directly. Set {NO_CUDA_GRAPHS}=1 to do without, and "
                "report this as a bug."
            )
        return replay

    def run_once(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run once on arrays, through temporary buffers. For checks, not for steady work."""
        sizes = self.graph.sizes({name: array.shape for name, array in inputs.items()})
        buffers = {name: self.allocate(name, *sizes) for name in self._specs}
        try:
            for name in self.graph.inputs:
                self._device.upload(buffers[name], inputs[name])
            bound = self._bind([buffers])
            bound.launch_each()
            self._device.watch(self.graph, bound.runs[0][HEALTH])
            outputs = {n: self._device.download(b) for n, b in buffers.items() if n not in inputs}
            self._device.synchronize()
        finally:
            for buffer in buffers.values():
                self._device.backend.memory.free(buffer.pointer)
        return outputs

    def _checked_batch(self, buffers: Buffers) -> int:
        graph = self.graph
        if buffers.keys() != self._specs.keys():
            raise TypeError(f"{graph.name} takes {sorted(self._specs)}, not {sorted(buffers)}")
        batch, branches = graph.sizes(shapes_of(buffers))
        if batch > graph.max_batch:
            raise TypeError(f"{graph.name} takes at most {graph.max_batch} images, not {batch}")
        for name, spec in self._specs.items():
            buffer, shape = buffers[name], spec.full_shape(batch, branches)
            if buffer.shape != shape or buffer.dtype != spec.dtype:
                raise TypeError(
                    f"{graph.name} takes {name} as {spec.dtype} {shape}, "
                    f"not {buffer.dtype} {buffer.shape}"
                )
            if buffer.pointer % ALIGNMENT:
                raise TypeError(f"{name} of {graph.name} is not aligned to {ALIGNMENT} bytes")
        return batch
