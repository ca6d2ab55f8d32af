"""ONNX operators in torch. Inputs arrive by position and attributes by name.

An attribute that a function does not name is refused, as is a value that it does not implement.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TYPES = {
    1: torch.float32,
    2: torch.uint8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
}
Ints = list[int]


@dataclass(frozen=True)
class Operator:
    """The torch function that implements one ONNX operator."""

    function: Callable[..., Any]
    plain: tuple[int, ...] = ()
    """The positions of the inputs that torch takes as numbers or lists. They must be constants."""


def _only(**given: tuple[object, object]) -> None:
    for name, (value, implemented) in given.items():
        if value != implemented:
            raise NotImplementedError(f"{name} = {value}")


def _product(function: Callable[..., Tensor], *tensors: Tensor | None, **options: Any) -> Tensor:
    """Call `function`. On the CPU, FP16 is summed in FP32 and rounded once, as on tensor cores.

    torch's own FP16 convolution is a hundred times slower on the CPU.
    """
    first = tensors[0]
    if first is None or first.dtype != torch.float16 or first.device.type != "cpu":
        return function(*tensors, **options)
    return function(*(t if t is None else t.float() for t in tensors), **options).half()


def _padded(x: Tensor, pads: Ints | None, value: float = 0.0) -> tuple[Tensor, Ints]:
    """Return the input and torch's padding. Uneven padding, which torch lacks, is applied here."""
    top, left, bottom, right = pads or [0] * 4
    if (top, left) == (bottom, right):
        return x, [top, left]
    return functional.pad(x, (left, right, top, bottom), value=value), [0, 0]


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | int = 1,
    group: int = 1,
    kernel_shape: object = None,
    pads: Ints | None = None,
    strides: Ints | int = 1,
) -> Tensor:
    _only(auto_pad=(auto_pad, "NOTSET"), rank=(x.ndim, 4))
    x, padding = _padded(x, pads)
    options = {"stride": strides, "padding": padding, "dilation": dilations, "groups": group}
    return _product(functional.conv2d, x, weight, bias, **options)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | int = 1,
    group: int = 1,
    kernel_shape: object = None,
    output_padding: Ints | int = 0,
    pads: Ints | None = None,
    strides: Ints | int = 1,
) -> Tensor:
    pads = pads or [0] * 4
    _only(auto_pad=(auto_pad, "NOTSET"), rank=(x.ndim, 4), pads=(pads[2:], pads[:2]))
    options = {"stride": strides, "padding": pads[:2], "dilation": dilations, "groups": group}
    return _product(
        functional.conv_transpose2d, x, weight, bias, output_padding=output_padding, **options
    )


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | int = 1,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | int = 1,
) -> Tensor:
    _only(auto_pad=(auto_pad, "NOTSET"), rank=(x.ndim, 4))
    x, padding = _padded(x, pads, -math.inf)
    return functional.max_pool2d(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | int = 1,
) -> Tensor:
    pads = pads or [0] * 4
    _only(auto_pad=(auto_pad, "NOTSET"), rank=(x.ndim, 4), pads=(pads[2:], pads[:2]))
    return functional.avg_pool2d(
        x, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad)
    )


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    _only(alpha=(alpha, 1), beta=(beta, 1))
    return _product(functional.linear, a.T if transA else a, b if transB else b.T, c)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute a `MatMul` and the `Add` after it as one linear layer."""
    return _product(functional.linear, x, weight.T, bias)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *, num_heads: int, scale: float
) -> Tensor:
    heads = [t.unflatten(2, (num_heads, -1)).transpose(1, 2) for t in (query, key, value)]
    mixed = _product(functional.scaled_dot_product_attention, *heads, scale=scale)
    return mixed.transpose(1, 2).flatten(2)


def _group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, epsilon: float, activation: int
) -> Tensor:
    """Compute ONNX Runtime's `GroupNorm`, which has channels last."""
    y = functional.group_norm(x.permute(0, 3, 1, 2), groups, weight, bias, epsilon)
    return (functional.silu(y) if activation else y).permute(0, 2, 3, 1)


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[1], weight, bias, epsilon)


def _layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    _only(training_mode=(training_mode, 0))
    return functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Tensor:
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _resize(
    x: Tensor,
    roi: object = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    _only(antialias=(antialias, 0), policy=(keep_aspect_ratio_policy, "stretch"), rank=(x.ndim, 4))
    size, factor = (sizes[2:], None) if sizes else (None, (scales or [])[2:])
    transform = coordinate_transformation_mode
    if mode == "nearest":
        _only(nearest=((transform, nearest_mode), ("asymmetric", "floor")))
        return functional.interpolate(x, size, factor)
    corners = transform == "align_corners"
    if not corners:
        _only(transform=(transform.removeprefix("pytorch_"), "half_pixel"))
    _only(cubic_coeff_a=(cubic_coeff_a, -0.75), exclude_outside=(exclude_outside, 0))
    return functional.interpolate(x, size, factor, f"bi{mode}", corners)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _only(mode=(mode, "CRD"))
    return functional.pixel_shuffle(x, blocksize)


def _pad(x: Tensor, pads: Ints, value: float | None = None, *, mode: str = "constant") -> Tensor:
    _only(mode=(mode, "constant"))
    ends = [pads[end + axis] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)]
    return functional.pad(x, ends, value=value)


