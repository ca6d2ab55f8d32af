"""A GPU's memory and one stream, through NVIDIA's `cuda-bindings`."""

from __future__ import annotations

import platform
import runpy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import override

from onesdaug.engines.base import ALIGNMENT, Buffer, Launch, Memory
from onesdaug.errors import BackendError, option

_STAGING_BYTES = 32 << 20
_NO_DRIVER = "no NVIDIA driver is installed"


class NoGpuError(BackendError):
    """CUDA cannot be used here. The message is only the reason: callers add their remedy."""


class OldDriverError(NoGpuError):
    """There is an NVIDIA driver, and it is too old. This message has its remedy."""


def _runtime() -> Any:
    try:
        return import_module("cuda.bindings.runtime")
    except ImportError as error:
        raise NoGpuError("cuda-bindings is not installed") from error


def _call(name: str, *arguments: object) -> Any:
    """Call a CUDA runtime function, which returns its status followed by any results."""
    status, *results = getattr(_runtime(), name)(*arguments)
    if status.name == "cudaErrorMemoryAllocation":
        raise BackendError(
            f"The GPU is out of memory. Lower {option('batch_size')}, close other programs that "
            "use the GPU, or export at a smaller size."
        )
    if status.name != "cudaSuccess":
        raise BackendError(f"{name} failed with {status.name}. Check the GPU with nvidia-smi.")
    return results[0] if len(results) == 1 else results


def describe_gpu() -> str:
    """Return the name and compute capability of CUDA device 0, or raise `NoGpuError`."""
    try:
        status, count = _runtime().cudaGetDeviceCount()
    except RuntimeError as error:  # Some releases raise when they find no driver library.
        raise NoGpuError(str(error)) from error
    if status.name == "cudaErrorInsufficientDriver":
        raise _old_driver(driver) if (driver := driver_cuda()) else NoGpuError(_NO_DRIVER)
    if status.name != "cudaSuccess" or not count:
        raise NoGpuError(f"CUDA reports no device: {status.name}")
    properties = _call("cudaGetDeviceProperties", 0)
    name = properties.name.split(b"\0")[0].decode()
    return f"{name} (compute capability {properties.major}.{properties.minor})"


def _old_driver(driver: tuple[int, int]) -> OldDriverError:
    # On Arm, such as a Jetson, there is no TensorRT-RTX or ONNX Runtime for CUDA 12.
    extras = "trt-classic-cu12" if platform.machine() == "aarch64" else "trt-cu12 or cuda-cu12"
    other = f", or install the {extras} extra in a new environment" * (driver[0] == 12)
    return OldDriverError(
        f"the NVIDIA driver supports only CUDA {driver[0]}.{driver[1]}, which is too old for the "
        f"installed packages. Update it to release 580 or later{other}"
    )


def driver_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports. None with no driver or cuda-bindings."""
    try:
        number = _call("cudaDriverGetVersion")
    except RuntimeError:  # From `_call`, or from a release that raises when it finds no driver.
        return None
    return (number // 1000, number % 1000 // 10) if number else None


def driver_version() -> str:
    """Return `driver_cuda` as text, such as "13.0". Empty if there is no driver."""
    return ".".join(map(str, driver_cuda() or ()))


def why_torch_misses_gpu() -> str | None:
    """Return the cause and its remedy if there is an NVIDIA driver that torch cannot use.

    It reads torch's version file, because importing torch is slow.
    """
    spec, driver = find_spec("torch"), driver_cuda()
    if not (spec and spec.origin and driver):
        return None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if build["cuda"] and int(build["cuda"].partition(".")[0]) <= driver[0]:
        return None
    made_for = f"CUDA {build['cuda']}" if build["cuda"] else "the CPU only, as pip's is on Windows"
    return (
        f"torch {build['__version__']} is built for {made_for}, so `train`, `adapt`, the bench's "
        f"peers and the torch backend cannot use the GPU. Install its build for CUDA {driver[0]}, "
        "with the command that PyTorch's installation page gives."
    )


def gpu_memory() -> tuple[int, int]:
    """Return the GPU's free and total memory, in bytes."""
    free, total = _call("cudaMemGetInfo")
    return int(free), int(total)


