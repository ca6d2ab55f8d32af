"""A stand-in for TensorRT's runtime, on `FakeCuda`. ONNX Runtime does an engine's arithmetic.

It holds the caller to TensorRT's documented rules: alignment, sizes, the optimisation profile,
and the order in which objects may be destroyed.
"""

import hashlib
import itertools
import math
import sys
import weakref
from enum import Enum, IntEnum
from types import SimpleNamespace

import numpy as np
import onnxruntime

TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
Allocation = Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
Specialisation = Enum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER")


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class FakeTensorRT:
    """Takes the place of the module that built `bundle`'s engines."""

    ILogger = ILogger
    ExecutionContextAllocationStrategy = Allocation
    DynamicShapesKernelSpecializationStrategy = Specialisation

    def __init__(self, cuda, bundle, monkeypatch):
        record = bundle.manifest.engines["encode"]
        self.__version__ = record.version
        self.cuda = cuda
        self.bundle = bundle
        self.rtx = record.library == "tensorrt_rtx"
        self.launches = []  # (graph, batch, address of its activation memory)
        self.compiled = []  # (graph, batch, branches)
        self.faults = []  # Broken rules that a destructor noticed, where it could not raise.
        self.tamper = lambda graph, outputs: None
        self.refuse = None
        monkeypatch.setitem(sys.modules, record.library, self)

    def Runtime(self, logger):
        return Runtime(self, logger)

    @staticmethod
    def nptype(dtype):
        return TYPES[dtype]


class _Dependent:
    """Needs other objects to outlive it and, like its C++ original, does not keep them alive."""

    def _needs(self, trt, *others):
        self._trt = trt
        self._others = [weakref.ref(other) for other in others]

    def __del__(self):
        if any(other() is None for other in self._others):
            self._trt.faults.append(f"{type(self).__name__} outlived something that it needs")
        if any(self._trt.cuda.queues.values()):
            self._trt.faults.append(f"{type(self).__name__} was destroyed while work was queued")


class Runtime(_Dependent):
    def __init__(self, trt, logger):
        self._needs(trt, logger)
        logger.log(ILogger.Severity.INFO, "a runtime was made")
        logger.log(ILogger.Severity.WARNING, "this is a double")

    def deserialize_cuda_engine(self, serialized_engine):
        manifest = self._trt.bundle.manifest
        digest = hashlib.sha256(serialized_engine).hexdigest()
        for name, record in manifest.engines.items():
            if record.file.sha256 == digest and self._trt.refuse != "deserialize":
                return ICudaEngine(self._trt, self, manifest.graphs[name])
        return None


class ICudaEngine(_Dependent):
    def __init__(self, trt, runtime, graph):
        self._needs(trt, runtime)
        self._graph = graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            trt.bundle.folder / graph.onnx.path, options, providers=["CPUExecutionProvider"]
        )
        self._inputs = {t.name: t for t in self._session.get_inputs()}
        self._tensors = self._inputs | {t.name: t for t in self._session.get_outputs()}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].type

    def get_tensor_shape(self, name):
        return [side if isinstance(side, int) else -1 for side in self._tensors[name].shape]

    def create_runtime_config(self):
        assert self._trt.rtx, "TensorRT 10.3 has no runtime configuration"
        return IRuntimeConfig(self._trt, self)

    def create_execution_context(self, argument):
        if self._trt.refuse == "context":
            return None
        if isinstance(argument, Allocation):
            assert argument is Allocation.USER_MANAGED
            return IExecutionContext(self._trt, self)
        assert argument._allocation is Allocation.USER_MANAGED
        assert argument.dynamic_shapes_kernel_specialization_strategy is Specialisation.EAGER
        return IExecutionContext(self._trt, self, argument, argument._cache())


class IRuntimeConfig(_Dependent):
    dynamic_shapes_kernel_specialization_strategy = Specialisation.LAZY

    def __init__(self, trt, engine):
        self._needs(trt, engine)
        self._allocation = Allocation.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)
        self._others.append(self._cache)
        return True


class IRuntimeCache:
    _kernels = ""

    def serialize(self):
        return f"kernels:{self._kernels}".encode()

    def deserialize(self, blob):
        if blob.startswith(b"kernels:"):
            self._kernels = blob.decode().removeprefix("kernels:")
        return bool(self._kernels)


class IExecutionContext(_Dependent):
    def __init__(self, trt, engine, *others):
        self._needs(trt, engine, *others)
        self._engine = weakref.proxy(engine)
        self._cache = weakref.proxy(others[-1]) if others else None
        self._shapes = {}
        self._addresses = {}
        self._needed = self._memory = self._has_run = None

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple
        assert name in self._engine._inputs
        self._shapes[name], self._needed = shape, None
        return all(
            1 <= side <= self._engine._graph.max_batch if declared == -1 else side == declared
            for side, declared in zip(shape, self._engine.get_tensor_shape(name), strict=True)
        )

    def update_device_memory_size_for_shapes(self):
        assert self._shapes.keys() == self._engine._inputs.keys()
        self._needed = 1024 * len(self._engine._graph.name) * self._batch()
        return self._needed

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0
        self._memory = memory, size

    def set_tensor_address(self, name, memory):
        assert type(memory) is int
        self._addresses[name] = memory
        return name in self._engine._tensors and memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        engine, trt, cuda, batch = self._engine, self._trt, self._trt.cuda, self._batch()
        if trt.refuse == "launch":
            return False
        assert self._needed is not None, "the activation memory was not sized for these shapes"
        assert self._memory[1] >= self._needed
        workspace, shapes, context = self._memory, dict(self._shapes), weakref.ref(self)
        if cuda.captured is not None:
            assert self._has_run == (shapes, workspace), "captured before it has run that way"
            if trt.refuse == "capture":
                return False
        self._has_run = shapes, workspace
        tensors, branches = {}, shapes.get("conditioned", [2])[0]
        kernel = engine._graph.name, batch, branches  # Compiled at the first launch of its shapes.
        if self._cache and str(kernel) not in self._cache._kernels:
            trt.compiled.append(kernel)
            self._cache._kernels += str(kernel)
        for name in engine._tensors:
            shape = list(engine._graph.tensors[name].full_shape(batch, branches))
            assert list(self._shapes.get(name, shape)) == shape, "inputs differ in their batch"
            dtype = np.dtype(TYPES[engine.get_tensor_dtype(name)])
            size = math.prod(shape) * dtype.itemsize
            tensors[name] = SimpleNamespace(
                at=self._addresses[name], size=size, shape=shape, dtype=dtype
            )
        spans = sorted([workspace, *((t.at, t.size) for t in tensors.values())])
        for (start, size), (following, _) in itertools.pairwise(spans):
            assert start + size <= following, "two tensors of one launch overlap"

        def execute():
            cuda.span(*workspace)
            assert context()._shapes == shapes, "a context changed under its queued work"
            feeds = {
                name: cuda.read(t.at, t.size).view(t.dtype).reshape(t.shape)
                for name, t in tensors.items()
                if name in engine._inputs
            }
            names = [name for name in tensors if name not in feeds]
            outputs = dict(zip(names, engine._session.run(names, feeds), strict=True))
            trt.tamper(engine._graph.name, outputs)
            for name, value in outputs.items():
                assert value.nbytes == tensors[name].size
                cuda.write(tensors[name].at, value)

        trt.launches.append((engine._graph.name, batch, workspace[0]))
        cuda.enqueue(stream_handle, execute)
        return True

    def _batch(self):
        return next(iter(self._shapes.values()))[0]
