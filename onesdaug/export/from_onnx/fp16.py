"""Converting an ONNX graph to FP16 wherever its values fit.

Convolutions and matrix products run in FP16, and so do the harmless operators that follow them. Any
other operator keeps FP32: among them the powers and sums of a decomposed normalisation, and all
arithmetic on shapes. This module chooses the nodes, and ONNX Runtime converts them.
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
from onnx import TensorProto, helper
from onnx_ir.passes.common import ShapeInferencePass
from onnxruntime.transformers.float16 import convert_float_to_float16

from onesdaug.bundle.manifest import FP16_LIMIT

Run = Callable[[np.ndarray], list[np.ndarray]]
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_FOLLOWERS = frozenset(
    "Add AveragePool BatchNormalization Clip Concat Div Erf Expand Flatten Gather Gelu HardSigmoid "
    "HardSwish Identity LayerNormalization LeakyRelu MaxPool Mul PRelu Pad Relu Reshape Sigmoid "
    "Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze Where".split()
)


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


def to_fp16(
    model: ir.Model, seen: dict[ir.Value, ObservedTensor]
) -> tuple[ir.Model, tuple[str, ...]]:
    """Return the model in FP16, and the names of the products that do not fit and stay in FP32."""
    chosen, too_large = _choose_nodes(model.graph, seen)
    halves = {str(value.name) for node in chosen for value in _fp32_values(node, seen)}
    blocked = [node.name for node in model.graph if node not in chosen and node.op_type != "Shape"]
    ir.external_data.load_to_model(model)
    proto = ir.to_proto(model)
    # The converter casts every typed value to FP16, even between two blocked nodes, where it may
    # overflow. So only the values of the chosen nodes are given a type.
    del proto.graph.value_info[:]
    for name in sorted(halves - model.graph.initializers.keys()):
        proto.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    for output in proto.graph.output:
        if output.name not in halves:
            output.type.tensor_type.elem_type = TensorProto.UNDEFINED
    proto = convert_float_to_float16(
        proto,
        keep_io_types=True,
        disable_shape_infer=True,
        op_block_list=[],
        node_block_list=blocked,
    )
    converted = ir.from_proto(proto)
    for value in converted.graph.outputs:
        value.dtype = ir.DataType.FLOAT
    converted.graph.sort()
    return ShapeInferencePass(strict_mode=False)(converted).model, too_large


def _choose_nodes(
    graph: ir.Graph, seen: dict[ir.Value, ObservedTensor]
) -> tuple[set[ir.Node], tuple[str, ...]]:
    """Return the nodes to run in FP16, and the names of the products whose values do not fit it."""
    from_image, chosen, too_large = set(graph.inputs), set[ir.Node](), []
    for node in graph:
        varying = from_image.intersection(node.inputs)
        if node.op_type == "Shape" or not varying:
            continue
        from_image.update(node.outputs)
        values = _fp32_values(node, seen)
        follows = _may_follow(node, from_image) and all(v.producer() in chosen for v in varying)
        suits = follows or node.op_type in PRODUCTS
        if node.domain or node.outputs[0] not in values or not suits:
            continue
        # The converter adds no cast for the body of an `If` or a `Loop` that reads a value.
        if any(user.graph is not graph for value in values for user in value.consumers()):
            continue
        if all(seen[v].largest == 0 or _SMALLEST <= seen[v].largest <= FP16_LIMIT for v in values):
            chosen.add(node)
        elif node.op_type in PRODUCTS:
            too_large.append(str(node.name))
    return chosen, tuple(too_large)


def _fp32_values(node: ir.Node, seen: dict[ir.Value, ObservedTensor]) -> list[ir.Value]:
    values = (*node.inputs, *node.outputs)
    return [value for value in values if value in seen and seen[value].dtype == np.float32]


def _may_follow(node: ir.Node, from_image: set[ir.Value]) -> bool:
    if node.op_type == "Div" and node.inputs[1] in from_image:
        return False
    # ONNX Runtime would fuse the cast into a decomposed normalisation, and then reject its types.
    return node.op_type in _FOLLOWERS and all(n.op_type != "ReduceMean" for n in node.successors())
