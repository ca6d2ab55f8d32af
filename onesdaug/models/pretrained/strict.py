"""Strict loading. The libraries fill an absent weight with random numbers, and only log that."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onesdaug.errors import InputError
from onesdaug.models.sources import ModelSource

_UNUSED = ("position_ids", "mask_token", "relative_position_index", "num_batches_tracked")
"""Tensors that checkpoints often hold, and that no inference reads from the file."""


@dataclass(frozen=True)
class LoadReport:
    """How the weights of a checkpoint differ from those of the network that its config builds."""

    missing: Collection[str]
    extra: Collection[str]
    mismatched: Collection[tuple[str, Sequence[int], Sequence[int]]] = ()
    """Each weight's name, its shape in the checkpoint and its shape in the network."""

    def excusing(self, names: Iterable[str]) -> LoadReport:
        """Return the report without some missing weights, which the caller will not use."""
        return replace(self, missing=set(self.missing) - set(names))

    def check(self, source: ModelSource, file: Path, *, allow_extra: bool = True) -> None:
        """Raise `InputError` if a weight is missing or has another shape."""
        extra = [name for name in self.extra if not name.endswith(_UNUSED)]
        if self.mismatched:
            name, stored, wanted = min(self.mismatched)
            cause = f"has {name} of shape {list(stored)}, where its config needs {list(wanted)}"
        elif self.missing:
            cause = f"lacks {len(self.missing)} weights, such as {min(self.missing)}"
            cause += f", and has {len(extra)} others, such as {min(extra)}" if extra else ""
        elif extra and not allow_extra:
            cause = f"has {len(extra)} weights that its config does not, such as {min(extra)}"
        else:
            return
        raise InputError(
            f"Cannot load the {source.role} {source.spec}: {source.name_of(file)} {cause}. Save "
            f"the whole model again with its own library, or give another --{source.role}."
        )

    def warn_of_unused(self, source: ModelSource, file: Path, network: nn.Module) -> None:
        """Warn of extra weights inside the network's own modules. A task's head is not inside."""
        own = tuple(f"{name}." for name, _ in network.named_children())
        if prefix := getattr(network, "base_model_prefix", None):
            own += tuple(f"{prefix}.{name}" for name in own)
        inside = [name for name in self.extra if name.startswith(own)]
        if unused := [name for name in inside if not name.endswith(_UNUSED)]:
            source.warn(
                f"In the {source.role} {source.spec}, {source.name_of(file)} has {len(unused)} "
                f"weights that its config leaves unused, such as {min(unused)}. Check that the "
                "config.json beside it is its own."
            )


def load_and_report(kind: Any, weights: Path, **options: Any) -> tuple[Any, LoadReport]:
    """Load a diffusers or transformers model in FP32, from `weights` and no other variant."""
    model, info = kind.from_pretrained(
        weights.parent,
        variant="fp16" if ".fp16." in weights.name else None,
        use_safetensors=".safetensors" in weights.name,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they come back in the report, by name.
        dtype=torch.float32,
        **options,
    )
    report = LoadReport(info["missing_keys"], info["unexpected_keys"], info["mismatched_keys"])
    return model.eval(), report


def load_strictly(kind: Any, source: ModelSource, weights: Path) -> Any:
    """Load a diffusers or transformers model in FP32, and refuse one that is not whole."""
    model, report = load_and_report(kind, weights)
    report.check(source, weights)
    report.warn_of_unused(source, weights, model)
    return model
