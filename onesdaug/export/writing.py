"""Writing one graph's files: run the original, convert to FP16 if asked, and trace to ONNX."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onesdaug import progress
from onesdaug.bundle.manifest import Form
from onesdaug.errors import NumericalError
from onesdaug.export.fusions import MaskWatch
from onesdaug.export.precision import half
from onesdaug.export.reference_cases import Arrays, ReferenceCase
from onesdaug.export.rewrites import transpose_upsampling
from onesdaug.export.to_onnx import describe, write_onnx


@dataclass(frozen=True)
class ExportRequest:
    """Where and how `GraphStore` wants one graph to be written."""

    name: str
    path: Path
    weights: str
    """The name of the weights' file, beside `path`."""
    max_batch: int
    narrow: bool
    """Whether to convert the graph to FP16."""


@dataclass(frozen=True)
class WrittenGraph:
    """A graph written as ONNX, with what `GraphStore` needs to check and record it."""

    fused: dict[Form, Path]
    probe: Arrays
    """Sample inputs, and the original model's outputs for them."""
    fields: dict[str, Any]
    """The fields of `bundle.Graph` that the writer knows."""
    head: Mapping[str, np.ndarray] | None = None
    tokenizer: str | None = None


def refuse_damaged(name: str, answers: Arrays) -> None:
    """Raise `NumericalError` if the original model's outputs hold NaN or infinity."""
    if not all(np.isfinite(value).all() for value in answers.values()):
        raise NumericalError(
            f"The original model of {name} gives NaN or infinity even in FP32. Its weights "
            "are damaged: download them again, or choose another model."
        )


def write_case(
    case: ReferenceCase, request: ExportRequest, *, transposed: bool = False
) -> WrittenGraph:
    """Run the original model on the samples, then write the case's graph as ONNX.

    With `transposed`, upsampling layers become transposed convolutions.
    """
    count = len(next(iter(case.inputs.values())))
    answers = []
    with torch.no_grad(), half.watch(case.graph) as ranges, MaskWatch() as masks:
        for i in range(count):
            progress.update(f"{request.name}: running the original", i, count)
            answers.append(case.original(i))
    expected = {n: torch.cat([answer[n] for answer in answers]).numpy() for n in answers[0]}
    refuse_damaged(request.name, expected)
    case.detach()
    if transposed:
        transpose_upsampling(case.graph)
    fp32_parts = (case.fp32_parts or ranges.fp32_parts) if request.narrow else ()
    if request.narrow:
        half.narrow(case.graph, fp32_parts)

    progress.update(f"{request.name}: writing ONNX")
    case.graph.masked = masks.masked
    fused = write_onnx(case.graph, case.inputs, request.max_batch, request.path, request.weights)
    fields = describe(case.graph, case.inputs) | {
        "precision": "fp16" if case.graph.compute == torch.float16 else "fp32",
        "max_batch": request.max_batch,
        "largest_activation": ranges.largest,
        "fp32_parts": fp32_parts,
    }
    probe = case.inputs | expected
    return WrittenGraph(fused, probe, fields | case.fields, case.head, case.tokenizer)
