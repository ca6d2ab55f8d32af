"""Converting an ONNX graph to FP16 wherever its values fit.

Convolutions and matrix products run in FP16, and so do the harmless operators that follow them. Any
other operator keeps FP32: among them the powers and sums of a spelt-out normalisation, and all
arithmetic on shapes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug.bundle.manifest import FP16_LIMIT
from onesdaug.export.onnx_import.running import PRODUCTS, ObservedTensor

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
