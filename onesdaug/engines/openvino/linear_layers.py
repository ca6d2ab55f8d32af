"""Running INT8 linear layers as 1 x 1 convolutions, on processors without VNNI.

There OpenVINO has only a generic kernel for an INT8 matrix product, which is no faster than FP32.
Its kernel for an INT8 convolution does the same work in half the time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onesdaug.engines.openvino import ov

ops = ov.opset13


def has_slow_int8_products(core: Any) -> bool:
    """Return whether OpenVINO uses its slow generic kernel for INT8 products on this CPU."""
    given = ops.parameter([16, 64], np.float32)
    quantised = ops.fake_quantize(
        given, *[ops.constant(np.float32(end)) for end in (0, 1) * 2], 256
    )
    weight = ops.multiply(ops.convert(np.ones((64, 64), np.int8), np.float32), np.float32(0.5))
    model = ov.Model([ops.matmul(quantised, weight, False, False)], [given])
    nodes = core.compile_model(model, "CPU").get_runtime_model().get_ops()
    return any(n.get_rt_info()["primitiveType"].astype(str).startswith("jit_gemm") for n in nodes)


def use_convolutions(model: Any) -> None:
    """Replace each INT8 linear layer with a 1 x 1 convolution. Shapes must be static."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "MatMul":
            continue
        weight, outputs_first = node.input_value(1), node.get_attributes()["transpose_b"]
        if weight.get_node().get_type_name() == "Transpose":
            weight, outputs_first = weight.get_node().input_value(0), not outputs_first
        if stored := _int8_weight(weight):
            integers, scales = stored
            _replace(node, integers if outputs_first else ops.transpose(integers, [1, 0]), scales)
    model.validate_nodes_and_infer_types()


def _int8_weight(value: Any) -> tuple[Any, Any] | None:
    """Return the integers and scales of a `DequantizeLinear` with no zero point, or None."""
    scaled = value.get_node()
    if scaled.get_type_name() != "Multiply":
        return None
    source = scaled.input_value(0).get_node()
    while source.get_type_name() in ("Subtract", "Convert"):
        source = source.input_value(0).get_node()
    is_int8 = source.get_type_name() == "Constant" and source.get_element_type() == ov.Type.i8
    return (source, scaled.input_value(1)) if is_int8 else None


def _replace(product: Any, integers: Any, scales: Any) -> None:
    outputs, inputs = integers.get_output_shape(0)
    by_channel = [outputs, 1, 1, 1]
    kernel = ops.reshape(integers, [outputs, inputs, 1, 1], False)
    weight = ops.multiply(ops.convert(kernel, np.float32), ops.reshape(scales, by_channel, False))
    # Tokens become the pixels of one row. With channels last in memory, nothing has to move.
    row = ops.reshape(product.input_value(0), [1, 1, -1, inputs], False)
    result = ops.convolution(
        ops.transpose(row, [0, 3, 1, 2]), weight, *([n, n] for n in (1, 0, 0, 1))
    )
    last, (user,) = product, product.output(0).get_target_inputs()
    if user.get_node().get_type_name() == "Add":  # Its bias. A scale for each token comes first.
        last = user.get_node()
        result = ops.add(result, ops.reshape(last.input_value(1), [1, outputs, 1, 1], False))
    tokens = ops.transpose(result, [0, 2, 3, 1])
    last.output(0).replace(ops.reshape(tokens, list(last.get_output_shape(0)), False).output(0))
