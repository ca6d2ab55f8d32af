"""ONNX Runtime, on the CPU or on CUDA, bound to the caller's buffers."""

from __future__ import annotations

import logging
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import onnxruntime as ort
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
from onesdaug.engines.cuda import CudaMemory
from onesdaug.engines.host import HostMemory, describe_cpu, thread_limit
from onesdaug.errors import BackendError, option
from onesdaug.installation import install_command

log = logging.getLogger(__name__)
HUGE_WEIGHTS = 2**30
"""The bytes of weights past which export holds one copy of one graph at a time."""
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
# The CUDA provider leaves arithmetic on shapes to the CPU by design, so its own switch against
# falling back cannot be used with a variable batch. These operators carry the real work.
_HEAVY = frozenset(
    "Conv FusedConv ConvTranspose MatMul FusedMatMul Gemm Softmax InstanceNormalization "
    "LayerNormalization MultiHeadAttention".split()
)


class _Session(Program):
    def __init__(self, graph: Graph, session: Any, device_type: str) -> None:
        self._graph = graph
        self._session = session
        self._device_type = device_type
        self._bindings: list[tuple[Any, Any]] = []
        self.can_record = False

    @override
    def bind(self, buffers: Buffers, *, record: bool = False) -> Launch:
        binding, options = self._session.io_binding(), ort.RunOptions()
        for name, buffer in buffers.items():
            bind = binding.bind_input if name in self._graph.inputs else binding.bind_output
            bind(name, self._device_type, 0, buffer.dtype.type, buffer.shape, buffer.pointer)
        number = len(self._bindings)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(number if record else -1))
        self._bindings.append((binding, options))
        return partial(self._run, number)

    @override
    def record(self, runs: Sequence[Buffers]) -> Launch | None:
        """Record each run as its own CUDA graph, since ONNX Runtime captures one at a time."""
        if not self.can_record:
            return None
        replay = partial(_launch_each, [self.bind(buffers, record=True) for buffers in runs])
        replay()  # The first call captures.
        return replay

    @override
    def release(self) -> None:
        self._bindings.clear()
        self._session = None

    def _run(self, number: int) -> None:
        try:
            self._session.run_with_iobinding(*self._bindings[number])
        except Exception as error:
            raise BackendError(
                f"The {self._graph.name} graph failed in ONNX Runtime: {error}. If memory ran "
                f"out, lower {option('batch_size')}."
            ) from error


class _SessionForEachSize(Program):
    """Sessions with fixed shapes, which ONNX Runtime needs to record a CUDA graph.

    With a variable batch and channels last, it computes shapes on the GPU and copies them to the
    host, and it refuses to record such a copy.
    """

    def __init__(self, graph: Graph, open: Callable[[tuple[int, int]], _Session]) -> None:
        self._graph, self._sessions = graph, Specialisations(open)

    @override
    def bind(self, buffers: Buffers) -> Launch:
        return self._session_for(buffers).bind(buffers)

    @override
    def record(self, runs: Sequence[Buffers]) -> Launch | None:
        """Record the runs session by session: guided and unguided steps use different ones."""
        replays = [session.record(list(some)) for session, some in groupby(runs, self._session_for)]
        ready = [replay for replay in replays if replay]
        return partial(_launch_each, ready) if len(ready) == len(replays) else None

    @override
    def release(self) -> None:
        for session in self._sessions.take_all():
            session.release()

    def _session_for(self, buffers: Buffers) -> _Session:
        return self._sessions.get(self._graph.sizes(shapes_of(buffers)))


