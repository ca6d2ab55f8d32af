"""Normalising large feature maps without moving them.

OpenVINO's convolutions keep channels last in memory, and its group normalisation needs them first,
so each one copies the feature map there and back. Sums over pixels work in either order. From them
comes a scale and a shift for each channel, which OpenVINO fuses with the activation that follows.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onesdaug.engines.openvino import ov

ops = ov.opset13
_LARGE = 2**19
"""The fewest values in a feature map at which the copies cost more than the added operations."""


def use_channel_sums(model: Any) -> None:
    """Rewrite each large group normalisation that export wrote. Shapes must be static.

    The sums of squares overflow FP16. In BF16 they lose less than an INT8 graph loses anyway.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MVN" and (found := _group_norm_around(node)):
            _replace(node, *found)
    model.validate_nodes_and_infer_types()


def _group_norm_around(norm: Any) -> tuple[Any, Any, Any] | None:
    """Return a large group normalisation's feature map, and its nodes that scale and shift."""
    steps, grouped = [norm], norm.input_value(0).get_node()
    # The first two are `InstanceNormalization`'s own scale of one and shift of zero.
    for kind in ("Multiply", "Add", "Reshape", "Multiply", "Add"):
        users = [port.get_node() for port in steps[-1].output(0).get_target_inputs()]
        users = [user for user in users if user.get_type_name() != "ShapeOf"]
        if [user.get_type_name() for user in users] != [kind]:
            return None
        steps.append(users[0])
    if grouped.get_type_name() != "Reshape":
        return None
    source = grouped.input_value(0)
    shape = list(source.get_shape())
    is_large = len(shape) == 4 and math.prod(shape[1:]) >= _LARGE
    return (source, *steps[-2:]) if is_large else None


def _replace(norm: Any, source: Any, scaling: Any, shifting: Any) -> None:
    batch, channels, _, width = source.get_shape()
    groups = norm.get_output_shape(0)[1]

    def grouped(by_channel: Any) -> Any:
        return ops.reshape(by_channel, [-1, groups, channels // groups], False)

    def group_mean(by_row: Any) -> Any:
        return ops.reduce_mean(grouped(ops.reduce_mean(by_row, [2], True)), [2], True)

    # Each row is summed first, so that no one sum is long enough to lose precision.
    mean = group_mean(ops.reduce_mean(source, [3], True))
    lengths = ops.reduce_l2(source, [3], True)
    squares = ops.divide(group_mean(lengths * lengths), np.float32(width))
    variance = ops.add(ops.relu(squares - mean * mean), np.float32(norm.get_attributes()["eps"]))
    scale = grouped(scaling.input_value(1)) / ops.sqrt(variance)
    shift = grouped(shifting.input_value(1)) - mean * scale
    scale, shift = (ops.reshape(one, [batch, channels, 1, 1], False) for one in (scale, shift))
    shifting.output(0).replace(ops.add(ops.multiply(source, scale), shift).output(0))
