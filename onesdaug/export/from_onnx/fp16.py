"""Converting an ONNX graph to FP16 wherever its values fit.

Convolutions and matrix products run in FP16, and so do the harmless operators that follow them. Any
other operator keeps FP32: among them the powers and sums of a spelt-out normalisation, and all
arithmetic on shapes.
"""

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
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug.bundle.manifest import FP16_LIMIT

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


_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_FOLLOWERS = frozenset(
    "Add AveragePool BatchNormalization Clip Concat Div Erf Expand Flatten Gather Gelu HardSigmoid "
    "HardSwish Identity LayerNormalization LeakyRelu MaxPool Mul PRelu Pad Relu Reshape Sigmoid "
    "Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze Where".split()
)


def narrow(model: ir.Model, seen: dict[ir.Value, ObservedTensor]) -> tuple[str, ...]:
    """Convert the model to FP16 in place, and return the names of the products that do not fit."""
    graph, seen = model.graph, dict(seen)
    from_image = set(graph.inputs)
    halves: dict[ir.Value, ir.Value] = {}
    """The FP16 copy of an FP32 value. FP16 results are cast back too, for nodes that need FP32."""
    widened: set[ir.Value] = set()
    kept = []

    def single(value: ir.Value | None) -> bool:
        return value in seen and seen[value].dtype == np.float32

    def half(value: ir.Value, user: ir.Node) -> ir.Value:
        if value not in halves:
            if value.is_initializer() and value.const_value is not None:
                name = f"{value.name}.fp16"
                weights = ir.tensor(value.const_value.numpy().astype(np.float16), name=name)
                halves[value] = ir.val(name, const_value=weights)
                graph.register_initializer(halves[value])
            else:
                halves[value] = _cast(value, ir.DataType.FLOAT16)
                graph.insert_before(user, _producer(halves[value]))
        return halves[value]

    for node in list(graph):
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type == "Shape" and inputs[0] in widened:
            node.replace_input_with(0, halves[inputs[0]])
        if node.op_type == "Shape" or from_image.isdisjoint(inputs):
            continue
        from_image.update(node.outputs)
        floats = [value for value in (*inputs, *node.outputs) if single(value)]
        follows = _may_follow(node, from_image) and widened >= from_image & set(inputs)
        if node.domain or not single(node.outputs[0]) or not (follows or node.op_type in PRODUCTS):
            continue
        largest = [seen[value].largest for value in floats]
        if not all(size == 0 or _SMALLEST <= size <= FP16_LIMIT for size in largest):
            kept += [str(node.name)] * (node.op_type in PRODUCTS)
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and single(value):
                node.replace_input_with(index, half(value, node))
        for result in filter(single, node.outputs):
            uses, wide = list(result.uses()), _cast(result, ir.DataType.FLOAT)
            graph.insert_after(node, _producer(wide))
            for user, index in uses:
                user.replace_input_with(index, wide)
            if result.is_graph_output():
                graph.outputs[graph.outputs.index(result)] = wide
                result.name, wide.name = wide.name, result.name
            result.dtype = ir.DataType.FLOAT16
            halves[wide], seen[wide] = result, seen[result]
            widened.add(wide)
            from_image.add(wide)
    RemoveUnusedNodesPass()(model)
    return tuple(kept)


def _may_follow(node: ir.Node, from_image: set[ir.Value]) -> bool:
    if node.op_type == "Div" and node.inputs[1] in from_image:
        return False
    # ONNX Runtime would fuse the cast into a spelt-out normalisation, and then reject its types.
    return node.op_type in _FOLLOWERS and all(n.op_type != "ReduceMean" for n in node.successors())


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = ir.val(f"{value.name}.{dtype.short_name()}", dtype, value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result]).outputs[0]


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
