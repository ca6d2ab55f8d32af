"""Replacing each fusable operation by a placeholder node, while a graph is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onesdaug.export.lower_fused_ops import MARKS


def _mark(
    name: str, inputs: Sequence[Tensor], shape: Sequence[int] = (), **attributes: Any
) -> Tensor:
    dtype, shape = inputs[0].dtype, shape or inputs[0].shape
    return torch.onnx.ops.symbolic(
        f"{MARKS}::{name}", inputs, attributes, dtype=dtype, shape=shape, version=1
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