def _launch_each(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()


class _OrtBackend(Backend):
    version = ort.__version__

    def __init__(self, request: BackendRequest) -> None:
        self._request = request
        self._programs: list[_Session | _SessionForEachSize] = []

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return self._request.files(graph)

    @override
    def load(self, graph: Graph) -> Program:
        self._programs.append(self._start(graph))
        return self._programs[-1]

    @override
    def close(self) -> None:
        self.memory.synchronize()
        while self._programs:
            self._programs.pop().release()  # Sessions must go before the stream that they use.
        self.memory.close()

    def _start(self, graph: Graph, sizes: tuple[int, int] | None = None) -> _Session:
        """Open a session. With `sizes`, it takes only that batch and that number of branches."""
        options = ort.SessionOptions()
        options.log_severity_level = 3
        # Sessions take turns, so the threads of one must not spin while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for axis, size in zip(("batch", "branches"), sizes or (), strict=False):
            options.add_free_dimension_override_by_name(axis, size)
        try:
            return self._open(graph, self._request.folder / self.files(graph)[0].path, options)
        except BackendError:
            raise
        except Exception as error:  # Its exception classes share no narrower base.
            raise BackendError(
                f"ONNX Runtime {self.version} could not load the {graph.name} graph: {error}. "
                "Check that there is memory for it, or upgrade ONNX Runtime."
            ) from error

    @abstractmethod
    def _open(self, graph: Graph, path: Path, options: ort.SessionOptions) -> _Session: ...


class CpuBackend(_OrtBackend):
    """The backend that runs ONNX graphs with ONNX Runtime's CPU provider."""

    name = "onnxruntime-cpu"

    def __init__(self, request: BackendRequest) -> None:
        super().__init__(request)
        self.device = describe_cpu()
        self.memory = HostMemory()

    @override
    def _open(self, graph: Graph, path: Path, options: ort.SessionOptions) -> _Session:
        options.enable_mem_pattern = False
        options.intra_op_num_threads = thread_limit()
        _simulate_gpu_forms(options, graph)
        if self._request.bundle is None:
            save_memory(options, graph.weights.size)
        else:
            _register_shared_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        session = ort.InferenceSession(str(path), options, providers=[_CPU], enable_fallback=0)
        return _Session(graph, session, "cpu")


class CudaBackend(_OrtBackend):
    """The backend for ONNX Runtime's CUDA provider. It refuses to fall back to the CPU."""

    name = "onnxruntime-cuda"
    memory: CudaMemory
    prepares_each_size = True

    def __init__(self, request: BackendRequest) -> None:
        if _CUDA not in ort.get_available_providers():
            raise BackendError(
                "This ONNX Runtime has no CUDA provider. Run `pip uninstall onnxruntime "
                f"onnxruntime-gpu`, since they overwrite each other, then: "
                f"{install_command('cuda')}. To run on the CPU instead, add "
                f"{option('backend', 'cpu')}."
            )
        with redirect_stdout(sys.stderr):  # `preload_dlls` prints its warnings to stdout.
            ort.preload_dlls()
        super().__init__(request)
        self.records = "loops"
        self.device = request.gpu
        self.memory = CudaMemory()

    @override
    def load(self, graph: Graph) -> Program:
        if not self._is_recorded(graph):
            return super().load(graph)
        self._programs.append(_SessionForEachSize(graph, partial(self._start, graph)))
        return self._programs[-1]

    def _is_recorded(self, graph: Graph) -> bool:
        return graph.kind == "denoise" and self.records != "nothing"

    @override
    def _open(self, graph: Graph, path: Path, options: ort.SessionOptions) -> _Session:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        record = self._is_recorded(graph)
        try:
            session = self._session(graph, path, options, record=record)
        except Exception as error:
            if not record or "graph capture" not in str(error):
                raise
            log.warning(f"{graph.name} runs without CUDA graphs, so more slowly: {error}")
            session, record = self._session(graph, path, options, record=False), False
        opened = _Session(graph, session, "cuda")
        opened.can_record = record
        return opened

    def _session(
        self, graph: Graph, path: Path, options: ort.SessionOptions, *, record: bool
    ) -> Any:
        cuda = {
            "user_compute_stream": str(self.memory.stream),
            # Without TF32, ONNX Runtime takes no tensor cores for any convolution, even in FP16.
            # TF32 has FP32's range and FP16's precision, so only an FP32 export goes without it.
            "use_tf32": str(int(graph.precision == "fp16" or bool(graph.fp32_parts))),
            "arena_extend_strategy": "kSameAsRequested",
            "prefer_nhwc": "1",
            "enable_cuda_graph": str(int(record)),
        }
        session = ort.InferenceSession(
            str(path), options, providers=[(_CUDA, cuda)], enable_fallback=0
        )
        if _CUDA not in session.get_providers():
            raise BackendError(
                "ONNX Runtime could not start its CUDA provider and would have run on the CPU. "
                f"Install its CUDA and cuDNN libraries: {install_command('cuda')}. To run on "
                f"the CPU on purpose, add {option('backend', 'cpu')}."
            )
        # Older releases, such as the last for Python 3.10, cannot tell where a node was placed.
        parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
        on_cpu = {n.op_type for part in parts if part.ep_name == _CPU for n in part.get_nodes()}
        if on_cpu & _HEAVY:
            raise BackendError(
                f"ONNX Runtime would run {', '.join(sorted(on_cpu & _HEAVY))} of {path.name} on "
                "the CPU. Upgrade onnxruntime-gpu, or use the trt target."
            )
        return session


def save_memory(options: ort.SessionOptions, weights_bytes: int) -> None:
    """Set up one of export's CPU sessions to give its memory back, and to copy no huge weights.

    ONNX Runtime maps the weights' file. For speed, it then copies each weight into its kernel's
    layout, and widens those in FP16 beforehand. That takes twice the memory or more.
    """
    options.enable_cpu_mem_arena = False
    # In the order of the file, so that each value is made just before it is used, and then freed.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if weights_bytes > HUGE_WEIGHTS:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.disable_prepacking", "1")


def plain_session(model: bytes, graph: Graph) -> Any:
    """Open a model that contains `graph` on the CPU, with the options of any other program."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_limit()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    _simulate_gpu_forms(options, graph)
    return ort.InferenceSession(model, options, providers=[_CPU], enable_fallback=0)


def _simulate_gpu_forms(options: ort.SessionOptions, graph: Graph) -> None:
    """Run a GPU's 8-bit form in floating point, with each value rounded as the graph says.

    Its weights would saturate the CPU's integer kernels.
    """
    if graph.is_for_gpu_kernels:
        options.add_session_config_entry("session.disable_quant_qdq", "1")


@cache
def _register_shared_arena() -> None:
    """Give all sessions one arena, so that memory peaks at the largest graph, not their sum."""
    place = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(place, ort.OrtArenaCfg({}))
