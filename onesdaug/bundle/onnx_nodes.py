"""Writing ONNX nodes as function calls."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

Operand = ir.Value | np.ndarray | float | list[int] | None
FLOAT, BYTE = int(ir.DataType.FLOAT), int(ir.DataType.UINT8)


class NodeWriter:
    """Appends nodes to a graph. It uses only operators of opset 18."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Append one node, and return its output.

        A list becomes a constant of integers, such as axes. A number or a floating-point array
        becomes a constant in FP32.
        """
        node = ir.node(kind, [self._value(one) for one in operands], attributes)
        self._graph.append(node)
        return node.outputs[0]

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        whole = array.dtype.kind == "i" and array.ndim > 0
        return self("Constant", value=ir.tensor(array.astype(np.int64 if whole else np.float32)))
