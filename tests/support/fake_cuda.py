"""A stand-in for `cuda.bindings.runtime` that is stricter than a GPU.

Queued work runs only when its stream is synchronised, so a result read early is garbage. Device
addresses are not real, so the host cannot touch them. Every access must lie inside a live
allocation, and may read only bytes that were written.
"""

import ctypes
import sys
from enum import Enum
from types import SimpleNamespace

import numpy as np

Status = Enum(
    "Status", "cudaSuccess cudaErrorMemoryAllocation cudaErrorNoDevice cudaErrorInsufficientDriver"
)
OK = Status.cudaSuccess


class FakeCuda:
    cudaMemcpyKind = Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
    cudaStreamCaptureMode = Enum("cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal")

    def __init__(self):
        self.gpu = (b"Fake RTX", 8, 6)
        self.driver, self.oldest_driver = 13000, 13000
        self.capacity = 1 << 30
        self.blocks = {}  # address: (bytes, which of them have been written)
        self.pinned = {}
        self.queues = {}
        self.allocations = self.synchronisations = self.streams_made = 0
        self.graphs = {}  # Both the captured and the instantiated.
        self.captured = None  # What has been queued since a capture began.
        self.captures = self.graph_launches = 0
        self.replayed = lambda work: work
        self._next = 1 << 56

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", self)
        return self

    def assert_released(self):
        assert (self.blocks, self.pinned, self.queues, self.graphs) == ({}, {}, {}, {})

    def assert_not_capturing(self, action):
        assert self.captured is None, f"{action} during a capture"

    def assert_idle(self, action):
        self.assert_not_capturing(action)
        assert not any(self.queues.values()), f"{action} while work is queued"

    def span(self, pointer, size):
        for start, (data, written) in self.blocks.items():
            if start <= pointer and pointer + size <= start + len(data):
                where = slice(pointer - start, pointer - start + size)
                return data[where], written[where]
        raise AssertionError(f"{size} bytes at {pointer:#x} are not in a live allocation")

    def read(self, pointer, size):
        data, written = self.span(pointer, size)
        assert written.all(), f"{pointer:#x} is read before it is written"
        return data.copy()

    def write(self, pointer, array):
        data, written = self.span(pointer, array.nbytes)
        data[:] = np.frombuffer(array.tobytes(), np.uint8)
        written[:] = True

    def enqueue(self, stream, work):
        assert int(stream) in self.queues, "work was given to the default stream, or a dead one"
        (self.queues[int(stream)] if self.captured is None else self.captured).append(work)

    def _host(self, pointer, size):
        for start, block in self.pinned.items():
            if start <= pointer and pointer + size <= start + len(block):
                return np.frombuffer(block, np.uint8, size, pointer - start)
        raise AssertionError("an asynchronous copy uses memory that is not page-locked")

    def cudaGetDeviceCount(self):
        if self.driver < self.oldest_driver:
            return Status.cudaErrorInsufficientDriver, None
        return (OK, 1) if self.gpu else (Status.cudaErrorNoDevice, None)

    def cudaGetDeviceProperties(self, device):
        assert device == 0
        name, major, minor = self.gpu
        return OK, SimpleNamespace(name=name, major=major, minor=minor)

    def cudaDriverGetVersion(self):
        return OK, self.driver

    def cudaMemGetInfo(self):
        used = sum(len(data) for data, _ in list(self.blocks.values()))
        return OK, self.capacity - used, self.capacity

    def cudaStreamCreate(self):
        self.streams_made += 1
        self.queues[100 + self.streams_made] = []
        return OK, 100 + self.streams_made

    def cudaStreamSynchronize(self, stream):
        self.assert_not_capturing("the stream is synchronised")
        self.synchronisations += 1
        while self.queues[stream]:
            self.queues[stream].pop(0)()
        return (OK,)

    def cudaStreamDestroy(self, stream):
        assert self.queues.pop(stream) == []
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        self.assert_not_capturing("a capture begins")
        assert stream in self.queues
        assert mode in self.cudaStreamCaptureMode
        self.captured = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        self.captures += 1
        graph = f"graph {self.captures}"
        self.graphs[graph], self.captured = self.captured, None
        return OK, graph

    def cudaGraphInstantiate(self, graph, flags):
        self.graphs[f"ready {graph}"] = self.graphs[graph]
        return OK, f"ready {graph}"

    def cudaGraphDestroy(self, graph):
        assert graph.startswith("graph")
        del self.graphs[graph]
        return (OK,)

    def cudaGraphLaunch(self, graphExec, stream):
        assert graphExec.startswith("ready")
        self.graph_launches += 1
        for work in self.replayed(self.graphs[graphExec]):
            self.enqueue(stream, work)
        return (OK,)

    def cudaGraphExecDestroy(self, graphExec):
        self.assert_idle("a graph is destroyed")
        assert graphExec.startswith("ready")
        del self.graphs[graphExec]
        return (OK,)

    def cudaMalloc(self, size):
        self.assert_not_capturing("device memory is allocated")
        assert type(size) is int
        assert size > 0
        if size > self.cudaMemGetInfo()[1]:
            return Status.cudaErrorMemoryAllocation, None
        self.allocations += 1
        self._next += 1 << 32
        self.blocks[self._next] = np.full(size, 0xFF, np.uint8), np.zeros(size, bool)
        return OK, self._next

    def cudaFree(self, devPtr):
        self.assert_idle("device memory is freed")
        del self.blocks[devPtr]
        return (OK,)

    def cudaMallocHost(self, size):
        block = ctypes.create_string_buffer(b"\xff" * size, size)
        self.pinned[ctypes.addressof(block)] = block
        return OK, ctypes.addressof(block)

    def cudaFreeHost(self, ptr):
        self.assert_idle("page-locked memory is freed")
        del self.pinned[ptr]
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        self.assert_not_capturing("a copy with the host is queued")
        if kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice:
            as_queued = self._host(src, count).copy()

            def copy():
                source = self._host(src, count)
                assert np.array_equal(source, as_queued), "a source changed before it was copied"
                self.write(dst, source)
        else:
            assert kind is self.cudaMemcpyKind.cudaMemcpyDeviceToHost

            def copy():
                self._host(dst, count)[:] = self.read(src, count)

        self.enqueue(stream, copy)
        return (OK,)
