"""A fitted classifier's formulas as ONNX nodes, from the features to the answers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onesdaug.fewshot.formulas import ClassifierFormula, NamesAloneFormula, ScoreFormula
from onesdaug.fewshot.unknown import BLANK, LEAST_LEVEL, Ruler
from onesdaug.packing.nodes import NodeWriter, Operand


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
            of_head = op("Softmax", op("Mul", self._scores(formula.scores), formula.scale), axis=-1)
        if formula.names_alone:
            return self._beside_names(formula.names_alone, of_head)
        assert of_head is not None
        return of_head

    def distance(self, ruler: Ruler) -> ir.Value:
        """Return (batch, 1): what the ruler measures."""
        op, unit = self._op, self._unit
        levels = op("Sub", ruler.levels, self._products(unit, ruler.cohort[None]))
        away = op("Sub", 1, self._products(unit, ruler.centres))
        nearest = op("ReduceMin", op("Div", away, op("Max", levels, LEAST_LEVEL)), [1])
        if not len(ruler.blanks):
            return nearest
        past = op("Sub", self._products(unit, ruler.blanks), ruler.blank_cosines)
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
