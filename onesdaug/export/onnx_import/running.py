"""Running an ONNX model without optimisation, to record its outputs and its tensors' ranges."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

Run = Callable[[np.ndarray], list[np.ndarray]]
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


@dataclass(frozen=True)
class ObservedTensor:
    """The type, shape and largest magnitude that one tensor had while the model ran."""

    dtype: np.dtype
    shape: tuple[int, ...]
    largest: float
    """The largest finite absolute value. Infinite values are masks, and are left out."""


@contextmanager
def running(model: ir.Model, scratch: Path) -> Iterator[Run]:
    """Yield a function that runs a model with one input on the CPU, without optimisation."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        ir.save(model, path, external_data="weights", size_threshold_bytes=4096)
        held = [ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])]
        name = held[0].get_inputs()[0].name
        try:
            yield lambda given: held[0].run(None, {name: given})
        finally:
            held.clear()  # The session maps its weights, and Windows cannot delete a mapped file.


def observe(
    model: ir.Model, batches: Sequence[np.ndarray], scratch: Path
) -> dict[ir.Value, ObservedTensor]:
    """Run the model on `batches`, and describe every weight and every tensor that it computes."""
    graph, seen = model.graph, dict[ir.Value, ObservedTensor]()

    def see(value: ir.Value, array: np.ndarray) -> None:
        sizes = np.abs(array) if array.dtype.kind == "f" else np.zeros(0)
        before = seen[value].largest if value in seen else 0.0
        largest = float(sizes.max(initial=0, where=np.isfinite(sizes)))
        seen[value] = ObservedTensor(array.dtype, array.shape, max(before, largest))

    for value in graph.initializers.values():
        assert value.const_value is not None
        see(value, value.const_value.numpy())
    own = list(graph.outputs)
    graph.outputs.extend(v for node in graph for v in node.outputs if v.uses() and v not in own)
    with running(model, scratch) as run:
        for batch in batches:
            for value, array in zip(graph.outputs, run(batch), strict=True):
                if isinstance(array, np.ndarray):
                    see(value, array)
    graph.outputs.clear()
    graph.outputs.extend(own)
    return seen


def count_tflop(graph: ir.Graph, seen: dict[ir.Value, ObservedTensor]) -> float:
    """Return the TFLOP of the graph's convolutions and matrix products, at the shapes `seen`."""
    total = 0
    for node in graph:
        if node.op_type in PRODUCTS:
            first, weight, result = (seen[v].shape for v in (*node.inputs[:2], *node.outputs) if v)
            if node.op_type.startswith("Conv"):
                places = result if node.op_type == "Conv" else first
                total += math.prod(places) * math.prod(weight[1:])
            else:
                total += math.prod(result) * first[0 if node.attributes.get_int("transA") else -1]
    return 2 * total / 1e12
