"""OpenVINO on the CPU, bound to the caller's buffers.

Its kernels are fastest on fixed shapes, and each shape that is compiled holds its own copy of the
weights. So a graph is compiled for one image, and a batch runs image by image on all cores.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, partial
from os import cpu_count
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from typing_extensions import override

from onesdaug.bundle.manifest import FP16_LIMIT, Graph, StoredFile
from onesdaug.engines.base import (
    Backend,
    BackendRequest,
    Buffers,
    Launch,
    Program,
    Specialisations,
    shapes_of,
)
from onesdaug.engines.host import (
    HostMemory,
    cpu_flags,
    describe_cpu,
    drop_mapped_pages,
    thread_limit,
)
from onesdaug.engines.openvino import group_norms, linear_layers, ov, stages
from onesdaug.engines.openvino.cache import CompiledCache
from onesdaug.errors import BackendError, option
from onesdaug.files import key_of

COMPILED_VERSION = 3
"""Raise it when a change to this package changes what is compiled, so that none is reused."""
_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class OpenVinoBackend(Backend):
    """The backend that runs ONNX graphs with OpenVINO on the CPU, one image at a time."""

    name = "openvino"
    version = ov.__version__.partition("-")[0]

    def __init__(self, request: BackendRequest) -> None:
        self._request = request
        self._core = ov.Core()
        self._programs: list[_Program] = []
        self.device = describe_cpu()
        self.memory = HostMemory()
        # OpenVINO's default is the fastest that this processor has: BF16 on some x86 processors,
        # and FP16 on most Arm ones. Others list BF16 among their capabilities and are slow at it.
        default = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        self.fastest = next((name for name, hint in _HINTS.items() if hint == default), "fp32")
        self._widened: set[str] = set()
        # Loading a graph keeps one core busy, so several load at once. Compiling one anew takes
        # several times its size in memory, so those take turns.
        self._loaders, self._compiling = ThreadPoolExecutor(thread_limit() or cpu_count()), Lock()

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return self._request.files(graph)

    @override
    def precision(self, graph: Graph) -> str:
        fastest = "fp32" if graph.name in self._widened else self.fastest
        if graph.quantisation and graph.precision == "int8":
            return "int8+bf16" if fastest == "bf16" and graph.quantisation.allows_bf16 else "int8"
        overflows = fastest == "fp16" and graph.largest_activation > FP16_LIMIT
        return fastest if graph.precision == "bf16" and not overflows else "fp32"

    @override
    def can_widen(self, graph: Graph) -> bool:
        return self.precision(graph).endswith("16")

    @override
    def widen(self, graph: Graph) -> None:
        self._widened.add(graph.name)
        for program in self._programs:
            if program.graph.name == graph.name:
                program.release()

    @override
    def load(self, graph: Graph) -> Program:
        path = self._request.folder / self.files(graph)[0].path
        bundle, program = self._request.bundle, _Program(self, graph, path)
        unguided = bundle and bundle.manifest.recipe.defaults.guidance == 1
        branches = 1 if unguided and graph.kind == "denoise" else 2
        program.loading = self._loaders.submit(program.prepare, branches)
        self._programs.append(program)
        return program

    @override
    def finish_loading(self) -> None:
        for program in self._programs:
            program.loading.result()

    @override
    def close(self) -> None:
        while self._programs:
            self._programs.pop().release()
        self._loaders.shutdown()
        self.memory.close()

    def compile(self, graph: Graph, path: Path, branches: int) -> _Compiled:
        """Compile a graph for one image and this number of guidance branches, or load that."""
        floats = "fp32" if (ran := self.precision(graph)) == "int8" else ran.removeprefix("int8+")
        start, cache = partial(self._start, floats), self._cache(graph, f"{floats}-{branches}")
        try:
            if not (cache and (compiled := cache.load(start))):
                with self._compiling:
                    parts = self._read(graph, path, branches, floats)
                    if cache:
                        compiled = cache.store(parts, start, graph.weights.size)
                    else:
                        compiled = [(part, start(part, {})) for part in parts]
            ready = _Compiled([(part, model.create_infer_request()) for part, model in compiled])
        except RuntimeError as error:
            raise BackendError(
                f"OpenVINO {self.version} could not load the {graph.name} graph: {error} Check "
                f"that there is memory for it, upgrade OpenVINO, or add {option('backend', 'cpu')}."
            ) from error
        # OpenVINO has copied the weights into its kernels' layout, and leaves their file mapped.
        blobs = cache.entry.glob("*.blob") if cache else ()
        drop_mapped_pages(self._request.folder / graph.weights.path, *blobs)
        return ready

    def _read(self, graph: Graph, path: Path, branches: int, floats: str) -> list[stages.Stage]:
        model = self._core.read_model(path)
        model.reshape({n: list(spec.full_shape(1, branches)) for n, spec in graph.inputs.items()})
        if graph.precision == "int8" and self._has_slow_int8_products:
            linear_layers.use_convolutions(model)
        if graph.kind in ("perturb", "decode") and (floats == "fp32" or graph.precision == "int8"):
            group_norms.use_channel_sums(model)
        gives_latents = any("latents" in name for name in graph.outputs)
        return stages.cut(model) if gives_latents else stages.whole(model)

    def _cache(self, graph: Graph, variant: str) -> CompiledCache | None:
        """Return where a compiled graph is kept. A graph that export is trying out has no place."""
        if not (bundle := self._request.bundle):
            return None
        files = [file.sha256 for file in self.files(graph)]
        key = key_of(COMPILED_VERSION, files, ov.__version__, self.device, cpu_flags())
        folder = bundle.cache / f"{Path(graph.onnx.path).parts[1]}.openvino"
        return CompiledCache(folder.absolute(), key, f"{variant}-{thread_limit()}")

    @cached_property
    def _has_slow_int8_products(self) -> bool:
        return linear_layers.has_slow_int8_products(self._core)

    def _start(self, floats: str, stage: stages.Stage, more: Mapping[str, object]) -> Any:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _HINTS[floats if stage.is_network else "fp32"],
            "INFERENCE_NUM_THREADS": thread_limit(),
            # Several workers would all be pinned to the same first cores.
            "ENABLE_CPU_PINNING": False,
        }
        return self._core.compile_model(stage.model, "CPU", {**settings, **more})


class _Compiled:
    """A graph's stages for one image and one number of guidance branches."""

    def __init__(self, parts: list[tuple[stages.Stage, Any]]) -> None:
        self.parts = [(part.inputs, part.outputs, request) for part, request in parts]

    def run(self, given: dict[str, Any]) -> None:
        """Run the stages in order. `given` has a tensor for each graph input and output."""
        tensors = dict(given)
        for inputs, outputs, request in self.parts:
            for port, name in enumerate(inputs):
                request.set_input_tensor(port, tensors[name])
            for port, name in enumerate(outputs):
                if name in given:
                    request.set_output_tensor(port, given[name])
                else:
                    tensors[name] = request.get_output_tensor(port)
            request.infer(share_outputs=True)


