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
from onesdaug.bundle.onnx_nodes import NodeWriter, Operand
from onesdaug.classifier import FewShotClassifier
from onesdaug.errors import InputError
from onesdaug.fewshot.formulas import ClassifierFormula, NamesAloneFormula, ScoreFormula
from onesdaug.fewshot.unknown import BLANK, LEAST_LEVEL, ClassDistance
from onesdaug.files import refuse_hard_links
from onesdaug.packing.resizing import write_cut, write_resize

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


def build_model(classifier: FewShotClassifier, *, fixed_size: bool) -> PackedModel:
    """Make the ONNX model that answers as the classifier does for an image with no views."""
    bundle, predictor = classifier.bundle, classifier.predictor
    encode, sizing = bundle.manifest.graphs["encode"], bundle.preprocessing
    formula, region = predictor.formula(), classifier.enrolment.header.region
    refuse_hard_links(bundle.path(encode.weights, verify=True))
    model = ir.load(bundle.path(encode.onnx, verify=True))
    graph, op = model.graph, NodeWriter(model.graph)
    _store_transposed(graph)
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
        metric, limit = boundary
        stages["distance"] = nodes.distance(metric)
        known = op("And", known, op("LessOrEqual", op("Squeeze", stages["distance"], [1]), limit))
    op.output(scores, "scores", [batch, len(predictor.classes)])
    op.output(op("Not", known), "unknown", [batch], ir.DataType.BOOL)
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


def _store_transposed(graph: ir.Graph) -> None:
    """Store each INT8 weight in the order that its product takes, and not in OpenVINO's.

    ONNX Runtime would otherwise reorder them all at each load, in seconds and in floating point.
    """
    for node in list(graph):
        source = (
            node.inputs[0] and node.inputs[0].producer() if node.op_type == "Transpose" else None
        )
        if not (source and source.op_type == "DequantizeLinear"):
            continue
        if (
            (weight := source.inputs[0])
            and (stored := weight.const_value)
            and len(stored.shape) == 2
        ):
            weight.const_value = ir.tensor(stored.numpy().T.copy(), name=weight.name)
            weight.shape = ir.Shape(stored.numpy().T.shape)
            source.attributes["axis"] = ir.AttrInt64("axis", 1)
            source.outputs[0].shape = None
            node.outputs[0].replace_all_uses_with(source.outputs[0])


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


class ScoringNodes:
    """Writes the nodes that score features of (batch, width).

    With `elementwise`, it writes no matrix product. TensorRT runs FP32 ones in TF32, which is too
    coarse for small distances, and on Turing TensorRT-RTX can give zeros for them.
    """

    def __init__(self, op: NodeWriter, features: ir.Value, *, elementwise: bool) -> None:
        self._op, self._features, self._elementwise = op, features, elementwise
        length = op("Sqrt", self._sum(op("Mul", features, features)))
        self._unit = op("Div", features, op("Max", length, 1e-12))

    def probabilities(self, formula: ClassifierFormula) -> ir.Value:
        """Return (batch, classes), with rows that add up to 1."""
        op, of_head = self._op, None
        if formula.scores:
            logits = op("Mul", self._scores(formula.scores), formula.scale)
            if doubt := formula.doubt:
                divisor = op("Add", self._products(self._unit, doubt.row[None]), doubt.bias)
                logits = op("Div", logits, op("Min", op("Max", divisor, 1), doubt.most))
            of_head = op("Softmax", logits, axis=-1)
        if names := formula.names_alone:
            shared = op("Mul", self._beside_names(names, of_head), 1 - names.even_share)
            return op("Add", shared, names.even_share / len(names.rows))
        # A single class has all of the probability.
        return op("Softmax", self._sum(self._unit), axis=-1) if of_head is None else of_head

    def distance(self, metric: ClassDistance) -> ir.Value:
        """Return (batch, 1): the distance to the nearest class."""
        op, unit = self._op, self._unit
        levels = op("Sub", metric.levels, self._products(unit, metric.cohort[None]))
        away = op("Sub", metric.start, self._products(unit, metric.centres))
        if metric.discounted is not None:
            along = self._products(op("Sub", unit, metric.centres), metric.discounted)
            away = op("Sub", away, self._sum(op("Mul", along, along)))
        away = op("Mul", away, metric.scales)
        nearest = op("ReduceMin", op("Div", away, op("Max", levels, LEAST_LEVEL)), [1])
        if not len(metric.blanks):
            return nearest
        past = op("Sub", self._products(unit, metric.blanks), metric.blank_cosines)
        return op("Where", op("Greater", op("ReduceMax", past, [1]), 0), BLANK, nearest)

    def _scores(self, formula: ScoreFormula) -> ir.Value:
        op, given = self._op, self._unit if formula.takes_unit else self._features
        centred = given if formula.centre is None else op("Sub", given, formula.centre)
        scores = op("Add", self._products(centred, formula.rows), formula.bias)
        if formula.prior_rows is None:
            return scores
        prior = op("Softmax", self._products(given, formula.prior_rows), axis=-1)
        return op("Add", scores, op("Mul", prior, formula.prior_weight))

    def _beside_names(self, formula: NamesAloneFormula, of_head: ir.Value | None) -> ir.Value:
        """Give the classes with photos their share by name, and let the head divide it."""
        op, known = self._op, formula.has_photos
        logits = op("Add", self._products(self._unit, formula.rows), formula.handicap * known)
        by_name = op("Softmax", logits, axis=-1)
        if of_head is None:
            return by_name
        share = self._sum(op("Mul", by_name, known.astype(float)))
        both = op("Concat", by_name, op("Mul", of_head, share), axis=1)
        columns = np.where(known, len(known) + np.cumsum(known) - 1, np.arange(len(known)))
        return op("Gather", both, columns, axis=1)

    def _products(self, vectors: ir.Value, rows: np.ndarray) -> ir.Value:
        op = self._op
        if not self._elementwise:
            return op("MatMul", vectors, np.ascontiguousarray(rows.T))
        return op("ReduceSum", op("Mul", op("Unsqueeze", vectors, [1]), rows), [2], keepdims=0)

    def _sum(self, values: Operand) -> ir.Value:
        return self._op("ReduceSum", values, [1])
