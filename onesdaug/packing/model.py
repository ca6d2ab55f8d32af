"""Joining the resize, a bundle's encoder and a fitted classifier into one ONNX model."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from onesdaug import __version__
from onesdaug.bundle.caveats import caveat
from onesdaug.bundle.manifest import HEALTH
from onesdaug.classifier import Classifier
from onesdaug.errors import InputError
from onesdaug.files import refuse_hard_links
from onesdaug.packing.nodes import NodeWriter
from onesdaug.packing.resizing import write_cut, write_resize
from onesdaug.packing.scoring import ScoringNodes

_MOST_BYTES = 2**31 - 1
"""Protobuf's limit on one message."""


@dataclass(frozen=True)
class PackedModel:
    """A classifier as an ONNX model, with the inner values that its check looks at."""

    model: ir.Model
    stages: dict[str, ir.Value]
    """`picture` unless the size is fixed, `features`, and any threshold's `distance`."""

    def to_bytes(self, *, with_stages: bool = False) -> bytes:
        """Return the file's content. `with_stages` adds those values as further outputs."""
        outputs, stages = self.model.graph.outputs, list(self.stages.values()) * with_stages
        outputs.extend(stages)
        try:
            message = ir.to_proto(self.model)
        finally:
            for stage in stages:
                outputs.remove(stage)
        # A runtime refuses any IR version that is newer than itself, whatever the graph uses.
        message.ir_version = onnx.helper.find_min_ir_version_for(message.opset_import, True)
        return message.SerializeToString()


def build_model(classifier: Classifier, *, fixed_size: bool) -> PackedModel:
    """Make the ONNX model that answers as the classifier does for an image with no views."""
    bundle, predictor = classifier.bundle, classifier.predictor
    encode, sizing = bundle.manifest.graphs["encode"], bundle.preprocessing
    formula, region = predictor.formula(), classifier.enrolment.header.region
    refuse_hard_links(bundle.path(encode.weights, verify=True))
    model = ir.load(bundle.path(encode.onnx, verify=True))
    graph, op = model.graph, NodeWriter(model.graph)
    (picture,), results = graph.inputs, {value.name: value for value in graph.outputs}
    assert picture.shape is not None
    batch, stages = picture.shape[0], {"features": results["features"]}
    graph.outputs.clear()
    if not fixed_size:
        image = ir.val("image", ir.DataType.UINT8, ir.Shape([batch, "height", "width", 3]))
        stages["picture"] = write_resize(
            op, write_cut(op, image, region) if region else image, sizing
        )
        picture.replace_all_uses_with(stages["picture"])
        graph.inputs[0] = image

    nodes = ScoringNodes(op, stages["features"], elementwise=fixed_size)
    scores = nodes.probabilities(formula)
    # The file cannot raise an error, so an image whose features are not finite is unknown.
    known = op("LessOrEqual", op("Abs", results[HEALTH]), float(np.finfo(np.float32).max))
    if boundary := predictor.boundary(classifier.threshold):
        ruler, limit = boundary
        stages["distance"] = nodes.distance(ruler)
        known = op("And", known, op("LessOrEqual", op("Squeeze", stages["distance"], [1]), limit))
    for value, name, dtype, shape in (
        (scores, "scores", ir.DataType.FLOAT, [batch, len(predictor.classes)]),
        (op("Not", known), "unknown", ir.DataType.BOOL, [batch]),
    ):
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
        graph.outputs.append(value)
    for name, value in stages.items():
        value.dtype = ir.DataType.UINT8 if name == "picture" else ir.DataType.FLOAT
    graph.sort()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    _check_size(model)

    model.producer_name, model.producer_version = "onesdaug", __version__
    model.doc_string = caveat(bundle.manifest)
    model.metadata_props.update(
        classes=json.dumps(predictor.classes),
        preprocessing=json.dumps(
            sizing.model_dump() | {"pad": sizing.pad, "included": not fixed_size}
        ),
    )
    ir.external_data.load_to_model(model)
    return PackedModel(model, stages)


def _check_size(model: ir.Model) -> None:
    graph = model.graph
    constants = [node.attributes.get("value") for node in graph if node.op_type == "Constant"]
    tensors = [one.const_value for one in graph.initializers.values()]
    tensors += [one.value for one in constants if one]
    if (size := sum(tensor.nbytes for tensor in tensors if tensor is not None)) > _MOST_BYTES:
        raise InputError(
            f"One ONNX file holds at most 2 GiB, and this classifier takes {size / 2**30:.1f}. "
            "Export its encoder with --precision fp16 or int8, or use a smaller one."
        )
