"""The ONNX graph of a tower, in the marked form that `export.lower_fused_ops` finishes.

It saves work that a traced graph would do. The three projections of attention are one product,
every constant factor is folded into a weight, and only the token that is read leaves the last
attention. SigLIP's pooling query is a constant, so its keys and values are never computed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onesdaug.bundle.manifest import HEALTH
from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.export.forms import OPSET
from onesdaug.export.from_weights.reference import Channels
from onesdaug.export.lower_fused_ops import MARKS
from onesdaug.models.encoders.from_weights import (
    Block,
    LayerWeights,
    Mlp,
    PlainEncoder,
    Pooling,
    SiglipText,
    Stored,
    Transformer,
)

_GELU_LOWEST = -0.17
_GELU_ZERO = 32
"""The byte that stands for 0 after a GELU. Most values are near 0, so it must be exact."""


@dataclass(frozen=True)
class RoundedLayer:
    """A linear layer on an input that is first multiplied by `gain` and moved by `shift`."""

    gain: np.ndarray
    shift: np.ndarray
    zero: int
    """The byte that stands for 0. A token's peak becomes 255."""
    least_peak: float
    """The least that a token's peak is taken to be, so that its lowest value fits too."""
    integers: np.ndarray
    """(outputs, inputs)."""
    steps: np.ndarray
    bias: np.ndarray


def round_layer(
    weight: np.ndarray, bias: np.ndarray, seen: Channels, *, after_gelu: bool
) -> RoundedLayer:
    """Quantise a weight of (outputs, inputs), given the statistics of the layer's input.

    The graph scales each token as it runs, so no range is stored and no image can be clipped. The
    samples only balance the channels against the weights (SmoothQuant, Xiao et al., 2023) and
    correct the bias, for which any photos will do.
    """
    centre = np.zeros_like(seen.mean) if after_gelu else seen.mean
    peaks = _with_floor(np.maximum(seen.highest - centre, centre - seen.lowest), 0.3)
    strengths = _with_floor(np.sqrt((weight**2).mean(0)), 0.05)
    if after_gelu:  # A channel that the samples left silent may be loud on other images.
        gain = np.sqrt(strengths) / _with_floor(peaks, 1) ** 0.3
        gain = np.minimum(gain / np.median(gain), 1.5)
    else:
        gain = np.sqrt(strengths / peaks)
    scaled = weight / gain
    steps = _steps(scaled)
    integers = np.rint(scaled / steps[:, None])
    # Rounding the weights moves the mean of each output, and the bias takes that back.
    bias = bias + weight @ seen.mean - steps * (integers @ ((seen.mean - centre) * gain))
    zero = _GELU_ZERO if after_gelu else 128
    least = -_GELU_LOWEST * float(gain.max()) * (255 - zero) / zero if after_gelu else 1e-6
    return RoundedLayer(gain, -centre * gain, zero, least, integers.astype(np.int8), steps, bias)


def _steps(weight: np.ndarray) -> np.ndarray:
    """Return the smallest step for each output's weights at which no x86 processor saturates.

    Without VNNI, the products of inputs 2k and 2k + 1 are added in 16 bits. Those inputs reach 255,
    so the two weights may add up to 128, and each is rounded by up to a half.
    """
    pairs = np.add.reduceat(weight, np.arange(0, weight.shape[1], 2), 1)
    peaks = np.maximum(np.abs(weight).max(1), np.abs(pairs).max(1))
    return np.maximum(peaks / 127, 1e-20)


def _with_floor(values: np.ndarray, share_of_median: float) -> np.ndarray:
    return np.maximum(values, max(share_of_median * float(np.median(values)), 1e-12))


@dataclass(frozen=True)
class Int8:
    """What a graph in INT8 needs."""

    seen: Mapping[LayerWeights, Channels]
    outputs_first: bool
    """Whether a weight is stored as (outputs, inputs)."""


