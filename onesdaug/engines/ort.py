"""ONNX Runtime, on the CPU or on CUDA, bound to the caller's buffers."""

from __future__ import annotations

import os
import platform
from abc import abstractmethod
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

# A bundle runs with no network, so the telemetry built into the library is turned off.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

from onesdaug.bundle import Graph, StoredFile
from onesdaug.engines.base import Backend, Buffer, Launch
from onesdaug.engines.cuda import CudaMemory
from onesdaug.engines.host import HostMemory
from onesdaug.errors import BackendError, install_command

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
# The CUDA provider leaves arithmetic on shapes to the CPU by design, so its own switch against
# falling back cannot be used with a variable batch. These operators carry the real work.
_HEAVY = frozenset(
    "Conv FusedConv ConvTranspose MatMul FusedMatMul Gemm Softmax InstanceNormalization "
    "LayerNormalization".split()
)


class _OrtBackend(Backend):
    version = ort.__version__
    _device_type: str

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sessions: dict[str, Any] = {}

    def files(self, graph: Graph) -> list[StoredFile]:
        return [graph.onnx, graph.weights]

    def load(self, graph: Graph) -> Launch:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        # Sessions take turns, so the threads of one must not spin while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._sessions[graph.name] = self._session(self._folder / graph.onnx.path, options)
        except BackendError:
            raise
        except Exception as error:  # Its exception classes share no narrower base.
            raise BackendError(
                f"ONNX Runtime {self.version} could not load the {graph.name} graph: {error}. "
                "Check that there is memory for it, or upgrade ONNX Runtime."
            ) from error
        return partial(self._launch, graph)

    def close(self) -> None:
        self.memory.synchronize()
        self._sessions.clear()  # Before the stream that they were given.
        self.memory.close()

    @abstractmethod
    def _session(self, path: Path, options: ort.SessionOptions) -> Any: ...

    def _launch(self, graph: Graph, buffers: Mapping[str, Buffer]) -> None:
        session = self._sessions[graph.name]
        binding = session.io_binding()
        for name, buffer in buffers.items():
            bind = binding.bind_input if name in graph.inputs else binding.bind_output
            bind(name, self._device_type, 0, buffer.dtype.type, buffer.shape, buffer.pointer)
        try:
            session.run_with_iobinding(binding)
        except Exception as error:
            raise BackendError(
                f"The {graph.name} graph failed in ONNX Runtime: {error}. If memory ran out, "
                "lower --batch-size."
            ) from error


class CpuBackend(_OrtBackend):
    name = "onnxruntime-cpu"
    needs_probe = False
    _device_type = "cpu"

    def __init__(self, folder: Path, *, share_memory: bool = True) -> None:
        """Shared working memory is kept until the process ends; otherwise none is kept."""
        super().__init__(folder)
        self.device = _describe_cpu()
        self.memory = HostMemory()
        self._share_memory = share_memory

    def _session(self, path: Path, options: ort.SessionOptions) -> Any:
        options.enable_mem_pattern = False
        if self._share_memory:
            _register_shared_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        else:
            options.enable_cpu_mem_arena = False
        return ort.InferenceSession(str(path), options, providers=[_CPU], enable_fallback=0)


class CudaBackend(_OrtBackend):
    name = "onnxruntime-cuda"
    _device_type = "cuda"
    memory: CudaMemory

    def __init__(self, folder: Path, gpu: str) -> None:
        if _CUDA not in ort.get_available_providers():
            raise BackendError(
                "This ONNX Runtime has no CUDA provider. Run `pip uninstall onnxruntime "
                f"onnxruntime-gpu`, since they overwrite each other, then: "
                f"{install_command('cuda')}. To run on the CPU instead, add --backend cpu."
            )
        ort.preload_dlls()
        super().__init__(folder)
        self.device = gpu
        self.memory = CudaMemory()

    def _session(self, path: Path, options: ort.SessionOptions) -> Any:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        cuda = {
            "user_compute_stream": str(self.memory.stream),
            "use_tf32": "0",
            "arena_extend_strategy": "kSameAsRequested",
        }
        session = ort.InferenceSession(
            str(path), options, providers=[(_CUDA, cuda)], enable_fallback=0
        )
        if _CUDA not in session.get_providers():
            raise BackendError(
                "ONNX Runtime could not start its CUDA provider and would have run on the CPU. "
                f"Install its CUDA and cuDNN libraries: {install_command('cuda')}. To run on "
                "the CPU on purpose, add --backend cpu."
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


@cache
def _register_shared_arena() -> None:
    """One arena for all sessions, so that memory peaks at the largest graph and not their sum."""
    place = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(place, ort.OrtArenaCfg({}))


def _describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {psutil.cpu_count(logical=False) or psutil.cpu_count()} cores"
