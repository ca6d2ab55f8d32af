"""Translating an ONNX file into a torch function for one batch size.

With the batch fixed, all arithmetic on shapes and weights is done here, once. What remains only
launches kernels, so it can be captured as a CUDA graph or given to `torch.compile`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from onesdaug.engines.torch.operators import OPERATORS, Operator, linear
from onesdaug.errors import BackendError


@dataclass(frozen=True)
class _Computed:
    """A value that depends on the graph's inputs."""

    node: fx.Node
    like: Tensor
    """A tensor on the meta device, with the value's shape and type."""


_Value = _Computed | Tensor | None


def check_operators(path: Path) -> ir.Graph:
    """Return a file's graph without reading its weights. Raise if an operator is unknown."""
    graph = ir.load(path).graph
    known = {*OPERATORS, "Constant", "Shape"}
    for node in graph:
        if _kind(node) not in known:
            raise _refusal(node, path, "it is not implemented")
    return graph


def _kind(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def _refusal(node: ir.Node, path: Path, reason: object) -> BackendError:
    return BackendError(
        f"The torch backend cannot run the {node.op_type} operator of the "
        f"{path.name.partition('.')[0]} graph ({reason}). Use another target, or another model."
    )


class Translator:
    """A translator of one ONNX graph to torch. It holds the weights, shared by all batch sizes."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path = path
        self._graph = check_operators(path)
        self._device = device
        self._weights: dict[ir.Value, Tensor] = {}

    def function(self, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        """Return the graph as a torch function, fixed to the shapes and types of `inputs`."""
        self._fx, self._root = fx.Graph(), nn.Module()
        self._values: dict[ir.Value, _Value] = {
            value: _Computed(self._fx.placeholder(f"input_{i}"), given.to("meta"))
            for i, (value, given) in enumerate(zip(self._graph.inputs, inputs, strict=True))
        }
        for node in self._graph:
            if node.outputs[0] not in self._values:
                try:
                    self._translate(node)
                except (NotImplementedError, TypeError, KeyError) as error:
                    raise _refusal(node, self._path, error) from error
        self._fx.output([self._argument(self._value(value)) for value in self._graph.outputs])
        return fx.GraphModule(self._root, self._fx)

    def _translate(self, node: ir.Node) -> None:
        kind = _kind(node)
        attributes = {name: _attribute(given) for name, given in node.attributes.items()}
        inputs, outputs = list(node.inputs), node.outputs
        if kind == "Constant":
            (value,) = attributes.values()
            self._values[outputs[0]] = torch.as_tensor(value)
            return
        if kind == "Shape":
            shape = _like(self._value(inputs[0])).shape
            part = shape[attributes.get("start") : attributes.get("end")]
            self._values[outputs[0]] = torch.tensor(part, dtype=torch.int64)
            return
        chosen = OPERATORS[kind]
        if kind == "MatMul" and (biased := _bias_after(node)):
            chosen, inputs, outputs = Operator(linear), [*inputs, biased[0]], [biased[1]]
        values = [self._value(value) for value in inputs]
        plain = chosen.plain
        if kind == "Gather" and isinstance(values[1], Tensor) and values[1].ndim == 0:
            plain = (1,)  # A view, where a tensor of indices would copy.
        if kind == "com.microsoft.GroupNorm":  # Its weights are FP32, and torch wants one type.
            values[1:] = [_like_type(value, values[0]) for value in values[1:]]
        arguments = [_plain(value) if i in plain else value for i, value in enumerate(values)]
        results = self._call(chosen.function, arguments, attributes)
        self._values.update(zip(outputs, results, strict=False))

    def _call(
        self, function: Callable[..., Any], arguments: list[Any], attributes: dict[str, Any]
    ) -> Sequence[_Value]:
        if not any(isinstance(argument, _Computed) for argument in arguments):
            if any(isinstance(a, Tensor) and a.device.type != "cpu" for a in arguments):
                arguments = [a.to(self._device) if isinstance(a, Tensor) else a for a in arguments]
            constant = function(*arguments, **attributes)
            return [constant] if isinstance(constant, Tensor) else constant
        likes = [_like(a) if isinstance(a, _Computed | Tensor) else a for a in arguments]
        like = function(*likes, **attributes)
        node = self._fx.call_function(function, tuple(map(self._argument, arguments)), attributes)
        if isinstance(like, Tensor):
            return [_Computed(node, like)]
        return [
            _Computed(self._fx.call_function(operator.getitem, (node, index)), part)
            for index, part in enumerate(like)
        ]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _Computed):
            return value.node
        if not isinstance(value, Tensor):
            return value
        name = f"constant_{len(self._root._buffers)}"
        self._root.register_buffer(name, value.to(self._device))
        return self._fx.get_attr(name)

    def _value(self, value: ir.Value | None) -> _Value:
        if value is None or value in self._values:
            return None if value is None else self._values[value]
        if value not in self._weights:
            assert value.const_value is not None
            weight = _tensor(value.const_value)
            if weight.is_floating_point() and weight.ndim:  # The rest may be wanted as numbers.
                convolves = any(user.op_type.startswith("Conv") for user in value.consumers())
                last = convolves and weight.ndim == 4
                layout = torch.channels_last if last else torch.preserve_format
                weight = weight.to(self._device, memory_format=layout)
            self._weights[value] = weight
        return self._weights[value]


def _tensor(stored: ir.TensorProtocol) -> Tensor:
    tensor = torch.from_numpy(np.array(stored.numpy()))
    if isinstance(stored, ir.ExternalTensor):
        stored.release()
    return tensor


def _attribute(attribute: ir.Attr) -> Any:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor(value)
    return list(value) if isinstance(value, tuple) else value


def _like(value: _Value) -> Tensor:
    assert value is not None
    return value.like if isinstance(value, _Computed) else value.to("meta")


def _like_type(constant: _Value, other: _Value) -> Tensor:
    assert isinstance(constant, Tensor)
    return constant.to(_like(other).dtype)


def _plain(value: _Value) -> Any:
    if isinstance(value, _Computed):
        raise NotImplementedError("an input that must be a constant is computed from the image")
    return None if value is None else value.tolist()


def _bias_after(product: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Return the bias and the sum, if a product by weights is used only to add a bias to it."""
    result, weight = product.outputs[0], product.inputs[1]
    users = result.consumers()
    if len(users) != 1 or users[0].op_type != "Add" or result.is_graph_output():
        return None
    bias = users[0].inputs[1]
    if weight is None or bias is None or weight.const_value is None or bias.const_value is None:
        return None
    fits = tuple(weight.const_value.shape)[1:] == tuple(bias.const_value.shape)
    return (bias, users[0].outputs[0]) if fits and len(bias.const_value.shape) == 1 else None
