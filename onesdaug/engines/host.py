"""The CPU and its memory, for backends that compute there."""

from __future__ import annotations

import platform
from pathlib import Path

import numpy as np
import psutil

from onesdaug.engines.base import ALIGNMENT, Buffer, Memory


class HostMemory(Memory):
    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}

    def allocate(self, nbytes: int) -> int:
        block = np.zeros(nbytes + ALIGNMENT, np.uint8)
        pointer = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._blocks[pointer] = block
        return pointer

    def free(self, pointer: int) -> None:
        del self._blocks[pointer]

    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        buffer.as_array()[...] = array

    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        array[...] = buffer.as_array()

    def synchronize(self) -> None:
        """Work on the host is finished when its call returns."""

    def in_use(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def close(self) -> None:
        self._blocks.clear()


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    return f"{name}, {psutil.cpu_count(logical=False) or psutil.cpu_count()} cores"
