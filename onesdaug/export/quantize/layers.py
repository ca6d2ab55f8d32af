"""Finding the convolutions and linear layers of a marked ONNX graph, and which may be quantised."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.export.lower_fused_ops import phase_convolutions

_NARROW = 16
"""The fewest input and output channels that a layer needs to be quantised.

A layer with fewer reads or writes pixels or latents. Such layers are the most sensitive, and do
little of the work.
"""


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer: an activation times a stored weight, plus any bias."""

    node: ir.Node
    weight: ir.Value
    bias: ir.Value | None
    result: ir.Value

    @property
    def name(self) -> str:
        """The torch module's name if the exporter has kept it, and otherwise the node's."""
        names = [str(value.name) for value in (self.weight, self.bias) if value]
        return next((name.rpartition(".")[0] for name in names if "." in name), str(self.node.name))

    @property
    def is_convolution(self) -> bool:
        """Whether it is a convolution, as opposed to a linear layer."""
        return self.node.op_type == "Conv"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight, as (outputs, inputs, ...)."""
        shape = tuple(_stored(self.weight).shape.numpy())
        return shape[::-1] if self._inputs_first else shape

    def weights(self) -> np.ndarray:
        """Return the weight in FP32 as (outputs, inputs, taps). Taps are kernel positions."""
        array = _stored(self.weight).numpy().astype(np.float32)
        return (array.T if self._inputs_first else array).reshape(*self.shape[:2], -1)

    def biases(self) -> np.ndarray:
        """Return the bias in FP32 as (outputs,), or zeros if the layer has none."""
        stored = _stored(self.bias).numpy() if self.bias else np.zeros(self.shape[0])
        return stored.astype(np.float32)

    @property
    def _inputs_first(self) -> bool:
        return not self.is_convolution and not self.node.attributes.get_int("transB")


@dataclass(frozen=True)
class Site:
    """An activation with the layers that read it. They go to 8 bits together or not at all."""

    source: ir.Value
    layers: list[Layer] = field(default_factory=list)

    @property
    def is_convolution(self) -> bool:
        """Whether its layers are convolutions. A site never mixes them with linear layers."""
        return self.layers[0].is_convolution


def _stored(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    return tensor


def _is_stored(value: ir.Value | None, *shape: int) -> bool:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return tensor is not None and (not shape or tensor.shape.numpy() == shape)


def split_doublings(graph: ir.Graph) -> None:
    """Turn each transposed upsampling into four convolutions, which do have 8-bit kernels."""
    for mark in [node for node in graph if node.op_type == "Doubling"]:
        source, weight, bias = (value for value in mark.inputs if value)
        if not _is_stored(weight):
            continue
        op, phases = NodeWriter(graph, before=mark), []
        kernel = _stored(weight).numpy().swapaxes(0, 1)
        for number, (rows, columns, pads) in enumerate(phase_convolutions()):
            part = kernel[:, :, rows][..., columns]
            stored = op.constant(part, part.dtype, f"{weight.name}{number}")
            phases.append(op("Conv", source, stored, bias, pads=pads))
        result = op("DepthToSpace", op("Concat", *phases, axis=1), blocksize=2)
        ir.convenience.replace_nodes_and_values(graph, mark, [mark], [], mark.outputs, [result])


def find_layers(graph: ir.Graph) -> list[Layer]:
    """Return every convolution and linear layer.

    Attention's own products have no weight, and are left out.
    """
    layers = []
    for node in graph:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.domain:
            continue
        source, weight, bias = (*node.inputs, None)[:3]
        if weight is None or _is_stored(source) or not _is_stored(weight):
            continue
        layer = Layer(node, weight, bias, node.outputs[0])
        if len(layer.shape) == (4 if layer.is_convolution else 2):
            layers.append(_with_bias(layer) if node.op_type == "MatMul" else layer)
    return layers


def _with_bias(layer: Layer) -> Layer:
    users = layer.result.consumers()
    if [user.op_type for user in users] == ["Add"] and not layer.result.is_graph_output():
        for other in users[0].inputs:
            if _is_stored(other, layer.shape[0]):
                return Layer(layer.node, layer.weight, other, users[0].outputs[0])
    return layer


def find_sites(layers: list[Layer], dtype: ir.DataType) -> list[Site]:
    """Group the quantisable layers by their input. `dtype` is that of the graph's networks."""
    sites: dict[tuple[ir.Value, bool], Site] = {}
    for layer in layers:
        source = layer.node.inputs[0]
        if source and _stored(layer.weight).dtype == dtype and _is_plain(layer, source):
            sites.setdefault((source, layer.is_convolution), Site(source)).layers.append(layer)
    return list(sites.values())


def _is_plain(layer: Layer, source: ir.Value) -> bool:
    attributes, shape = layer.node.attributes, source.shape
    resizes_picture = shape is not None and len(shape) == 4 and shape[1] == 3
    return (
        min(layer.shape[:2]) >= _NARROW
        and not resizes_picture
        and not layer.result.is_graph_output()
        and (layer.bias is None or _is_stored(layer.bias, layer.shape[0]))
        and attributes.get_int("group", 1) == 1
        and not attributes.get_int("transA")
        and attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
    )
