"""Counting floating-point operations, in the same way for our graphs and for the bench's peers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

T = TypeVar("T")


def count_tflop(call: Callable[..., T], *inputs: torch.Tensor) -> tuple[T, float]:
    """Return the call's results, with shapes but no values, and its TFLOP. Nothing is computed."""
    with (
        torch.no_grad(),
        FakeTensorMode(allow_non_fake_inputs=True) as fake,
        sdpa_kernel(SDPBackend.MATH),  # The counter does not know the CPU's fused kernel.
        FlopCounterMode(display=False) as counter,
    ):
        results = call(*map(fake.from_tensor, inputs))
    return results, counter.get_total_flops() / 1e12
