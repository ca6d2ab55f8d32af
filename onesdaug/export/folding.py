"""Computing a resize of stored weights once, at export.

DINOv2 resizes its position embeddings in every run. ONNX's own optimiser leaves so large a constant
alone, and OpenVINO would take seconds over it at each load.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onesdaug.engines.ort import ort


def fold_resizes(model: ir.Model) -> None:
    """Replace each `Resize` that depends on no input by its result, in place."""
    graph = model.graph
    varying = set(graph.inputs)
    for node in list(graph):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        elif node.op_type == "Resize":
            part = ir.Model(ir.convenience.extract(graph, [], node.outputs), ir_version=10)
            serialised = ir.to_proto(part).SerializeToString()
            session = ort.InferenceSession(serialised, providers=["CPUExecutionProvider"])
            name = f"{node.outputs[0].name}.folded"
            folded = ir.val(name, const_value=ir.tensor(session.run(None, {})[0], name=name))
            graph.register_initializer(folded)
            node.outputs[0].replace_all_uses_with(folded)
    RemoveUnusedNodesPass()(model)
