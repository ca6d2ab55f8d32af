"""Finding where FP16 would overflow, and converting the rest of a graph to FP16.

Running the FP16 graph would not find it: ONNX Runtime computes such a graph in FP32 on the CPU.
So the FP32 model is watched, operation by operation, while it runs on the sample images.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onesdaug.bundle.manifest import FP16_LIMIT
from onesdaug.export.from_torch.graphs import GraphModule
from onesdaug.export.store import WHOLE_GRAPH

_UNINITIALISED = (torch.empty, torch.empty_like, Tensor.new_empty)
"""Their results hold whatever was in memory, and are no activations."""


def _magnitude(values: object) -> float:
    """Return the largest finite absolute value among some tensors. Infinite ones are masks."""
    largest = 0.0
    for value in tree_leaves(values):
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            low, high = (end.item() for end in torch.aminmax(value))
            if not math.isfinite(high - low):
                low, high = (end.item() for end in torch.aminmax(value.nan_to_num(0, 0, 0)))
            largest = max(largest, -low, high)
    return largest


@dataclass
class _Call:
    name: str
    largest_input: float
    overflows: bool


class ActivationRanges(TorchFunctionMode):
    """A torch function mode that records the largest activation, and where FP16 would overflow."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = 0.0
        self._parts: set[str] = set()
        self._calls: list[_Call] = []

    @property
    def fp32_parts(self) -> tuple[str, ...]:
        """For each overflow, the smallest module around it whose inputs and outputs fit FP16."""
        if WHOLE_GRAPH in self._parts:
            return (WHOLE_GRAPH,)
        return tuple(sorted(p for p in self._parts if not _within(p, self._parts - {p})))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _UNINITIALISED:
            return result
        if self._calls and not (isinstance(result, Tensor) and _is_view_of_input(result, args)):
            self._saw(_magnitude(result))
            if func is functional.scaled_dot_product_attention:
                self._saw(_largest_score(*args, **kwargs))
        return result

    def _saw(self, magnitude: float) -> None:
        self.largest = max(self.largest, magnitude)
        self._calls[-1].overflows |= magnitude > FP16_LIMIT

    def enter(self, name: str, module: nn.Module, args: object, kwargs: object) -> None:
        """Start tracking a module's call, noting its largest input and weight (a pre-hook)."""
        with torch._C.DisableTorchFunction():
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            self._calls.append(
                _Call(name, _magnitude((args, kwargs)), _magnitude(own) > FP16_LIMIT)
            )

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        """End a module's call, and assign any overflow to it or to its caller (a forward hook)."""
        call = self._calls.pop()
        if not call.overflows:
            return
        if not self._calls:
            self._parts.add(WHOLE_GRAPH)
            return
        with torch._C.DisableTorchFunction():
            contained = max(call.largest_input, _magnitude(output)) <= FP16_LIMIT
        if contained:
            self._parts.add(call.name)
        else:
            self._calls[-1].overflows = True


def _is_view_of_input(result: Tensor, args: Any) -> bool:
    """Return whether `result` is a view of the first argument, and so holds no new values.

    An operation in place returns the input itself, which does not count as a view.
    """
    first = args[0] if args else None
    return (
        isinstance(first, Tensor)
        and result is not first
        and result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
    )


def _largest_score(query: Tensor, key: Tensor, *rest: object, **options: Any) -> float:
    """Return the largest magnitude of an attention score.

    The scores exist in the exported graph, though torch's fused kernel hides them.
    """
    scale = options.get("scale") or query.shape[-1] ** -0.5
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    pairs = zip(query.flatten(0, -3), key.flatten(0, -3), strict=True)
    return float(scale * max(_magnitude(q @ k.T) for q, k in pairs))


@contextmanager
def watch(graph: GraphModule) -> Iterator[ActivationRanges]:
    """Measure every call of the graph's networks inside the block, whoever makes it."""
    ranges = ActivationRanges()
    with ExitStack() as stack:
        for name, module in graph.named_modules():
            if name:
                enter = partial(ranges.enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(ranges.leave))
        with ranges:
            yield ranges


def overlook(module: nn.Module) -> None:
    """Hide a module's operations from `watch`, when the original runs it and the graph does not."""
    forward = module.forward

    def unwatched(*args: object) -> object:
        with torch._C.DisableTorchFunction():
            return forward(*args)

    module.forward = unwatched


def _within(name: str, parts: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)


def cast(graph: GraphModule, fp32_parts: tuple[str, ...]) -> None:
    """Convert the graph's networks to FP16 in place, and put casts around the `fp32_parts`.

    Those parts stay in FP32.
    """
    if WHOLE_GRAPH in fp32_parts:
        return
    graph.compute = torch.float16
    for name, module in graph.named_modules():
        if name in fp32_parts:
            module.register_forward_pre_hook(
                lambda _, args, kwargs: _cast((args, kwargs), torch.float32), with_kwargs=True
            )
            module.register_forward_hook(lambda _, args, output: _cast(output, torch.float16))
        elif name and not _within(name, fp32_parts):
            module._apply(partial(_cast, dtype=torch.float16), recurse=False)  # As `half` does.
