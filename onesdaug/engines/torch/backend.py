"""The torch backend: it runs on the GPU if there is one, and otherwise warns and uses the CPU."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from typing_extensions import override

from onesdaug import progress
from onesdaug.bundle.manifest import Graph, StoredFile
from onesdaug.engines.base import (
    Backend,
    BackendRequest,
    Buffer,
    Buffers,
    Launch,
    Program,
    shapes_of,
)
from onesdaug.engines.cuda import CudaMemory, NoGpuError, describe_gpu
from onesdaug.engines.host import HostMemory, describe_cpu
from onesdaug.engines.torch.translate import Translator
from onesdaug.errors import BackendError, option
from onesdaug.files import refuse_hard_links
from onesdaug.installation import install_command

log = logging.getLogger(__name__)


class TorchBackend(Backend):
    """The backend that translates ONNX graphs to torch, and can apply `torch.compile`."""

    version = str(torch.__version__)

    def __init__(self, request: BackendRequest) -> None:
        compile = request.compile
        self._request = request
        self._programs: list[_Module] = []
        self.compile = compile
        self.stream: torch.cuda.Stream | None = None
        try:
            self.device = describe_gpu()
        except NoGpuError as error:
            if torch.cuda.is_available():
                raise BackendError(
                    f"PyTorch sees a GPU, but {error}. Run: {install_command('torch')}"
                ) from error
            log.warning(f"No GPU can be used ({error}), so PyTorch runs on the CPU.")
            self.place = torch.device("cpu")
            self.device = describe_cpu()
            self.memory = HostMemory()
        else:
            if not torch.cuda.is_available():
                raise BackendError(
                    f"torch {self.version} cannot use the {self.device}. Install a build of torch "
                    f"for this driver's CUDA, or add {option('backend', 'cpu')}."
                )
            self.place = torch.device("cuda", 0)
            self.memory = memory = CudaMemory()
            self.stream = torch.cuda.ExternalStream(memory.stream, self.place)
            # Graphs take turns and copy their outputs out, so one pool holds all activations.
            self.pool = torch.cuda.graph_pool_handle()
            self.records = "everything"
        self.prepares_each_size = compile or self.stream is not None
        self.name = f"torch-{self.place.type}{'-compiled' if compile else ''}"

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return self._request.files(graph)

    @override
    def load(self, graph: Graph) -> Program:
        refuse_hard_links(self._request.folder / graph.weights.path)
        translator = Translator(self._request.folder / self.files(graph)[0].path, self.place)
        self._programs.append(_Module(self, graph, translator))
        return self._programs[-1]

    @override
    def close(self) -> None:
        self.memory.synchronize()
        while self._programs:
            self._programs.pop().release()
        if self.stream is not None:
            torch.cuda.empty_cache()  # Its blocks belong to the stream, which goes next.
        self.memory.close()

    def view(self, buffer: Buffer) -> Tensor:
        """Return a tensor that shares a buffer's memory."""
        if self.stream is None:
            return torch.from_numpy(buffer.as_array())
        interface = {
            "version": 2,
            "data": (buffer.pointer, False),
            "shape": buffer.shape,
            "typestr": buffer.dtype.str,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    @contextmanager
    def running(self, graph: Graph) -> Iterator[None]:
        """Run a block without gradients, on the backend's stream if there is a GPU.

        Running out of memory and a failure of `torch.compile` become a `BackendError`.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.stream is not None:
                stack.enter_context(torch.cuda.stream(self.stream))
                tuned = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
                stack.enter_context(tuned)
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise BackendError(
                    f"Memory ran out in the {graph.name} graph. Lower {option('batch_size')}, "
                    "close other programs, or export at a smaller size."
                ) from error
            except torch._dynamo.exc.TorchDynamoException as error:
                raise BackendError(
                    f"torch.compile failed on the {graph.name} graph. It needs a C++ compiler, "
                    f"and Triton on a GPU. Install them, or leave out {option('compile')}. "
                    f"It said: {error}"
                ) from error


class _Module(Program):
    def __init__(self, backend: TorchBackend, graph: Graph, translator: Translator) -> None:
        self._backend = backend
        self._graph = graph
        self._translator: Translator | None = translator
        self._functions: dict[tuple[int, int], Callable[..., Sequence[Tensor]]] = {}
        self._recordings: list[torch.cuda.CUDAGraph] = []

    @override
    def bind(self, buffers: Buffers) -> Launch:
        backend, graph, sizes = self._backend, self._graph, self._graph.sizes(shapes_of(buffers))
        inputs, outputs = (
            [backend.view(buffers[name]) for name in names]
            for names in (graph.inputs, graph.outputs)
        )
        if sizes not in self._functions:
            assert self._translator is not None
            with backend.running(graph):
                function = self._translator.function(inputs)
            if backend.compile:
                progress.update(f"compiling {graph.name}")
                function = torch.compile(function, fullgraph=True, dynamic=False)
            self._functions[sizes] = function

        def launch() -> None:
            with backend.running(graph):
                for output, result in zip(outputs, self._functions[sizes](*inputs), strict=True):
                    output.copy_(result)

        return launch

    @override
    def record(self, runs: Sequence[Buffers]) -> Launch:
        backend, number = self._backend, len(self._recordings)
        launches = [self.bind(buffers) for buffers in runs]
        self._recordings.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(
            self._recordings[number],
            backend.pool,
            backend.stream,
            capture_error_mode="thread_local",
        ):
            for launch in launches:
                launch()

        def replay() -> None:
            with torch.cuda.stream(backend.stream):
                self._recordings[number].replay()

        return replay

    @override
    def release(self) -> None:
        self._recordings.clear()
        self._functions.clear()
        self._translator = None
