"""Tracing one graph: run the original model, cast to FP16 if asked, simplify, and write ONNX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug import progress
from onesdaug.bundle.manifest import HEALTH, Form, TensorSpec
from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.engines.ort import ort
from onesdaug.errors import OnesdaugError
from onesdaug.export.forms import OPSET, quiet, save_forms
from onesdaug.export.from_torch import fp16
from onesdaug.export.from_torch.graphs import GraphModule
from onesdaug.export.from_torch.mark_fused_ops import Marking, MaskWatch
from onesdaug.export.from_torch.reference_cases import ReferenceCase
from onesdaug.export.from_torch.rewrites import transpose_upsampling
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
    fp32_parts = (case.fp32_parts or ranges.fp32_parts) if request.in_fp16 else ()
    if request.in_fp16:
        fp16.cast(case.graph, fp32_parts)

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


def fold_resizes(model: ir.Model) -> None:
    """Replace each `Resize` that depends on no input by its result, in place.

    DINOv2 resizes its position embeddings in every run. ONNX's own optimiser leaves so large a
    constant alone, and OpenVINO would take seconds over it at each load.
    """
    graph = model.graph
    varying = set(graph.inputs)
    for node in list(graph):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        elif node.op_type == "Resize":
            part = ir.Model(ir.convenience.extract(graph, [], node.outputs), ir_version=10)
            serialised = ir.to_proto(part).SerializeToString()
            session = ort.InferenceSession(serialised, providers=["CPUExecutionProvider"])
            (result,), name = session.run(None, {}), f"{node.outputs[0].name}.folded"
            folded = NodeWriter(graph).constant(result, result.dtype, name)
            node.outputs[0].replace_all_uses_with(folded)
    RemoveUnusedNodesPass()(model)


_EACH_TOKEN = frozenset(
    "Add Cast Div Erf Gelu LayerNormalization MatMul Mul Relu Sigmoid Silu Sub Tanh".split()
)


def drop_unread_tokens(graph: ir.Graph) -> float:
    """Remove the work on unread patch tokens in place, and return the TFLOP saved per image.

    Only the class token is read at the end, and the layers after the last attention treat each
    token alone.
    """
    return sum(_drop_before(node) for node in list(graph) if _takes_first_token(node)) / 1e12


def _takes_first_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 1:
        return False
    index = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
    return index is not None and index.numpy().tolist() == 0 and _tokens(node.inputs[0]) > 1


def _tokens(value: ir.Value | None) -> int:
    """Return the token count of a (batch, tokens, width) value, or 0 for any other."""
    shape = value.shape if value else None
    return shape[1] if shape and len(shape) == 3 and isinstance(shape[1], int) else 0


def _treats_tokens_alone(node: ir.Node) -> bool:
    if node.op_type not in _EACH_TOKEN or len(node.outputs) > 1 or not _tokens(node.outputs[0]):
        return False
    ranks = [len(v.shape) if v.shape is not None else None for v in node.inputs if v]
    if node.op_type == "MatMul":
        return ranks == [3, 2]
    return node.attributes.get_int("axis", -1) in (-1, 2) and set(ranks) <= {0, 1, 3}


def _drop_before(gather: ir.Node) -> int:
    """Run the per-token layers before `gather` on the first token alone. Return the FLOP saved."""
    graph, region, saved = gather.graph, {gather}, 0
    assert graph is not None
    for node in reversed(graph):
        result = node.outputs[0]
        unread = result.uses() and region >= set(result.consumers())
        if unread and not result.is_graph_output() and _treats_tokens_alone(node):
            region.add(node)
    per_token = [node for node in graph if node in region and node is not gather]
    for node in per_token:
        for index, value in enumerate(node.inputs):
            if value and value.producer() not in region and _tokens(value) > 1:
                kept = NodeWriter(graph, before=node)("Gather", value, [0], axis=1)
                kept.type, kept.shape = value.type, _one_token(value)
                node.replace_input_with(index, kept)
        result = node.outputs[0]
        if node.op_type == "MatMul" and (weight := node.inputs[1]) and weight.shape:
            saved += 2 * (_tokens(result) - 1) * int(np.prod(weight.shape.numpy()))
        result.shape = _one_token(result)
    return saved


def _one_token(value: ir.Value) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape([value.shape[0], 1, value.shape[2]])
