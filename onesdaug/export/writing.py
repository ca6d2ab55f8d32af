"""Writing one graph's files: run the original, convert to FP16 if asked, and trace to ONNX."""

from __future__ import annotations

import torch

from onesdaug import progress
from onesdaug.export.fusions import MaskWatch
from onesdaug.export.precision import half
from onesdaug.export.reference_cases import ReferenceCase
from onesdaug.export.rewrites import transpose_upsampling
from onesdaug.export.to_onnx import describe, write_onnx
from onesdaug.export.written import ExportRequest, WrittenGraph, refuse_damaged


@torch.no_grad()
def write_case(
    case: ReferenceCase, request: ExportRequest, *, transposed: bool = False
) -> WrittenGraph:
    """Run the original model on the samples, then write the case's graph as ONNX.

    With `transposed`, upsampling layers become transposed convolutions. The case's networks are
    left empty, since the check that follows needs their memory.
    """
    count = len(next(iter(case.inputs.values())))
    answers = []
    with half.watch(case.graph) as ranges, MaskWatch() as masks:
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
    for weight in case.graph.parameters():  # The exporter still refers to some of these.
        weight.data = torch.empty(0)
    probe = case.inputs | expected
    return WrittenGraph(fused, probe, fields | case.fields, case.head, case.tokenizer)