class TowerGraph:
    """Builds the graph of one tower, and counts its work."""

    def __init__(self, transformer: Transformer, dtype: type, int8: Int8 | None = None) -> None:
        self._transformer, self._dtype, self._int8 = transformer, np.dtype(dtype), int8
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, MARKS: 1}, name="tower")
        self._op = NodeWriter(self._graph, dtype, initializers=True)
        self._tokens = 0
        """The number of tokens that the next layer works on."""
        self.linear_flop = self.int8_flop = self.attention_flop = 0

    def images(self, encoder: PlainEncoder) -> ir.Model:
        """Return the graph from `image`, bytes of (batch, side, side, 3), to `features`."""
        tower, pixels, op = encoder.tower, encoder.pixels, self._op
        side, patch = pixels.preprocessing.crop, tower.patch
        count = side // patch
        x = op("Cast", self._input("image", ir.DataType.UINT8, side, side, 3), to=ir.DataType.FLOAT)
        if side % patch:
            x = op("Slice", x, [0, 0], [count * patch] * 2, [1, 2])
        # Whole rows of a patch, since a runtime is slow on an innermost axis of three.
        mean, std = (255 * np.tile(one, patch) for one in (pixels.mean, pixels.std))
        x = self._reshape(x, 0, count, patch, count, 3 * patch)
        x = op("Sub", x, self._op.constant(mean, np.float32))
        x = op("Div", x, self._op.constant(std, np.float32))
        x = self._reshape(op("Transpose", self._cast(x), perm=[0, 1, 3, 2, 4]), 0, count**2, -1)
        self._tokens, weight = count**2, tower.patches.weight().transpose(0, 2, 3, 1)
        x = self._product(
            x, tower.patches.name, weight.reshape(len(weight), -1), tower.patches.bias()
        )
        positions = tower.positions(side)
        if tower.class_token:
            x, self._tokens = op("Pad", x, [0, 1, 0, 0, 0, 0]), count**2 + 1
            positions[0] += tower.class_token().ravel()
        x = self._blocks(op("Add", x, positions), None if tower.pooling else 0)
        return self._finished(self._pooled(tower.pooling, x) if tower.pooling else x)

    def sentences(self, tower: SiglipText) -> ir.Model:
        """Return the graph from `tokens`, numbers of (batch, length), to `features`."""
        tokens, self._tokens = self._input("tokens", ir.DataType.INT32, tower.length), tower.length
        x = self._op("Add", self._looked_up(tower.vocabulary(), tokens), tower.positions())
        return self._finished(self._linear(self._blocks(x, tower.length - 1), [tower.projection]))

    def _looked_up(self, table: np.ndarray, rows: ir.Value) -> ir.Value:
        """Return some rows of a table. In INT8, each row is stored with a step of its own."""
        op = self._op
        if not self._int8:
            return op("Gather", table, rows, axis=0)
        steps = np.maximum(np.abs(table).max(1, keepdims=True) / 127, 1e-20)
        integers = op("Gather", op.constant(np.rint(table / steps), np.int8), rows, axis=0)
        return op(
            "Mul", op("Cast", integers, to=ir.DataType.FLOAT), op("Gather", steps, rows, axis=0)
        )

    def _blocks(self, x: ir.Value, read: int | None) -> ir.Value:
        """Add every block and the last normalisation. `read` is the only token that is needed."""
        blocks, norm = self._transformer.blocks, self._transformer.norm
        for block in blocks:
            x = self._self_attention(block, x, read if block is blocks[-1] else None)
            x = self._mlp(block.mlp, x)
        return self._norm(x, norm.weight(), norm.bias())

    def _self_attention(self, block: Block, x: ir.Value, read: int | None) -> ir.Value:
        heads, width, keys = self._transformer.heads, self._transformer.width, self._tokens
        projected = self._linear(x, [block.query, block.key, block.value], norm=block.norm)
        parts = list(self._op.node("Split", projected, [width] * 3, axis=2, num_outputs=3).outputs)
        if read is not None:
            x, parts[0] = (self._op("Gather", v, [read], axis=1) for v in (x, parts[0]))
            self._tokens = 1
        parts = [self._reshape(one, 0, 0, heads, width // heads) for one in parts]
        mixed = self._mark("Attention", parts, heads, width // heads, scale=(heads / width) ** 0.5)
        self.attention_flop += 4 * self._tokens * keys * width
        mixed = self._reshape(mixed, 0, 0, width)
        return self._op("Add", x, self._linear(mixed, [block.out], gain=block.gain))

    def _mlp(self, mlp: Mlp, x: ir.Value) -> ir.Value:
        # The two GELUs differ by 0.0005, far under INT8's step, and the one by tanh is quicker.
        kind = "TanhGelu" if self._transformer.tanh_gelu or self._int8 else "Gelu"
        hidden = self._mark(kind, [self._linear(x, [mlp.up], norm=mlp.norm)], len(mlp.up.bias()))
        return self._op("Add", x, self._linear(hidden, [mlp.down], gain=mlp.gain, after_gelu=True))

    def _pooled(self, head: Pooling, x: ir.Value) -> ir.Value:
        op, heads, width = self._op, self._transformer.heads, self._transformer.width
        query, key, value = head.projections.weight().reshape(3, heads, -1, width)
        biases = head.projections.bias().reshape(3, heads, -1)
        probe = (query @ head.probe().ravel() + biases[0]) * (heads / width) ** 0.5
        scores = op("MatMul", x, np.einsum("hd,hdc->ch", probe, key))
        # With the transpose before the softmax, TensorRT needs 18 times the working memory.
        shares = op("Transpose", op("Softmax", scores, axis=1), perm=[0, 2, 1])
        means = self._reshape(op("MatMul", shares, x), 0, heads, 1, width)
        mixed = self._reshape(op("MatMul", means, value.swapaxes(1, 2)), 0, 1, width)
        self._tokens = 1
        x = self._linear(op("Add", mixed, biases[2].ravel()), [head.out])
        return self._mlp(head.mlp, x)

    def _linear(
        self,
        x: ir.Value,
        layers: Sequence[LayerWeights],
        *,
        norm: LayerWeights | None = None,
        gain: Stored | None = None,
        after_gelu: bool = False,
    ) -> ir.Value:
        """Add the layers as one product, after any normalisation and before any gain."""
        name = layers[0].name
        weight = np.concatenate([one.weight() for one in layers])
        bias = np.concatenate([one.bias() for one in layers])
        if gain:
            weight, bias = weight * gain()[:, None], bias * gain()
        # In INT8, the first MLP's first layer nearly doubles the error on plain backgrounds.
        is_first = layers[0] is self._transformer.blocks[0].mlp.up
        if not self._int8 or is_first or self._tokens == 1:
            x = self._norm(x, norm.weight(), norm.bias()) if norm else x
            return self._product(x, name, weight, bias)
        if norm:
            weight, bias = weight * norm.weight(), bias + weight @ norm.bias()
        layer = round_layer(weight, bias, self._int8.seen[norm or layers[0]], after_gelu=after_gelu)
        if norm:
            x = self._norm(x, layer.gain, layer.shift)
        else:
            x = self._op("Mul", x, layer.gain)
            x = x if after_gelu else self._op("Add", x, layer.shift)
        return self._int8_product(x, name, layer, after_gelu=after_gelu)

    def _product(self, x: ir.Value, name: str, weight: np.ndarray, bias: np.ndarray) -> ir.Value:
        self.linear_flop += 2 * self._tokens * weight.size
        x = self._op("MatMul", x, self._op.constant(weight.T, name=f"{name}.weight"))
        return self._op("Add", x, self._op.constant(bias, name=f"{name}.bias"))

    def _int8_product(
        self, x: ir.Value, name: str, layer: RoundedLayer, *, after_gelu: bool
    ) -> ir.Value:
        """Divide each token by its peak, multiply in INT8, and multiply by the peak again."""
        assert self._int8 is not None
        op, constant, flop = self._op, self._op.constant, 2 * self._tokens * layer.integers.size
        self.linear_flop, self.int8_flop = self.linear_flop + flop, self.int8_flop + flop
        peaks = op("ReduceMax", x if after_gelu else op("Abs", x), [-1])
        peaks = op("Max", peaks, layer.least_peak)
        coding = constant(1 / (255 - layer.zero)), constant(layer.zero, np.uint8)
        x = op("DequantizeLinear", op("QuantizeLinear", op("Div", x, peaks), *coding), *coding)
        first = self._int8.outputs_first
        stored = constant(layer.integers if first else layer.integers.T, np.int8, f"{name}.weight")
        steps = constant(layer.steps), constant(np.zeros(len(layer.steps)), np.int8)
        weight = op("DequantizeLinear", stored, *steps, axis=0 if first else 1)
        x = op("MatMul", x, op("Transpose", weight, perm=[1, 0]) if first else weight)
        return op("Add", op("Mul", x, peaks), layer.bias)

    def _norm(self, x: ir.Value, *affine: np.ndarray) -> ir.Value:
        epsilon = float(self._transformer.epsilon)
        return self._op("LayerNormalization", x, *affine, epsilon=epsilon)

    def _finished(self, x: ir.Value) -> ir.Model:
        features = self._reshape(self._cast(x, ir.DataType.FLOAT), 0, -1)
        self._op.output(features, "features", ["batch", "width"])
        self._op.output(self._op("ReduceMean", features, [1], keepdims=0), HEALTH, ["batch"])
        return ir.Model(self._graph, ir_version=10, producer_name="onesdaug")

    def _input(self, name: str, dtype: ir.DataType, *shape: int) -> ir.Value:
        self._graph.inputs.append(ir.val(name, dtype, ["batch", *shape]))
        return self._graph.inputs[-1]

    def _mark(self, kind: str, inputs: list[ir.Value], *shape: int, **attributes: Any) -> ir.Value:
        result = self._op(kind, *inputs, domain=MARKS, **attributes)
        result.dtype = ir.DataType.from_numpy(self._dtype)
        result.shape = ir.Shape(["batch", self._tokens, *shape])
        return result

    def _cast(self, x: ir.Value, to: ir.DataType | None = None) -> ir.Value:
        if self._dtype == np.float32:
            return x
        return self._op("Cast", x, to=to or ir.DataType.from_numpy(self._dtype))

    def _reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._op("Reshape", x, list(shape))
