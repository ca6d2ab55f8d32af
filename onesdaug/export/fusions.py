"""Operations that runtimes have fused kernels for, and how each runtime wants them spelt.

While a graph is traced, each becomes one node, a mark. The marks are then spelt out three times:

- The standard form uses plain ONNX operators, in the patterns that TensorRT fuses.
- The `cpu` and `gpu` forms use ONNX Runtime's own operators. Its `GroupNorm` exists only on CUDA.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onesdaug.bundle.manifest import Form

_MARKS = "onesdaug"
_ORT = "com.microsoft"
_SWAP = [0, 2, 1, 3]


def _mark(
    name: str, inputs: Sequence[Tensor], shape: Sequence[int] = (), **attributes: Any
) -> Tensor:
    dtype, shape = inputs[0].dtype, shape or inputs[0].shape
    return torch.onnx.ops.symbolic(
        f"{_MARKS}::{name}", inputs, attributes, dtype=dtype, shape=shape, version=1
    )


def _mark_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if attn_mask is not None or dropout_p or is_causal or query.ndim != 4:
        return None
    if any(t.shape[1::2] != query.shape[1::2] for t in (key, value)):
        return None
    # Tokens before heads, as the projections give them, so that the transposes cancel.
    inputs = [t.transpose(1, 2) for t in (query, key, value)]
    return _mark("Attention", inputs, scale=scale or query.shape[-1] ** -0.5).transpose(1, 2)


def _mark_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if weight is None or bias is None:
        return None
    return _mark("GroupNorm", [input, weight, bias], groups=num_groups, epsilon=eps)


def _mark_doubling(
    input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor | None:
    """Mark the transposed convolution of `rewrites.TransposedUpsample`, and no other."""
    if bias is None or (weight.shape[2:], geometry) != (
        (4, 4),
        ((2, 2), (1, 1), (0, 0), 1, (1, 1)),
    ):
        return None
    batch, _, height, width = input.shape
    return _mark("Doubling", [input, weight, bias], (batch, len(bias), 2 * height, 2 * width))


_MARKERS: dict[object, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: _mark_attention,
    functional.conv_transpose2d: _mark_doubling,
    functional.group_norm: _mark_group_norm,
    functional.silu: lambda input, inplace=False: None if inplace else _mark("Silu", [input]),
    functional.gelu: lambda input, approximate="none": (
        _mark("Gelu", [input]) if approximate == "none" else None
    ),
}


class MaskWatch(TorchFunctionMode):
    """A torch function mode that records whether any attention gets a mask in a real run."""

    masked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self.masked |= (args[3] if len(args) > 3 else kwargs.get("attn_mask")) is not None
            self.masked |= bool(kwargs.get("is_causal"))
        return func(*args, **kwargs)


class Marking(TorchFunctionMode):
    """A torch function mode that replaces each fusable operation by a mark.

    It is only for tracing, since a mark computes nothing.

    While it is traced, transformers gives attention a mask that hides nothing, and no runtime
    fuses that. So masks are dropped unless the model was `masked` when it really ran.
    """

    def __init__(self, *, masked: bool) -> None:
        super().__init__()
        self._masked = masked

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and not self._masked:
            kwargs = {name: value for name, value in kwargs.items() if name != "attn_mask"}
        marked = _MARKERS[func](*args, **kwargs) if func in _MARKERS else None
        return func(*args, **kwargs) if marked is None else marked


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


class _Spelling:
    """The nodes that replace one mark."""

    def __init__(self, mark: ir.Node, form: Form | None) -> None:
        self.tape = ir.tape.Tape()
        self.form = form
        self.inputs = [value for value in mark.inputs if value is not None]
        self.attributes = {name: attribute.value for name, attribute in mark.attributes.items()}
        self.last = mark
        """The last node that is replaced."""
        result = mark.outputs[0]
        assert result.dtype is not None
        assert result.shape is not None
        self.dtype, self.shape = result.dtype.numpy(), list(result.shape)

    def op(self, name: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        """Add a node, and return its output."""
        return self.tape.op(name, inputs, attributes, domain=domain)

    def constant(self, value: object, dtype: Any = None) -> ir.Value:
        """Add a constant, of the mark's type unless `dtype` is given."""
        return self.op("Constant", value=ir.tensor(np.array(value, dtype or self.dtype)))

    def reshape(self, value: ir.Value, *shape: object) -> ir.Value:
        """Add a `Reshape`. A 0 in `shape` keeps the length of that axis."""
        return self.op("Reshape", value, self.constant(shape, np.int64))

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
        scores = self.op("MatMul", self.op("Mul", query, self.constant(scale)), key)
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
            silu = [(user.domain, user.op_type) for user in users] == [(_MARKS, "Silu")]
            self.last = users[0] if silu else self.last
            normalised = self.op(
                "GroupNorm",
                self.op("Transpose", x, perm=[0, 2, 3, 1]),
                *(self.op("Cast", part, to=int(ir.DataType.FLOAT)) for part in (weight, bias)),
                domain=_ORT,
                activation=int(silu),
                **self.attributes,
            )
            return self.op("Transpose", normalised, perm=[0, 3, 1, 2])
        plain = self.constant([1] * groups), self.constant([0] * groups)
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
            kernel = self.op("Gather", weight, self.constant(rows, np.int64), axis=2)
            kernel = self.op("Gather", kernel, self.constant(columns, np.int64), axis=3)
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
        erf = self.op("Erf", self.op("Div", x, self.constant(2**0.5)))
        share = self.op("Mul", self.constant(0.5), self.op("Add", erf, self.constant(1)))
        return self.op("Mul", x, share)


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


_SPELLERS = {
    "Doubling": _Spelling.doubling,
    "Attention": _Spelling.attention,
    "GroupNorm": _Spelling.group_norm,
    "Silu": _Spelling.silu,
    "Gelu": _Spelling.gelu,
}


def spell_out(model: ir.Model, form: Form | None) -> None:
    """Replace every mark by the operators of `form`, in place. None means standard ONNX."""
    graph = model.graph
    for mark in graph:
        if mark.domain == _MARKS:
            spelling = _Spelling(mark, form)
            result = _SPELLERS[mark.op_type](spelling)
            replaced = list(dict.fromkeys([mark, spelling.last]))
            ir.convenience.replace_nodes_and_values(
                graph, mark, replaced, spelling.tape.nodes, spelling.last.outputs, [result]
            )
    RemoveUnusedNodesPass()(model)
    model.opset_imports.pop(_MARKS, None)
    if form:
        model.opset_imports[_ORT] = 1
