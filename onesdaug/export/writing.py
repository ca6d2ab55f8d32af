"""Writing one graph's files from its trial: measured, narrowed and traced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onesdaug.bundle import Form
from onesdaug.errors import NumericalError
from onesdaug.export.fusions import MaskWatch
from onesdaug.export.precision import half
from onesdaug.export.rewrites import transpose_upsampling
from onesdaug.export.to_onnx import describe, write_onnx
from onesdaug.export.trials import Arrays, Trial
from onesdaug.progress import Progress


@dataclass(frozen=True)
class Order:
    """What the store asks of whoever writes a graph."""

    name: str
    path: Path
    weights: str
    """The name of the weights' file, beside `path`."""
    max_batch: int
    narrow: bool
    """To FP16."""
    progress: Progress


@dataclass(frozen=True)
class Written:
    fused: dict[Form, Path]
    probe: Arrays
    fields: dict[str, Any]
    """Those of `bundle.Graph` that the writer knows."""
    head: Mapping[str, np.ndarray] | None = None


def refuse_damaged(name: str, answers: Arrays) -> None:
    if not all(np.isfinite(value).all() for value in answers.values()):
        raise NumericalError(
            f"The original model of {name} gives NaN or infinity even in FP32. Its weights "
            "are damaged: download them again, or choose another model."
        )


def write_trial(trial: Trial, order: Order, *, transposed: bool = False) -> Written:
    """With `transposed`, upsampling layers become transposed convolutions."""
    count = len(next(iter(trial.inputs.values())))
    answers = []
    with torch.no_grad(), half.watch(trial.graph) as ranges, MaskWatch() as masks:
        for i in range(count):
            order.progress.update(f"{order.name}: running the original", i, count)
            answers.append(trial.original(i))
    expected = {n: torch.cat([answer[n] for answer in answers]).numpy() for n in answers[0]}
    refuse_damaged(order.name, expected)
    trial.detach()
    if transposed:
        transpose_upsampling(trial.graph)
    fp32_parts = (trial.fp32_parts or ranges.fp32_parts) if order.narrow else ()
    if order.narrow:
        half.narrow(trial.graph, fp32_parts)

    order.progress.update(f"{order.name}: writing ONNX")
    trial.graph.masked = masks.masked
    fused = write_onnx(trial.graph, trial.inputs, order.max_batch, order.path, order.weights)
    fields = describe(trial.graph, trial.inputs) | {
        "precision": "fp16" if trial.graph.compute == torch.float16 else "fp32",
        "max_batch": order.max_batch,
        "largest_activation": ranges.largest,
        "fp32_parts": fp32_parts,
    }
    return Written(fused, trial.inputs | expected, fields | trial.fields, trial.head)
