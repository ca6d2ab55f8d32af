"""Giving a layer an 8-bit twin in Q/DQ form, which ONNX Runtime's quantiser makes.

The quantiser gets one layer at a time, so that no copy of a whole UNet is ever in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import QDQQuantizer
from onnxruntime.quantization.calibrate import TensorData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.export.quantize.calibration import ChannelRanges, Ranges, key_of_value
from onesdaug.export.quantize.layers import Layer, Site
from onesdaug.export.quantize.schemes import Scheme

OPSET = 19
"""The first opset whose Q/DQ takes FP16 and FP8. No operator of opset 18 changes meaning in it."""


def twin_name(result: str) -> str:
    """Return the name of the 8-bit twin's output, from that of the layer's own output."""
    return f"{result}.8bit"


def add_twins(graph: ir.Graph, site: Site, ranges: Ranges, scheme: Scheme) -> float:
    """Add a twin beside each layer of `site`. Nothing reads the twins yet.

    Returns the variance that they are expected to add, as a share of that of the layers' outputs.
    """
    source = ranges[key_of_value(site.source, site.layers[0])]
    results = [ranges[key_of_value(layer.result, layer)] for layer in site.layers]
    weights = [layer.weights() for layer in site.layers]
    smoothing = choose_smoothing(source, weights, scheme)
    twins = _Twins(site, scheme)
    factors = twins.smooth(source, smoothing.factors)
    for layer, weight, result in zip(site.layers, weights, results, strict=True):
        twins.add(layer, weight * factors[:, None], source.mean / factors, result)
    twins.insert(graph)
    return smoothing.noise / max(sum(float(one.variance.sum()) for one in results), 1e-30)


def _store_outputs_first(graph: ir.Graph, product: ir.Node) -> None:
    """Store a linear layer's integer weights transposed, and put a `Transpose` after them."""
    weight = product.inputs[1]
    assert weight is not None
    dequantise = weight.producer()
    assert dequantise is not None
    integers = dequantise.inputs[0]
    assert integers is not None
    assert integers.const_value is not None
    stored = np.ascontiguousarray(integers.const_value.numpy().T)
    integers.const_value = ir.tensor(stored, name=integers.name)
    integers.shape = weight.shape = ir.Shape(stored.shape)
    dequantise.attributes["axis"] = ir.AttrInt64("axis", 0)
    op = NodeWriter(graph, before=product)
    restored = op("Transpose", weight, perm=[1, 0], name=f"{weight.name}.transposed")
    product.replace_input_with(1, restored)


