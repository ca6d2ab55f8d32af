"""A fitted classifier's formulas as ONNX nodes, from the features to the answers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onesdaug.fewshot.formulas import (
    ClassifierFormula,
    NamesAloneFormula,
    NoveltyFormula,
    ScoreFormula,
    VarianceFormula,
)
from onesdaug.packing.nodes import NodeWriter, Operand


class ScoringNodes:
    """Writes the nodes that score features of (batch, width).

    With `elementwise`, it writes no matrix product. TensorRT runs FP32 ones in TF32, which is too
    coarse for the variance, and on Turing TensorRT-RTX can give zeros for them.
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

    def distance(self, directions: np.ndarray) -> ir.Value:
        """Return (batch, 1): the cosine distance to the nearest of the directions."""
        op = self._op
        return op("Sub", 1, op("ReduceMax", self._products(self._unit, directions), [1]))

    def novelty(self, formula: NoveltyFormula) -> ir.Value:
        """Return (batch, 1): how unlike every class each image is, from 0 to 1."""
        op, scores = self._op, self._scores(formula.scores)
        best = op("Max", op("Mul", op("ReduceMax", scores, [1]), formula.lead), 0)
        if formula.name_match:
            chosen = op("ArgMax", scores, axis=1)
            match = op("GatherElements", self._scores(formula.name_match), chosen, axis=1)
            best = op("Mul", best, op("Exp", match))
        deviation = op("Sqrt", op("Mul", self._variance(formula.variance), formula.penalty))
        return op("Div", 1, op("Add", 1, op("Div", best, deviation)))

    def _scores(self, formula: ScoreFormula) -> ir.Value:
        op, given = self._op, self._unit if formula.takes_unit else self._features
        centred = given if formula.centre is None else op("Sub", given, formula.centre)
        scores = op("Add", self._products(centred, formula.rows), formula.bias)
        if formula.prior_rows is None:
            return scores
        prior = op("Softmax", self._products(given, formula.prior_rows), axis=-1)
        return op("Add", scores, op("Mul", prior, formula.prior_weight))

    def _variance(self, formula: VarianceFormula) -> ir.Value:
        op = self._op
        centred = op("Sub", self._unit, formula.centre)
        along = self._products(centred, formula.axes * np.sqrt(formula.explained)[:, None])
        left = op("Sub", *(self._sum(op("Mul", one, one)) for one in (centred, along)))
        return op("Add", op("Div", op("Max", left, 0), formula.ridge), formula.floor)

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
