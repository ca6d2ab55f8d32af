"""Running engines with TensorRT-RTX or classic TensorRT 10 and 11."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug.bundle import Graph, Precision, StoredFile
from onesdaug.engines.base import Backend, BackendRequest, Buffers, Launch, Program, shapes_of
from onesdaug.engines.cuda import CudaMemory, compute_capability
from onesdaug.engines.table import FP8_CAPABILITY
from onesdaug.errors import BackendError, InputError, install_command
from onesdaug.files import write_atomically

RTX = "tensorrt_rtx"
CLASSIC = "tensorrt"


def check_gpu_takes(precision: Precision, gpu: str | None) -> None:
    """Refuse FP8 on a card before Ada, which TensorRT-RTX's builder would not always do."""
    if precision == "fp8" and gpu and compute_capability(gpu) < FP8_CAPABILITY:
        raise InputError(
            f"FP8 needs an Ada or later card (compute capability 8.9), and this is {gpu}. Export "
            "for it with --precision int8 or fp16."
        )


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it is given, so that one must never be freed."""
    return trt.Logger(trt.Logger.WARNING)


class _Loaded(Program):
    """One engine and what depends on it.

    Keep no second reference to these in a local variable: a traceback would hold it past `release`.
    """

    def __init__(self, backend: TensorRTBackend, graph: Graph, engine: Any) -> None:
        self._backend = backend
        self.graph = graph
        self.engine = engine
        self.config: Any = None
        self.kernels: Any = None
        self.saved_kernels: int | None = None
        """The checksum of the stored ones."""
        self.contexts: dict[tuple[int, int], Any] = {}
        """One for each batch size and number of branches, which a CUDA graph freezes."""
        self.workspace_bytes: dict[tuple[int, int], int] = {}

    def bind(self, buffers: Buffers) -> Launch:
        return partial(self._backend.launch, self, buffers)

    def record(self, runs: Sequence[Buffers]) -> Launch:
        def work() -> None:
            for buffers in runs:
                self._backend.launch(self, buffers)

        return self._backend.memory.capture(work)

    def release(self) -> None:
        """Each object must go before those that it refers to."""
        self.contexts.clear()
        self.config = None
        self.kernels = None
        self.engine = None


class TensorRTBackend(Backend):
    memory: CudaMemory
    records = "loops"

    def __init__(self, request: BackendRequest) -> None:
        bundle, gpu = request.bundle, request.gpu
        assert bundle is not None  # Export checks no graph here.
        self._bundle = bundle
        self._progress = request.progress
        for graph in bundle.manifest.graphs.values():
            check_gpu_takes(graph.precision, gpu)
        self._rebuild = f"Rebuild its engines here with: onesdaug build --bundle {bundle.folder}"
        engines = bundle.manifest.engines
        if engines.keys() != bundle.manifest.graphs.keys():
            raise BackendError(f"The bundle lacks TensorRT engines. {self._rebuild}")
        library = engines["encode"].library
        try:
            self._trt = import_module(library)
        except ImportError as error:
            extra = "trt" if library == RTX else "trt-classic"
            raise BackendError(
                f"The bundle's engines need {library}, which cannot be imported ({error}). Run: "
                f"{install_command(extra)}. Or, with another TensorRT installed: {self._rebuild}"
            ) from error
        self._rtx = library == RTX
        self.name = library.replace("_", "-")
        self.version = self._trt.__version__
        self.device = gpu
        for record in engines.values():
            if record.version != self.version:
                raise BackendError(
                    f"The bundle was built with {self.name} {record.version}, but "
                    f"{self.version} is installed. {self._rebuild}"
                )
            if record.gpu not in (None, gpu):
                raise BackendError(
                    f"The bundle was built for {record.gpu}, but this GPU is {gpu}. {self._rebuild}"
                )
        self.memory = CudaMemory()
        self._runtime = self._trt.Runtime(_logger(self._trt))
        self._shared = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._loaded: list[_Loaded] = []
        self._workspace = 0
        self._workspace_bytes = 0

    def files(self, graph: Graph) -> list[StoredFile]:
        return [self._bundle.manifest.engines[graph.name].file]

    def load(self, graph: Graph) -> Program:
        plan = self._bundle.path(self.files(graph)[0]).read_bytes()
        loaded = _Loaded(self, graph, self._runtime.deserialize_cuda_engine(plan))
        if loaded.engine is None:
            raise BackendError(
                f"TensorRT could not load the {graph.name} engine on {self.device}; its log above "
                f"says why. If the GPU's memory is full, free some. Otherwise: {self._rebuild}"
            )
        self._loaded.append(loaded)
        self._check_interface(loaded)
        if self._rtx:
            self._configure_rtx(loaded)
        return loaded

    def launch(self, loaded: _Loaded, buffers: Buffers) -> None:
        graph, sizes = loaded.graph, loaded.graph.sizes(shapes_of(buffers))
        if sizes not in loaded.workspace_bytes:
            self._add_context(loaded, sizes)
        self._reserve(loaded.workspace_bytes[sizes])
        loaded.contexts[sizes].set_device_memory(self._workspace, self._workspace_bytes)
        for name, buffer in buffers.items():
            accepted = loaded.contexts[sizes].set_tensor_address(name, buffer.pointer)
            self._expect(accepted, graph, f"the address of {name}")
        accepted = loaded.contexts[sizes].execute_async_v3(self.memory.stream)
        self._expect(accepted, graph, "the launch")

    def close(self) -> None:
        self.memory.drop_graphs()
        while self._loaded:
            loaded = self._loaded.pop()
            if loaded.kernels is not None:
                self._save_kernels(loaded)
            loaded.release()
        self._runtime = None
        self.memory.close()

    def _add_context(self, loaded: _Loaded, sizes: tuple[int, int]) -> None:
        graph = loaded.graph
        loaded.contexts[sizes] = loaded.engine.create_execution_context(
            loaded.config if self._rtx else self._shared
        )
        if loaded.contexts[sizes] is None:
            raise BackendError(
                f"TensorRT could not prepare the {graph.name} engine, most often for lack of GPU "
                "memory. Close other programs that use the GPU, or export with a smaller --size."
            )
        for name, spec in graph.inputs.items():
            accepted = loaded.contexts[sizes].set_input_shape(name, spec.full_shape(*sizes))
            self._expect(accepted, graph, f"the shape of {name}")
        needed = loaded.contexts[sizes].update_device_memory_size_for_shapes()
        loaded.workspace_bytes[sizes] = needed

    def _check_interface(self, loaded: _Loaded) -> None:
        """An engine that differed from the manifest would read and write the wrong bytes."""
        graph = loaded.graph
        found = {
            name: (
                np.dtype(self._trt.nptype(loaded.engine.get_tensor_dtype(name))).name,
                tuple(loaded.engine.get_tensor_shape(name)),
            )
            for name in map(loaded.engine.get_tensor_name, range(loaded.engine.num_io_tensors))
        }
        for name in found | graph.tensors:
            spec = graph.tensors.get(name)
            wanted = spec and (spec.dtype, spec.full_shape(-1 if graph.max_batch > 1 else 1, -1))
            dtype, shape = found.get(name, (None, ()))
            # TensorRT may report any axis of an output as unknown until the batch is set.
            if not (
                wanted
                and (dtype, len(shape)) == (wanted[0], len(wanted[1]))
                and all(side in (-1, other) for side, other in zip(shape, wanted[1], strict=True))
            ):
                raise BackendError(
                    f"The {graph.name} engine has {name} as {found.get(name)}, but the manifest "
                    f"has {wanted}. {self._rebuild}"
                )

    def _configure_rtx(self, loaded: _Loaded) -> None:
        loaded.config = loaded.engine.create_runtime_config()
        loaded.config.set_execution_context_allocation_strategy(self._shared)
        # The default runs slow generic kernels for an unknown time, which no warm-up can wait for.
        loaded.config.dynamic_shapes_kernel_specialization_strategy = (
            self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        loaded.kernels = loaded.config.create_runtime_cache()
        saved = self._kernels_path(loaded.graph)
        if saved.is_file() and loaded.kernels.deserialize(kernels := saved.read_bytes()):
            loaded.saved_kernels = zlib.crc32(kernels)
        else:
            self._progress.update(f"compiling the {loaded.graph.name} kernels for this GPU (once)")
        if not loaded.config.set_runtime_cache(loaded.kernels):
            raise BackendError(f"TensorRT refused its runtime cache. Delete {saved} and retry.")

    def _kernels_path(self, graph: Graph) -> Path:
        return self._bundle.cache / f"{Path(self.files(graph)[0].path).stem}.kernels"

    def _save_kernels(self, loaded: _Loaded) -> None:
        path = self._kernels_path(loaded.graph)
        kernels = loaded.kernels.serialize()
        try:
            if kernels is None:
                raise OSError("TensorRT could not serialise it")
            if zlib.crc32(memoryview(kernels)) != loaded.saved_kernels:
                write_atomically(path, memoryview(kernels))
        except OSError as error:
            self._progress.warn(f"Cannot write {path} ({error}), so each run compiles kernels.")

    def _reserve(self, nbytes: int) -> None:
        """Engines take turns on one stream, so one block serves all their activations."""
        if nbytes > self._workspace_bytes:
            self.layout += 1
            if self._workspace:
                self.memory.drop_graphs()
                self.memory.free(self._workspace)
                self._workspace = self._workspace_bytes = 0
            self._workspace, self._workspace_bytes = self.memory.allocate(nbytes), nbytes

    def _expect(self, accepted: bool, graph: Graph, what: str) -> None:
        if not accepted:
            raise BackendError(
                f"TensorRT refused {what} for the {graph.name} engine; its log above says why. "
                f"Try --batch-size 1. Otherwise: {self._rebuild}"
            )
