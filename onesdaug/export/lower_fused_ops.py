"""Replacing placeholder nodes with each runtime's operators.

In a marked graph, each operation that a runtime can fuse is one placeholder node. It is lowered to
three forms:

- The standard form uses plain ONNX operators, in the patterns that TensorRT fuses.
- The `cpu` and `gpu` forms use ONNX Runtime's own operators. Its `GroupNorm` exists only on CUDA.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug.bundle.manifest import Form
from onesdaug.bundle.onnx_nodes import FLOAT, NodeWriter

MARKS = "onesdaug"
"""The domain of the placeholder nodes."""
_ORT = "com.microsoft"
_SWAP = [0, 2, 1, 3]


def phase_convolutions() -> list[tuple[list[int], list[int], list[int]]]:
    """Return the four 2 x 2 convolutions that equal a `Doubling` (a transposed x2 upsample).

    Each is given as the rows and the columns that it takes from the 4 x 4 kernel, and its pads.
    """
    taps = [3, 1], [2, 0]
    return [
        (taps[down], taps[across], [1 - down, 1 - across, down, across])
        for down in (0, 1)
        for across in (0, 1)
    ]


class _Lowering:
    """Writes the nodes that replace one placeholder, in front of it."""

    def __init__(self, graph: ir.Graph, placeholder: ir.Node, form: Form | None) -> None:
        result = placeholder.outputs[0]
        assert result.dtype is not None
        assert result.shape is not None
        self.op = NodeWriter(graph, result.dtype.numpy(), before=placeholder)
        self.form, self.shape = form, list(result.shape)
        self.inputs = [value for value in placeholder.inputs if value is not None]
        self.attributes = {name: one.value for name, one in placeholder.attributes.items()}
        self.last = placeholder
        """The last node that is replaced."""

    def reshape(self, value: ir.Value, *shape: Any) -> ir.Value:
        """Add a `Reshape`. A 0 in `shape` keeps the length of that axis."""
        return self.op("Reshape", value, list(shape))

    def attention(self) -> ir.Value:
        """Write attention as `MultiHeadAttention`, or in standard ONNX as products and softmax."""
        scale, (heads, width) = self.attributes["scale"], self.shape[2:]
        inputs = [_before_swaps(value) for value in self.inputs]
        if self.form:
            flat = [self.reshape(value, 0, 0, -1) for value in inputs]
            mixed = self.op("MultiHeadAttention", *flat, domain=_ORT, num_heads=heads, scale=scale)
            return self.reshape(mixed, 0, 0, heads, width)
        query, key, value = (
            self.op("Transpose", tokens, perm=order)
            for tokens, order in zip(inputs, (_SWAP, [0, 2, 3, 1], _SWAP), strict=True)
        )
        # Scaled before the product, which could otherwise overflow FP16.
        scores = self.op("MatMul", self.op("Mul", query, scale), key)
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=-1), value)
        return self.op("Transpose", mixed, perm=_SWAP)

    def group_norm(self) -> ir.Value:
        """Write group normalisation as CUDA's `GroupNorm` or as `InstanceNormalization`.

        The CUDA operator also absorbs a SiLU that follows it.
        """
        x, weight, bias = self.inputs
        groups, epsilon = self.attributes["groups"], self.attributes["epsilon"]
        channels, *space = self.shape[1:]
        assert isinstance(channels, int)
        # The CUDA kernel takes pictures with channels last, two channels of a group at a time.
        if self.form == "gpu" and len(space) == 2 and channels // groups in range(2, 129, 2):
            users = self.last.outputs[0].consumers()
            silu = [(user.domain, user.op_type) for user in users] == [(MARKS, "Silu")]
            self.last = users[0] if silu else self.last
            normalised = self.op(
                "GroupNorm",
                self.op("Transpose", x, perm=[0, 2, 3, 1]),
                *(self.op("Cast", part, to=FLOAT) for part in (weight, bias)),
                domain=_ORT,
                activation=int(silu),
                **self.attributes,
            )
            return self.op("Transpose", normalised, perm=[0, 3, 1, 2])
        plain = np.ones(groups), np.zeros(groups)
        grouped = self.reshape(x, 0, groups, -1)
        normalised = self.op("InstanceNormalization", grouped, *plain, epsilon=epsilon)
        weight, bias = (self.reshape(part, -1, *[1] * len(space)) for part in (weight, bias))
        scaled = self.op("Mul", self.reshape(normalised, 0, channels, *space), weight)
        return self.op("Add", scaled, bias)

    def doubling(self) -> ir.Value:
        """Write x2 upsampling as `ConvTranspose`, or for the CPU as four convolutions."""
        x, weight, bias = self.inputs
        if self.form != "cpu":
            return self.op("ConvTranspose", x, weight, bias, pads=[1] * 4, strides=[2, 2])
        # One 2 x 2 convolution for each pixel of a 2 x 2 block: only those have a quick CPU kernel.
        weight = self.op("Transpose", weight, perm=[1, 0, 2, 3])
        phases = []
        for rows, columns, pads in phase_convolutions():
            kernel = self.op("Gather", weight, rows, axis=2)
            kernel = self.op("Gather", kernel, columns, axis=3)
            phases.append(self.op("Conv", x, kernel, bias, pads=pads))
        return self.op("DepthToSpace", self.op("Concat", *phases, axis=1), blocksize=2)

    def silu(self) -> ir.Value:
        """Write SiLU as ONNX Runtime's `QuickGelu`, or in standard ONNX as x times sigmoid(x)."""
        (x,) = self.inputs
        if self.form:
            return self.op("QuickGelu", x, domain=_ORT, alpha=1.0)
        return self.op("Mul", x, self.op("Sigmoid", x))

    def gelu(self) -> ir.Value:
        """Write GELU as ONNX Runtime's `Gelu`, or in standard ONNX with `Erf`."""
        (x,) = self.inputs
        if self.form:
            return self.op("Gelu", x, domain=_ORT)
        erf = self.op("Erf", self.op("Div", x, 2**0.5))
        share = self.op("Mul", 0.5, self.op("Add", erf, 1))
        return self.op("Mul", x, share)

    def tanh_gelu(self) -> ir.Value:
        """Write GELU by tanh as `FastGelu`, or in standard ONNX with the equal, quicker sigmoid."""
        (x,) = self.inputs
        if self.form:
            return self.op("FastGelu", x, domain=_ORT)
        linear, cubic = ((8 / np.pi) ** 0.5 * factor for factor in (1, 0.044715))
        slope = self.op("Add", self.op("Mul", self.op("Mul", x, x), cubic), linear)
        return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, slope)))


