"""Building ONNX nodes as function calls, for every graph that is written or changed by hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

Operand = ir.Value | np.ndarray | float | list[int] | None
FLOAT, BYTE = int(ir.DataType.FLOAT), int(ir.DataType.UINT8)


@dataclass
class NodeWriter:
    """Adds nodes to a graph: at its end, or in front of the node `before`."""

    graph: ir.Graph
    dtype: DTypeLike = np.float32
    """The type of floating-point constants."""
    before: ir.Node | None = None
    initializers: bool = False
    """Whether every constant is an initializer, which can be stored in the weights file."""

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Add one node, and return its output. The arguments are those of `node`."""
        return self.node(kind, *operands, **attributes).outputs[0]

    def node(
        self,
        kind: str,
        *operands: Operand,
        domain: str = "",
        name: str | None = None,
        num_outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Add one node. If it has a `name`, so has its output.

        A list or an array of integers, such as axes, becomes an INT64 constant. A number or any
        other array becomes a constant of `dtype`.
        """
        inputs = [self._value(one) for one in operands]
        node = ir.node(kind, inputs, attributes, domain=domain, name=name, num_outputs=num_outputs)
        node.outputs[0].name = name
        if self.before:
            self.graph.insert_before(self.before, node)
        else:
            self.graph.append(node)
        return node

    def constant(
        self, values: ArrayLike, dtype: DTypeLike | None = None, name: str = ""
    ) -> ir.Value:
        """Add a constant. One that has a `name` is always an initializer."""
        array = np.asarray(values, dtype or self.dtype, order="C")
        if not (name or self.initializers):
            return self("Constant", value=ir.tensor(array))
        name = name or f"constant_{len(self.graph.initializers)}"
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self.graph.register_initializer(value)
        return value

    def output(self, value: ir.Value, name: str, shape: Sequence[Any], dtype: int = FLOAT) -> None:
        """Make a value an output of the graph."""
        value.name, value.dtype, value.shape = name, ir.DataType(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        return self.constant(array, np.int64 if array.dtype.kind == "i" and array.ndim else None)
