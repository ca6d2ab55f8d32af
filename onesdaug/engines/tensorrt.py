"""Running engines with TensorRT-RTX or classic TensorRT 10 and 11."""

from __future__ import annotations

import logging
import sys
import zlib
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from onesdaug import progress
from onesdaug.bundle.manifest import EngineRecord, Graph, StoredFile
from onesdaug.engines.base import Backend, BackendRequest, Buffers, Launch, Program, shapes_of
from onesdaug.engines.cards import (
    RTX,
    RTX_CARDS,
    TURING,
    capability_of,
    check_card_takes,
    fp32_advice,
)
from onesdaug.engines.cuda import CudaMemory
from onesdaug.errors import BackendError, option
from onesdaug.files import write_atomically
from onesdaug.installation import install_command

log = logging.getLogger(__name__)


@cache
def _logger(trt: Any) -> Any:
    """Return the one logger. TensorRT keeps using the first it is given, so it is never freed."""

    class ToStandardError(trt.ILogger):
        """A logger to standard error. TensorRT's own would corrupt JSON and CSV on stdout."""

        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                sys.stderr.write(f"TensorRT: {message}\n")

    return ToStandardError()


def _built_for_another(record: EngineRecord, gpu: str) -> str | None:
    """Return the cards that the engine was built for, or None if they include `gpu`."""
    if record.gpu:
        return record.gpu if record.gpu != gpu else None
    if record.cards:
        fits = capability_of(gpu) in (RTX_CARDS.get(card) for card in record.cards)
        return None if fits else ", ".join(record.cards)
    return "Ampere and later cards" if capability_of(gpu) <= TURING else None


class _Loaded(Program):
    """One deserialised engine, with its execution contexts and its kernel cache.

    Keep no second reference to these in a local variable: a traceback would hold it past `release`.
    """

    def __init__(self, backend: TensorRTBackend, graph: Graph, engine: Any) -> None:
        self._backend = backend
        self.graph = graph
        self.engine = engine
        self.config: Any = None
        self.kernels: Any = None
        self.saved_kernels: int | None = None
        """The checksum of the kernel cache on disk."""
        self.contexts: dict[tuple[int, int], Any] = {}
        """An execution context for each (batch, branches), since a CUDA graph freezes those."""
        self.workspace_bytes: dict[tuple[int, int], int] = {}

    @override
    def bind(self, buffers: Buffers) -> Launch:
        return partial(self._backend.launch, self, buffers)

    @override
    def record(self, runs: Sequence[Buffers]) -> Launch:
        def work() -> None:
            for buffers in runs:
                self._backend.launch(self, buffers)

        return self._backend.memory.capture(work)

    @override
    def release(self) -> None:
        """Drop the TensorRT objects, each before those that it refers to, as is required."""
        self.contexts.clear()
        self.config = None
        self.kernels = None
        self.engine = None


class TensorRTBackend(Backend):
    """The backend that runs a bundle's prebuilt TensorRT engines on one CUDA stream."""

    memory: CudaMemory
    records = "loops"
    prepares_each_size = True

    def __init__(self, request: BackendRequest) -> None:
        bundle, gpu = request.bundle, request.gpu
        assert bundle is not None  # Export checks no graph here.
        self._bundle = bundle
        for graph in bundle.manifest.graphs.values():
            check_card_takes(graph.precision, capability_of(gpu))
        self._rebuild = f"Rebuild its engines here with: onesdaug build --bundle {bundle.folder}"
        engines = bundle.manifest.engines
        if engines.keys() != bundle.manifest.graphs.keys():
            raise BackendError(f"The bundle lacks TensorRT engines. {self._rebuild}")
        self._library = library = engines["encode"].library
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
            if other := _built_for_another(record, gpu):
                raise BackendError(
                    f"The bundle was built for {other}, but this GPU is {gpu}. {self._rebuild}"
                )
        self.memory = CudaMemory()
        self._runtime = self._trt.Runtime(_logger(self._trt))
        self._shared = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._loaded: list[_Loaded] = []
        self._warned_of_cache = False
        self._workspace = 0
        self._workspace_bytes = 0

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return [self._bundle.manifest.engines[graph.name].file]

    @override
    def fp32_advice(self, graph: Graph) -> str:
        return fp32_advice(graph.kind, self._library, capability_of(self.device))

    @override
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
        """Queue one run of an engine, creating an execution context if the sizes are new."""
        graph, sizes = loaded.graph, loaded.graph.sizes(shapes_of(buffers))
        if is_new := sizes not in loaded.workspace_bytes:
            self._add_context(loaded, sizes)
        self._reserve(loaded.workspace_bytes[sizes])
        loaded.contexts[sizes].set_device_memory(self._workspace, self._workspace_bytes)
        for name, buffer in buffers.items():
            accepted = loaded.contexts[sizes].set_tensor_address(name, buffer.pointer)
            self._expect(accepted, graph, f"the address of {name}")
        accepted = loaded.contexts[sizes].execute_async_v3(self.memory.stream)
        self._expect(accepted, graph, "the launch")
        if is_new and loaded.kernels is not None:  # Save now: `close` may never be called.
            self._save_kernels(loaded)

    @override
    def close(self) -> None:
        self.memory.drop_graphs()
        while self._loaded:
            self._loaded.pop().release()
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
                "memory. Close other programs that use the GPU, or export at a smaller size."
            )
        for name, spec in graph.inputs.items():
            accepted = loaded.contexts[sizes].set_input_shape(name, spec.full_shape(*sizes))
            self._expect(accepted, graph, f"the shape of {name}")
        needed = loaded.contexts[sizes].update_device_memory_size_for_shapes()
        loaded.workspace_bytes[sizes] = needed

    def _check_interface(self, loaded: _Loaded) -> None:
        """Check the engine's tensors against the manifest, or it could use the wrong bytes."""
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
            progress.update(f"compiling the {loaded.graph.name} kernels for this GPU (once)")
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
            if (checksum := zlib.crc32(memoryview(kernels))) != loaded.saved_kernels:
                write_atomically(path, memoryview(kernels))
                loaded.saved_kernels = checksum
        except OSError as error:
            if not self._warned_of_cache:
                log.warning(f"Cannot write {path} ({error}), so each run compiles kernels.")
            self._warned_of_cache = True

    def _reserve(self, nbytes: int) -> None:
        """Grow the shared workspace to at least `nbytes`.

        Engines take turns on one stream, so one block serves all their activations.
        """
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
                f"Try {option('batch_size', 1)}. Otherwise: {self._rebuild}"
            )
