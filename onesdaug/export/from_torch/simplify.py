"""Removing work from a traced vision transformer that ONNX's own optimiser leaves in it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.engines.ort import ort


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
