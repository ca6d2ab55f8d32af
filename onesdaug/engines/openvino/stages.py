"""Cutting a graph so that the warp, the latents and the scheduler's update stay in FP32.

OpenVINO takes one precision for a whole compiled model, and its marks for single operations are
private and change between releases. So the arithmetic before and after the network is compiled
apart from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from onesdaug.engines.openvino import ov

_PRODUCTS = frozenset({"Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul"})
_WARP, _NETWORK, _UPDATE = range(3)


@dataclass(frozen=True)
class Stage:
    """A part of a graph that is compiled on its own, so that it can have its own precision."""

    model: Any
    is_network: bool
    inputs: list[str]
    outputs: list[str]
    """Tensor names, in the order of the model's ports. They join the stages to each other."""


def whole(model: Any) -> list[Stage]:
    """Return the uncut graph as a single stage."""
    return [Stage(model, True, _names(model.inputs), _names(model.outputs))]


def cut(model: Any) -> list[Stage]:
    """Split a graph into the warp (if any), the network, and what follows its last product.

    `model` must have static shapes, and cannot be used afterwards.
    """
    _fold_shapes(model)
    stage_of = _assign(model.get_ordered_ops())
    # For each stage, its parameters and the values that it gives, by tensor name.
    takes: list[dict[str, Any]] = [{}, {}, {}]
    gives: list[dict[str, Any]] = [{}, {}, {}]
    for result, name in zip(model.get_results(), _names(model.outputs), strict=True):
        gives[_UPDATE][name] = result.input_value(0)
    for node in model.get_ordered_ops():
        if (stage := stage_of.get(node.get_name())) is None:
            continue
        for port in node.inputs():
            value = port.get_source_output()
            source = value.get_node()
            if source.get_type_name() == "Parameter":
                name = value.get_any_name()
            elif (origin := stage_of.get(source.get_name(), stage)) != stage:
                name = f"{source.get_name()}:{value.get_index()}"
                gives[origin][name] = value
            else:
                continue
            if name not in takes[stage]:
                takes[stage][name] = ov.op.Parameter(
                    value.get_element_type(), value.get_partial_shape()
                )
            port.replace_source_output(takes[stage][name].output(0))
    return [
        Stage(ov.Model([*given.values()], [*taken.values()]), n == _NETWORK, [*taken], [*given])
        for n, (taken, given) in enumerate(zip(takes, gives, strict=True))
        if given
    ]


def _names(ports: list[Any]) -> list[str]:
    """Return the ports' ONNX names, which the reader keeps on the parameters and results."""
    return [port.get_node().get_friendly_name().partition("/")[0] for port in ports]


def _fold_shapes(model: Any) -> None:
    """Make each `ShapeOf` a constant, or a stage would be passed a tensor just for its shape."""
    for node in model.get_ordered_ops():
        if node.get_type_name() == "ShapeOf":
            shape = np.array(node.get_input_shape(0), node.get_element_type().to_dtype())
            node.output(0).replace(ov.op.Constant(shape).output(0))


def _assign(nodes: list[Any]) -> dict[str, int]:
    """Return the stage of each operation that depends on an input.

    Constants get no stage: they belong to whichever stage uses them.
    """
    sources = {n.get_name(): [v.get_node().get_name() for v in n.input_values()] for n in nodes}
    kinds = {node.get_name(): node.get_type_name() for node in nodes}
    stage_of = dict.fromkeys(kinds, _UPDATE)
    for name in reversed(kinds):
        if kinds[name] == "GridSample":
            stage_of[name] = _WARP
        elif kinds[name] in _PRODUCTS:
            stage_of[name] = min(stage_of[name], _NETWORK)
        for source in sources[name]:
            stage_of[source] = min(stage_of[source], stage_of[name])
    varying: set[str] = set()
    for name, kind in kinds.items():
        if kind == "Parameter" or not varying.isdisjoint(sources[name]):
            varying.add(name)
    return {n: stage_of[n] for n in varying if kinds[n] not in ("Parameter", "Result")}
