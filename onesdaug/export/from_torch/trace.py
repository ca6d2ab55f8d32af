"""Tracing one graph: run the original model, cast to FP16 if asked, and write ONNX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onesdaug import progress
from onesdaug.bundle.manifest import HEALTH, Form, TensorSpec
from onesdaug.errors import OnesdaugError
from onesdaug.export.forms import OPSET, quiet, save_forms
from onesdaug.export.from_torch import fp16
from onesdaug.export.from_torch.graphs import GraphModule
from onesdaug.export.from_torch.mark_fused_ops import Marking, MaskWatch
from onesdaug.export.from_torch.reference_cases import ReferenceCase
from onesdaug.export.from_torch.rewrites import transpose_upsampling
from onesdaug.export.from_torch.simplify import drop_unread_tokens, fold_resizes
from onesdaug.export.store import ExportRequest, WrittenGraph, refuse_damaged
from onesdaug.models.counting import count_tflop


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
    with fp16.watch(case.graph) as ranges, MaskWatch() as masks:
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
        fp16.narrow(case.graph, fp32_parts)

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


def _examples(
    graph: GraphModule, inputs: Mapping[str, np.ndarray], batch: int, branches: int = 2
) -> tuple[torch.Tensor, ...]:
    examples = []
    for name, value in inputs.items():
        batched = name not in graph.shared
        example = torch.tensor(value[:1].repeat(batch, 0) if batched else value)
        examples.append(
            example.narrow(batched + 0, 0, branches) if name in graph.branched else example
        )
    return tuple(examples)


def describe(graph: GraphModule, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the graph's input and output specs and its TFLOP per image, without running it."""
    examples = _examples(graph, inputs, 1)
    results, tflop = count_tflop(graph, *examples)
    unguided = count_tflop(graph, *_examples(graph, inputs, 1, 1))[1] if graph.branched else None

    def spec(name: str, tensor: torch.Tensor) -> TensorSpec:
        batched = name not in graph.shared
        return TensorSpec.model_validate(
            {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": tuple(tensor.shape[batched:]),
                "batched": batched,
                "branched": name in graph.branched,
            }
        )

    return {
        "inputs": {n: spec(n, t) for n, t in zip(inputs, examples, strict=True)},
        "outputs": {n: spec(n, t) for n, t in zip((*graph.outputs, HEALTH), results, strict=True)},
        "tflop": tflop - graph.dropped_tflop,
        "tflop_unguided": unguided,
    }


def write_onnx(
    graph: GraphModule, inputs: Mapping[str, np.ndarray], max_batch: int, path: Path, weights: str
) -> dict[Form, Path]:
    """Trace the graph, and save it as `save_forms` does."""
    dynamic = [
        dict(enumerate(["batch"] * (n not in graph.shared) + ["branches"] * (n in graph.branched)))
        or None
        for n in inputs
    ]
    try:
        with quiet(), torch.no_grad(), _marked(graph):
            program = torch.onnx.export(
                graph.eval(),
                _examples(graph, inputs, min(max_batch, 2)),
                input_names=list(inputs),
                output_names=[*graph.outputs, HEALTH],
                dynamic_shapes=dynamic if max_batch > 1 else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise OnesdaugError(
            f"torch {torch.__version__} cannot write the {path.stem} graph as ONNX: {cause}\n"
            "Upgrade torch and onnxscript, or choose another model."
        ) from error
    assert program is not None
    fold_resizes(program.model)
    graph.dropped_tflop = drop_unread_tokens(program.model.graph)
    fused = save_forms(program.model, path, weights)
    # onnxscript's global rewrite rules keep the last graph that they saw, and so its weights.
    for value in program.model.graph.initializers.values():
        value.const_value = None
    return fused


@contextlib.contextmanager
def _marked(graph: GraphModule) -> Iterator[None]:
    """Turn on `Marking` during each call of the graph.

    The mode must be entered inside the exporter's own, and so inside the graph's call.
    """
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as mode:

        def enter(*_: object) -> None:
            mode.enter_context(Marking(masked=graph.masked))

        hooks.enter_context(graph.register_forward_pre_hook(enter))
        hooks.enter_context(graph.register_forward_hook(lambda *_: mode.close(), always_call=True))
        yield