class _Program(Program):
    loading: Future[None]
    """The run of `prepare` that the backend started on another thread."""

    def __init__(self, backend: OpenVinoBackend, graph: Graph, path: Path) -> None:
        self.graph = graph
        self._compiled = Specialisations(partial(backend.compile, graph, path))

    def prepare(self, branches: int) -> None:
        """Compile the form that the first run is likely to need."""
        self._compiled.get(branches)

    @override
    def bind(self, buffers: Buffers) -> Launch:
        graph = self.graph
        batch, branches = graph.sizes(shapes_of(buffers))
        self.loading.result()
        compiled = self._compiled.get(branches)

        def tensor(name: str, image: int) -> Any:
            array: np.ndarray = buffers[name].as_array()
            rows = array[image : image + 1] if graph.tensors[name].batched else array
            return ov.Tensor(rows, shared_memory=True)

        images = [{name: tensor(name, image) for name in buffers} for image in range(batch)]

        def launch() -> None:
            try:
                for tensors in images:
                    compiled.run(tensors)
            except RuntimeError as error:
                raise BackendError(
                    f"The {graph.name} graph failed in OpenVINO: {error} If memory ran out, close "
                    "other programs."
                ) from error

        return launch

    @override
    def release(self) -> None:
        if not self.loading.cancel():
            wait([self.loading])
        for compiled in self._compiled.take_all():
            compiled.parts.clear()
