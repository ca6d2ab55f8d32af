"""OpenVINO on the CPU, bound to the caller's buffers.

Its kernels are fastest on fixed shapes, and each shape that is compiled holds its own copy of the
weights. So a graph is compiled for one image, and a batch runs image by image on all cores.
"""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from onesdaug.bundle.manifest import Graph, StoredFile
from onesdaug.engines.base import (
    Backend,
    BackendRequest,
    Buffers,
    Launch,
    Program,
    Specialisations,
    shapes_of,
)
from onesdaug.engines.host import HostMemory, describe_cpu, drop_mapped_pages, thread_limit
from onesdaug.engines.openvino import linear_layers, ov, stages
from onesdaug.errors import BackendError, option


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
        self.has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return self._request.files(graph)

    @override
    def precision(self, graph: Graph) -> str:
        if graph.quantisation and graph.precision == "int8":
            return "int8+bf16" if self.has_bf16 and graph.quantisation.allows_bf16 else "int8"
        return "bf16" if graph.precision == "bf16" and self.has_bf16 else "fp32"

    @override
    def load(self, graph: Graph) -> Program:
        path = self._request.folder / self.files(graph)[0].path
        self._programs.append(_Program(self, graph, path))
        return self._programs[-1]

    @override
    def close(self) -> None:
        while self._programs:
            self._programs.pop().release()
        self.memory.close()

    def compile(self, graph: Graph, path: Path, branches: int) -> _Compiled:
        """Compile a graph for one image and this number of guidance branches."""
        try:
            model = self._core.read_model(path)
            model.reshape(
                {n: list(spec.full_shape(1, branches)) for n, spec in graph.inputs.items()}
            )
            if graph.precision == "int8" and self._has_slow_int8_products:
                linear_layers.use_convolutions(model)
            gives_latents = any("latents" in name for name in graph.outputs)
            parts = stages.cut(model) if gives_latents else stages.whole(model)
            bf16 = "bf16" in self.precision(graph)
            compiled = _Compiled(
                [(part, self._start(part.model, bf16=bf16 and part.is_network)) for part in parts]
            )
        except RuntimeError as error:
            raise BackendError(
                f"OpenVINO {self.version} could not load the {graph.name} graph: {error} Check "
                f"that there is memory for it, upgrade OpenVINO, or add {option('backend', 'cpu')}."
            ) from error
        # OpenVINO has copied the weights into its kernels' layout, and leaves the file mapped.
        drop_mapped_pages(self._request.folder / graph.weights.path)
        return compiled

    @cached_property
    def _has_slow_int8_products(self) -> bool:
        return linear_layers.has_slow_int8_products(self._core)

    def _start(self, model: Any, *, bf16: bool) -> Any:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "INFERENCE_NUM_THREADS": thread_limit(),
            # Several workers would all be pinned to the same first cores.
            "ENABLE_CPU_PINNING": False,
        }
        return self._core.compile_model(model, "CPU", settings).create_infer_request()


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
    def __init__(self, backend: OpenVinoBackend, graph: Graph, path: Path) -> None:
        self._graph = graph
        self._compiled = Specialisations(partial(backend.compile, graph, path))

    @override
    def bind(self, buffers: Buffers) -> Launch:
        graph = self._graph
        batch, branches = graph.sizes(shapes_of(buffers))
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

    def release(self) -> None:
        for compiled in self._compiled.take_all():
            compiled.parts.clear()