def _before_swaps(value: ir.Value) -> ir.Value:
    """Skip two swaps of tokens and heads. The exporter leaves them if the first is shared."""
    source: ir.Value | None = value
    for _ in range(2):
        node = source.producer() if source is not None else None
        if (
            node is None
            or node.op_type != "Transpose"
            or list(node.attributes["perm"].value) != _SWAP
        ):
            return value
        source = node.inputs[0]
    assert source is not None
    return source


_LOWERINGS = {
    "Doubling": _Lowering.doubling,
    "Attention": _Lowering.attention,
    "GroupNorm": _Lowering.group_norm,
    "Silu": _Lowering.silu,
    "Gelu": _Lowering.gelu,
    "TanhGelu": _Lowering.tanh_gelu,
}


def lower(model: ir.Model, form: Form | None) -> None:
    """Replace every placeholder by the operators of `form`, in place. None means standard ONNX."""
    graph = model.graph
    for node in graph:
        if node.domain == MARKS:
            lowering = _Lowering(graph, node, form)
            result = _LOWERINGS[node.op_type](lowering)
            replaced = list(dict.fromkeys([node, lowering.last]))
            ir.convenience.replace_nodes_and_values(
                graph, node, replaced, [], lowering.last.outputs, [result]
            )
    RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(MARKS, None)
    if form:
        model.opset_imports[_ORT] = 1
