"""The interface of an inference backend. It only executes: the `device` module does the checks."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Form, Graph, StoredFile
from onesdaug.engines.cards import fp32_advice

K = TypeVar("K")
V = TypeVar("V")
ALIGNMENT = 256
"""The alignment in bytes that TensorRT requires of every tensor's address."""
NO_CUDA_GRAPHS = "ONESDAUG_NO_CUDA_GRAPHS"
"""The environment variable that turns off the recording of CUDA graphs."""


class Buffer(NamedTuple):
    """A contiguous tensor in a backend's memory. It does not own that memory."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> Buffer:
        """Return the slice `start:stop` of the first axis, in the same memory."""
        if not 0 <= start < stop <= self.shape[0]:
            raise IndexError(f"rows {start}:{stop} are outside a buffer of shape {self.shape}")
        offset = start * (self.nbytes // self.shape[0])
        return Buffer(self.pointer + offset, (stop - start, *self.shape[1:]), self.dtype)

    def as_array(self) -> np.ndarray:
        """Return a NumPy view of the same bytes. Only for memory on the host."""
        raw = (ctypes.c_byte * self.nbytes).from_address(self.pointer)
        return np.frombuffer(memoryview(raw), self.dtype).reshape(self.shape)


class Memory(ABC):
    """A device's memory and its one queue of work, which runs in the order that it was given."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return a new address, aligned to `ALIGNMENT`, that is valid until `free` or `close`."""

    @abstractmethod
    def free(self, pointer: int) -> None:
        """Wait for queued work, then release an allocation."""

    @abstractmethod
    def upload(self, buffer: Buffer, array: np.ndarray) -> None:
        """Queue a copy to the device. The caller may reuse `array` at once."""

    @abstractmethod
    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        """Queue a copy to the host. `array` is valid only after `synchronize`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work has finished."""

    @abstractmethod
    def in_use(self) -> int:
        """Return the bytes that the run occupies now, weights and working memory included."""

    @abstractmethod
    def close(self) -> None:
        """Release every allocation and the queue."""


Buffers = Mapping[str, Buffer]
"""A buffer for each of a graph's inputs and outputs, by name."""
Launch = Callable[[], None]
"""Queues work on buffers that were chosen beforehand."""


def shapes_of(buffers: Buffers) -> dict[str, tuple[int, ...]]:
    """Return the shape of each buffer, by name."""
    return {name: buffer.shape for name, buffer in buffers.items()}


class Program(ABC):
    """One graph, loaded on a backend and ready to be bound to buffers."""

    @abstractmethod
    def bind(self, buffers: Buffers) -> Launch:
        """Return a function that queues one run of the graph on these buffers."""

    def record(self, runs: Sequence[Buffers]) -> Launch | None:
        """Record the runs as a CUDA graph and return its launch, or None if the backend cannot.

        The same runs have just been made through `bind`, and the queue is empty. Recording may
        overwrite their outputs.
        """
        return None

    def release(self) -> None:  # noqa: B027 - a stand-in for a graph holds none.
        """Give back its memory. It is not run again."""


class Specialisations(Generic[K, V]):
    """A cache of a graph's compiled forms, one for each size, each with a copy of the weights.

    A form lives while a launch refers to it, so one that only a probe used is freed.
    """

    def __init__(self, compile: Callable[[K], V]) -> None:
        self._compile = compile
        self._forms: WeakValueDictionary[K, V] = WeakValueDictionary()
        self._latest: V | None = None

    def get(self, size: K) -> V:
        """Return the form for this size, compiling it if it is not cached."""
        if size not in self._forms:
            self._latest = None  # Let it go: the next form may need its memory.
            self._forms[size] = self._latest = self._compile(size)
        return self._forms[size]

    def take_all(self) -> list[V]:
        """Return the forms that are still alive, for the caller to release."""
        forms, self._latest = list(self._forms.values()), None
        return forms


@dataclass(frozen=True)
class BackendRequest:
    """What every backend is constructed from."""

    folder: Path
    """The folder that the paths of the graphs' files are relative to."""
    form: Form | None
    bundle: Bundle | None = None
    """None while export checks a graph that is in no bundle yet."""
    gpu: str = ""
    """The GPU's description from `describe_gpu`, for a backend that needs a GPU."""
    compile: bool = False

    def files(self, graph: Graph) -> list[StoredFile]:
        """Return the graph's ONNX file in the requested form, and its weights file."""
        return [graph.fused[self.form] if self.form else graph.onnx, graph.weights]


class Backend(ABC):
    """An inference library on one device, which loads graphs and owns their memory."""

    name: str
    """The backend's name, which is recorded in every result."""
    version: str
    device: str
    memory: Memory
    records: Literal["nothing", "loops", "everything"] = "nothing"
    """Which work is worth recording as a CUDA graph."""
    prepares_each_size = False
    """Whether the first run of each batch size compiles, so that batches are padded to a few."""
    layout = 0
    """A counter that rises when working memory moves, which invalidates every CUDA graph."""

    @abstractmethod
    def files(self, graph: Graph) -> list[StoredFile]:
        """Return the files that `load` will read. The first is the one that it opens."""

    def precision(self, graph: Graph) -> str:
        """Return the precision that the graph runs in on this backend.

        `int8+bf16` means that the layers that are not in INT8 are in BF16.
        """
        return "fp32" if graph.precision == "bf16" else graph.precision

    def can_widen(self, graph: Graph) -> bool:
        """Return whether the backend chose 16 bits for the graph, and so could use FP32 instead."""
        return False

    def widen(self, graph: Graph) -> None:
        """Unload a graph for which `can_widen` is true, and use FP32 when it is loaded again."""
        raise NotImplementedError

    def fp32_advice(self, graph: Graph) -> str:
        """Return a sentence that says how to run the graph in FP32 on this device."""
        return fp32_advice(graph.kind)

    @abstractmethod
    def load(self, graph: Graph) -> Program:
        """Load a graph onto the device."""

    def finish_loading(self) -> None:  # noqa: B027 - most backends load as they are asked.
        """Wait for any graph that is still loading in the background."""

    @abstractmethod
    def close(self) -> None:
        """Release every loaded graph and the device's memory."""