class CudaMemory(Memory):
    """A GPU's memory and one CUDA stream.

    Copies pass through one page-locked block, since only such copies are asynchronous.
    """

    def __init__(self) -> None:
        self._kinds = _runtime().cudaMemcpyKind
        self._free_at_start = gpu_memory()[0]
        self._stream = _call("cudaStreamCreate")
        self._pointers: set[int] = set()
        self._staging = int(_call("cudaMallocHost", _STAGING_BYTES))
        self._staging_size = _STAGING_BYTES
        self._staging_used = 0
        self._arrivals: list[tuple[Buffer, np.ndarray]] = []
        self._graphs: list[object] = []

    @property
    def stream(self) -> int:
        """The handle of the CUDA stream on which all work is queued."""
        return int(self._stream)

    @override
    def allocate(self, nbytes: int) -> int:
        pointer = int(_call("cudaMalloc", nbytes))
        self._pointers.add(pointer)
        return pointer

    @override
    def free(self, pointer: int) -> None:
        self.synchronize()
        self._pointers.remove(pointer)
        _call("cudaFree", pointer)

    @override
    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        staged = self._stage(buffer)
        staged.as_array()[...] = array
        self._copy(buffer, staged, self._kinds.cudaMemcpyHostToDevice)

    @override
    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        staged = self._stage(buffer)
        self._copy(staged, buffer, self._kinds.cudaMemcpyDeviceToHost)
        self._arrivals.append((staged, array))

    @override
    def synchronize(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        _call("cudaStreamSynchronize", self._stream)
        for staged, array in arrivals:
            array[...] = staged.as_array()
        self._staging_used = 0

    @override
    def in_use(self) -> int:
        return max(0, self._free_at_start - gpu_memory()[0])

    def capture(self, work: Launch) -> Launch:
        """Capture what `work` queues as a CUDA graph. Its launch is valid until `drop_graphs`."""
        # Other threads may go on using CUDA meanwhile.
        mode = _runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _call("cudaStreamBeginCapture", self._stream, mode)
        try:
            work()
        except BaseException:
            status, graph = _runtime().cudaStreamEndCapture(self._stream)
            if status.name == "cudaSuccess":
                _call("cudaGraphDestroy", graph)
            raise
        graph = _call("cudaStreamEndCapture", self._stream)
        try:
            ready = _call("cudaGraphInstantiate", graph, 0)
        finally:
            _call("cudaGraphDestroy", graph)
        self._graphs.append(ready)
        return lambda: _call("cudaGraphLaunch", ready, self._stream)

    def drop_graphs(self) -> None:
        """Wait for queued work, then destroy every captured CUDA graph."""
        self.synchronize()
        while self._graphs:
            _call("cudaGraphExecDestroy", self._graphs.pop())

    @override
    def close(self) -> None:
        self.drop_graphs()
        while self._pointers:
            _call("cudaFree", self._pointers.pop())
        _call("cudaFreeHost", self._staging)
        _call("cudaStreamDestroy", self._stream)

    def _copy(self, target: Buffer, source: Buffer, kind: object) -> None:
        _call("cudaMemcpyAsync", target.pointer, source.pointer, source.nbytes, kind, self._stream)

    def _stage(self, like: Buffer) -> Buffer:
        """Return a piece of the page-locked block that no queued copy uses."""
        if self._staging_used + like.nbytes > self._staging_size:
            self.synchronize()
        if like.nbytes > self._staging_size:
            larger = int(_call("cudaMallocHost", like.nbytes))
            _call("cudaFreeHost", self._staging)
            self._staging, self._staging_size = larger, like.nbytes
        staged = Buffer(self._staging + self._staging_used, like.shape, like.dtype)
        self._staging_used += like.nbytes + -like.nbytes % ALIGNMENT
        return staged
