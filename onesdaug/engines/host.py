"""The CPU and its memory, for backends that compute there."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import platform
import sys
from pathlib import Path

import numpy as np
import psutil
from typing_extensions import override

from onesdaug.engines.base import ALIGNMENT, Buffer, Memory

THREADS = "OMP_NUM_THREADS"
_FLAGS = "avx2 avx512f avx_vnni avx512_vnni avx512_bf16 amx_int8 amx_bf16 asimddp i8mm bf16".split()


class HostMemory(Memory):
    """Main memory, allocated as NumPy arrays. Copies happen at once, with no queue."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}

    @override
    def allocate(self, nbytes: int) -> int:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
        pointer = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._blocks[pointer] = block
        return pointer

    @override
    def free(self, pointer: int) -> None:
        del self._blocks[pointer]

    @override
    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        buffer.as_array()[...] = array

    @override
    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        array[...] = buffer.as_array()

    @override
    def synchronize(self) -> None:
        """Do nothing: work on the host is finished when its call returns."""

    @override
    def in_use(self) -> int:
        return int(psutil.Process().memory_info().rss)

    @override
    def close(self) -> None:
        self._blocks.clear()


def release_memory() -> None:
    """Free the models that are no longer used, and return their memory to the system.

    A graph's nodes refer to each other, so only a collection frees them and unmaps their weights,
    which Windows locks until then. glibc would keep gigabytes of freed tensors for itself.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def drop_mapped_pages(*paths: Path) -> None:
    """Stop holding mapped files in memory, on Linux. A page that is read again comes back."""
    if sys.platform != "linux":
        return
    names = {str(path.resolve()) for path in paths}
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path in names and "w" not in region.perms:
            start, end = (int(address, 16) for address in region.addr.split("-"))
            span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def thread_limit() -> int:
    """Return the number of threads that a CPU backend may use, or 0 for one per core.

    It is read from `OMP_NUM_THREADS`, which Ray sets to a worker's share of the cores, and which
    `bench --threads` sets too.
    """
    threads = os.environ.get(THREADS, "")
    return int(threads) if threads.isdecimal() else 0


def cpu_flags() -> list[str]:
    """Return this CPU's instruction sets that decide BF16 and INT8 speed, by Linux's names."""
    present = {
        flag for name in ("flags", "Features") for line in _cpu_info(name) for flag in line.split()
    }
    return [flag for flag in _FLAGS if flag in present]


def _cpu_info(field: str) -> list[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text("utf-8").splitlines() if info.exists() else []
    return [line.partition(":")[2].strip() for line in lines if line.startswith(field)]


def describe_cpu() -> str:
    """Return the CPU's model name and its number of cores, as text."""
    names = _cpu_info("model name")
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {psutil.cpu_count(logical=False) or psutil.cpu_count()} cores"