def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    parts = [slice(None)] * x.ndim
    for index, axis in enumerate(axes or range(len(starts))):
        step = steps[index] if steps else 1
        _only(forwards=(step > 0, True))
        parts[axis] = slice(*slice(starts[index], ends[index], step).indices(x.shape[axis]))
    return x[tuple(parts)]


def _split(
    x: Tensor, sizes: Ints | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return x.split(sizes, axis) if sizes else x.chunk(num_outputs, axis)


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(a % (x.ndim + len(axes)) for a in axes):
        x = x.unsqueeze(axis)
    return x


def _gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    before: list[slice | Tensor] = [slice(None)] * (axis % x.ndim)
    return x[(*before, indices)]


def _filled(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape) if value is None else value.new_full(shape, value.item())


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _quick_gelu(x: Tensor, *, alpha: float) -> Tensor:
    _only(alpha=(alpha, 1))
    return functional.silu(x)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return function(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))

    return Operator(reduce, (1,))


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs, "Add": torch.add, "And": torch.logical_and, "Equal": torch.eq,
    "Erf": torch.erf, "Exp": torch.exp, "Floor": torch.floor, "Greater": torch.gt,
    "IsNaN": torch.isnan, "Less": torch.lt, "Log": torch.log, "Max": torch.maximum,
    "Min": torch.minimum, "Mul": torch.mul, "Neg": torch.neg, "Not": torch.logical_not,
    "Pow": torch.pow, "Reciprocal": torch.reciprocal, "Relu": torch.relu,
    "Sigmoid": torch.sigmoid, "Sqrt": torch.sqrt, "Sub": torch.sub, "Tanh": torch.tanh,
    "Where": torch.where, "Sin": torch.sin, "Cos": torch.cos,
}  # fmt: skip

OPERATORS = {name: Operator(function) for name, function in _ELEMENTWISE.items()} | {
    "AveragePool": Operator(_average_pool),
    "BatchNormalization": Operator(_batch_norm),
    "Cast": Operator(lambda x, *, to: x.to(TYPES[to])),
    "Clip": Operator(lambda x, low=None, high=None: x.clamp(low, high), (1, 2)),
    "Concat": Operator(lambda *parts, axis: torch.cat(parts, axis)),
    "ConstantOfShape": Operator(_filled, (0,)),
    "Conv": Operator(_conv),
    "ConvTranspose": Operator(_conv_transpose),
    "DepthToSpace": Operator(_depth_to_space),
    "Div": Operator(_divide),
    "Expand": Operator(lambda x, to: x.expand(torch.broadcast_shapes(x.shape, to)), (1,)),
    "Flatten": Operator(lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1)),
    "Gather": Operator(_gather),
    "Gelu": Operator(lambda x, *, approximate="none": functional.gelu(x, approximate=approximate)),
    "Gemm": Operator(_gemm),
    "GlobalAveragePool": Operator(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True)),
    "GridSample": Operator(_grid_sample),
    "HardSigmoid": Operator(lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1)),
    "HardSwish": Operator(functional.hardswish),
    "Identity": Operator(lambda x: x),
    "InstanceNormalization": Operator(_instance_norm),
    "LayerNormalization": Operator(_layer_norm),
    "LeakyRelu": Operator(lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha)),
    "MatMul": Operator(lambda a, b: _product(torch.matmul, a, b)),
    "MaxPool": Operator(_max_pool),
    "Mod": Operator(lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else a % b),
    "PRelu": Operator(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "Pad": Operator(_pad, (1, 2)),
    "Range": Operator(lambda *ends: torch.arange(*(e.item() for e in ends), dtype=ends[0].dtype)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": Operator(_reshape, (1,)),
    "Resize": Operator(_resize, (1, 2, 3)),
    "Slice": Operator(_slice, (1, 2, 3, 4)),
    "Softmax": Operator(lambda x, *, axis=-1: x.softmax(axis)),
    "Split": Operator(_split, (1,)),
    "Squeeze": Operator(lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(), (1,)),
    "Tile": Operator(torch.tile, (1,)),
    "Transpose": Operator(lambda x, *, perm: x.permute(perm)),
    "Unsqueeze": Operator(_unsqueeze, (1,)),
    "com.microsoft.FastGelu": Operator(lambda x: functional.gelu(x, approximate="tanh")),
    "com.microsoft.Gelu": Operator(functional.gelu),
    "com.microsoft.GroupNorm": Operator(_group_norm),
    "com.microsoft.MultiHeadAttention": Operator(_attention),
    "com.microsoft.QuickGelu": Operator(_quick_gelu),
}