class _Twins:
    """A small model of one site's layers, with what the quantiser must know about it."""

    def __init__(self, site: Site, scheme: Scheme) -> None:
        self._site, self._scheme = site, scheme
        self._prefix = twin_name(str(site.layers[0].result.name))
        tensor = ir.convenience.get_const_tensor(site.layers[0].weight)
        assert tensor is not None
        self._dtype = tensor.dtype
        self._input = self._smoothed = ir.val(f"{self._prefix}.input", self._dtype)
        self._graph = ir.Graph([self._input], [], nodes=[], opset_imports={"": OPSET})
        self._op = NodeWriter(self._graph, self._dtype.numpy())
        self._ranges: dict[str, TensorData] = {}
        self._overrides: dict[str, list[dict[str, Any]]] = {}
        self._products: list[str] = []

    def smooth(self, source: ChannelRanges, factors: np.ndarray | None) -> np.ndarray:
        """Divide the input by `factors`, and return them as they are after rounding."""
        used = np.ones(len(source.mean), np.float32)
        if factors is not None:
            inverse = (1 / factors).astype(self._dtype.numpy())
            self._smoothed = self._scaled(self._input, inverse, f"{self._prefix}.smoothed")
            used /= inverse
        self._set_range(self._smoothed, (source.lowest / used).min(), (source.highest / used).max())
        return used

    def add(
        self, layer: Layer, weight: np.ndarray, mean: np.ndarray, result: ChannelRanges
    ) -> None:
        """Add a layer's twin. `weight` and the input's `mean` are those after smoothing."""
        name, bias = twin_name(str(layer.result.name)), layer.biases()
        requantised = layer.is_convolution and self._scheme.requantises
        if requantised:  # The output gets one range, so its channels are evened out first.
            peaks = with_floor(result.largest)
            gains = np.sqrt(peaks / peaks.max()).astype(np.float32)
            weight, bias = weight / gains[:, None, None], bias / gains
        weight = weight.astype(self._dtype.numpy(), copy=False)
        scales = self._scale(np.abs(weight).max((1, 2)), self._scheme.largest_weight)
        # Rounding the weights shifts the mean of each output, and the bias takes that back.
        bias += (weight - self._rounded(weight, scales)).sum(2) @ mean.astype(np.float32)

        stored = weight.reshape(layer.shape) if layer.is_convolution else weight[..., 0].T
        op = self._op
        inputs = self._smoothed, op.constant(stored, name=f"{name}.weight")
        axis, zero = 0 if layer.is_convolution else 1, np.zeros((), self._weight_type)
        self._overrides[f"{name}.weight"] = [
            {"axis": axis, "scale": scale, "zero_point": zero} for scale in scales
        ]
        self._products.append(
            f"{name}.product" if requantised or not layer.is_convolution else name
        )
        offsets = op.constant(bias, name=f"{name}.bias")
        if layer.is_convolution:
            value = op("Conv", *inputs, offsets, name=self._products[-1], **layer.node.attributes)
        else:
            value = op("Add", op("MatMul", *inputs, name=self._products[-1]), offsets, name=name)
        if requantised:
            rectified = all(user.op_type == "Relu" for user in layer.result.consumers())
            lowest = 0 if rectified else (result.lowest / gains).min()
            self._set_range(value, lowest, (result.highest / gains).max())
            value = self._scaled(value, gains, name)
        self._graph.outputs.append(value)

    def insert(self, graph: ir.Graph) -> None:
        """Quantise the model, and move its nodes into `graph` on the site's activation."""
        quantised = ir.from_proto(self._quantised()).graph
        quantised.sort()
        if self._scheme.outputs_first:
            for product in [node for node in quantised if node.op_type == "MatMul"]:
                _store_outputs_first(quantised, product)
        quantised.inputs[0].replace_all_uses_with(self._site.source)
        nodes, constants = list(quantised), list(quantised.initializers.values())
        quantised.outputs.clear()
        quantised.initializers.clear()
        quantised.remove(nodes)
        for constant in constants:
            # As it is, each would keep the quantiser's whole model, with its FP32 weights, alive.
            assert constant.const_value is not None
            constant.const_value = ir.tensor(
                constant.const_value.numpy().copy(), name=constant.name
            )
            graph.register_initializer(constant)
        graph.insert_before(self._site.layers[0].node, nodes)

    def _quantised(self) -> Any:
        for node in self._graph:
            node.outputs[0].dtype = self._dtype
        model, scheme = ir.to_proto(ir.Model(self._graph, ir_version=10)), self._scheme
        add_infer_metadata(model)  # Every value has its type, so nothing need be inferred.
        return QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=False,
            weight_qType=scheme.weights,
            activation_qType=scheme.activations,
            tensors_range=self._ranges,
            nodes_to_quantize=self._products,
            nodes_to_exclude=[],
            op_types_to_quantize=["Conv", "MatMul"],
            extra_options={
                "AddQDQPairToWeight": scheme.for_gpu,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": [
                    "MatMul",
                    *["Conv"] * (not scheme.requantises),
                ],
                "TensorQuantOverrides": self._overrides,
            },
        ).quantize_model()

    @property
    def _weight_type(self) -> np.dtype:
        return ir.DataType(self._scheme.weights.tensor_type).numpy()

    def _scale(self, peaks: np.ndarray, largest: int) -> np.ndarray:
        """Return scales that map `peaks` to at most `largest`, even once the scales are rounded."""
        dtype = self._dtype.numpy()
        exact = np.maximum(peaks.astype(np.float64) / largest, 1e-20)
        return np.nextafter(exact.astype(dtype), dtype.type(np.inf))

    def _rounded(self, weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
        steps = scales.astype(np.float32)[:, None, None]
        if self._scheme.precision == "fp8":
            return (weight / steps).astype(self._weight_type).astype(np.float32) * steps
        return np.rint(weight / steps) * steps

    def _set_range(self, value: ir.Value, lowest: float, highest: float) -> None:
        ends = np.array([lowest, highest], self._dtype.numpy())
        self._ranges[str(value.name)] = TensorData(lowest=ends[0], highest=ends[1])
        if self._scheme.symmetric:  # The quantiser's own FP8 scale would clip at 4.5 deviations.
            scale = self._scale(np.abs(ends).max(keepdims=True), self._scheme.largest_weight)
            zero = np.zeros((), self._weight_type)
            self._overrides[str(value.name)] = [{"scale": scale, "zero_point": zero}]

    def _scaled(self, value: ir.Value, by_channel: np.ndarray, name: str) -> ir.Value:
        shaped = by_channel[:, None, None] if self._site.is_convolution else by_channel
        return self._op("Mul", value, self._op.constant(shaped, name=f"{name}.factors"), name=name)


_STRENGTHS = (0.3, 0.5, 0.7, 0.85)
_WORTHWHILE = 0.8
"""The share of the error that smoothing must get below, as it costs a pass over the activation."""


@dataclass(frozen=True)
class Smoothing:
    """The SmoothQuant factors chosen for an activation, and the expected rounding noise."""

    factors: np.ndarray | None
    """A divisor for each input channel, or None if the layer is better left as it is."""
    noise: float
    """The variance that rounding is expected to add to a row, summed over the output channels."""


def choose_smoothing(
    source: ChannelRanges, weights: Sequence[np.ndarray], scheme: Scheme
) -> Smoothing:
    """Return the smoothing with the least expected rounding noise, or none if it gains too little.

    SmoothQuant (Xiao et al., 2023) divides each input channel by a factor and multiplies its
    weights by it. The product is the same, and one range then suits all channels.

    `weights` are (outputs, inputs, taps), for each layer that reads the activation.
    """
    peaks = np.concatenate([np.abs(one).max(2) for one in weights])
    energy = sum(np.einsum("oit,oit->i", one, one) for one in weights)
    if scheme.precision == "fp8":  # Its error is relative to each value, so no scaling changes it.
        return Smoothing(None, float(energy @ (source.variance + source.mean**2)) * 2**-10)
    taps = max(one.shape[2] for one in weights)

    def noise(factors: np.ndarray) -> float:
        lowest = min(0, (source.lowest / factors).min())
        highest = max(0, (source.highest / factors).max())
        step = (2 * max(-lowest, highest) if scheme.symmetric else highest - lowest) / 255
        weight_steps = (peaks * factors.astype(np.float32)).max(1) / scheme.largest_weight
        of_activation = step**2 * (factors**2 @ energy)
        # The mean's share of the weights' error goes into the bias, so only the variance counts.
        of_weights = (weight_steps @ weight_steps) * (source.variance / factors**2).sum() * taps
        return float(of_activation + of_weights) / 12

    plain = Smoothing(None, noise(np.ones(len(source.mean))))
    options = (Smoothing(f, noise(f)) for f in _candidates(source.largest, peaks.max(0)))
    best = min(options, key=lambda option: option.noise)
    return best if best.noise < _WORTHWHILE * plain.noise else plain


def _candidates(activations: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    activations, weights = with_floor(activations), with_floor(weights)
    for strength in _STRENGTHS:
        for factors in (activations**strength / weights ** (1 - strength), activations**strength):
            yield factors / np.median(factors)  # Values keep their usual size, which FP16 needs.


def with_floor(peaks: np.ndarray) -> np.ndarray:
    """Raise the smallest channel peaks to a floor.

    A channel that was nearly silent on the samples may not be later, and so needs room.
    """
    return np.maximum(peaks, max(peaks.max() * 1e-3, float(np.median(peaks)) * 0.1, 1e-12))
