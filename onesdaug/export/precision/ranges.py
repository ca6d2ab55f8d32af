"""Measuring each channel's range at the inputs and outputs of a graph's layers.

The statistics are computed inside the graph, since a large graph's activations fill gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onesdaug.engines.host import thread_limit
from onesdaug.engines.ort import ort, save_memory
from onesdaug.errors import NumericalError
from onesdaug.export.precision.layers import Layer
from onesdaug.export.spelling import spell_out


@dataclass(frozen=True)
class ChannelRanges:
    """Statistics of one activation over all runs. Each array has a number for each channel."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    rows: float
    """The mean number of pixels or tokens in one run."""

    @property
    def largest(self) -> np.ndarray:
        """The largest absolute value of each channel."""
        return np.maximum(self.highest, -self.lowest)


Ranges = Mapping[tuple[str, bool], ChannelRanges]
"""Statistics by an activation's name and by whether its layer is a convolution."""


def key_of_value(value: ir.Value | None, layer: Layer) -> tuple[str, bool]:
    """Return the key in `Ranges` of an input or output of `layer`."""
    assert value is not None
    return str(value.name), layer.is_convolution


def measure_ranges(
    marked: Path, layers: Sequence[Layer], runs: Iterable[Mapping[str, np.ndarray]]
) -> Ranges:
    """Return the statistics of each layer's input and output over `runs`.

    It runs the graph at `marked`, in which `layers` are found by name.
    """
    widths = {key_of_value(layer.result, layer): layer.shape[0] for layer in layers}
    for layer in layers:
        groups = layer.node.attributes.get_int("group", 1)
        widths[key_of_value(layer.node.inputs[0], layer)] = layer.shape[1] * groups
    session, names = _instrumented(marked, widths)
    totals: list[np.ndarray] = []
    count = 0
    for count, inputs in enumerate(runs, 1):  # noqa: B007
        found = [array.astype(np.float64) for array in session.run(names, dict(inputs))]
        for total, one in zip(totals, found, strict=False):
            one[:2], one[2:] = np.maximum(total[:2], one[:2]), total[2:] + one[2:]
        totals = found
    if not all(np.isfinite(total).all() for total in totals):
        raise NumericalError(
            f"The {marked.name.partition('.')[0]} graph gives NaN or infinity on the samples. "
            "Check that model's weights, or export with a --precision of more than 8 bits."
        )
    return {
        key: ChannelRanges(
            -negated,
            highest,
            sums / rows,
            np.maximum(squares / rows - (sums / rows) ** 2, 0),
            rows[0] / count,
        )
        for key, (negated, highest, sums, squares, rows) in zip(widths, totals, strict=True)
    }


def _instrumented(
    marked: Path, widths: Mapping[tuple[str, bool], int]
) -> tuple[ort.InferenceSession, list[str]]:
    """Return a session with an added output of statistics for each activation, and their names."""
    model = ir.load(marked)
    values, names = ir.convenience.create_value_mapping(model.graph), list[str]()
    for (name, is_convolution), width in widths.items():
        tape = ir.tape.Tape()
        statistics = _statistics(tape, values[name], width, is_convolution)
        statistics.name = f"ranges.{len(names)}"
        statistics.dtype = ir.DataType.FLOAT
        names.append(statistics.name)
        if producer := values[name].producer():
            model.graph.insert_after(producer, tape.nodes)
        else:
            model.graph.insert_before(model.graph[0], tape.nodes)
        model.graph.outputs.append(statistics)
    spell_out(model, "cpu")
    ir.passes.common.NameFixPass()(model)
    path = marked.with_suffix(".ranges.onnx")
    ir.save(model, path)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_limit()
    weights = (value.const_value for value in model.graph.initializers.values())
    save_memory(options, sum(weight.nbytes for weight in weights if weight is not None))
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]), names


def _statistics(tape: ir.tape.Tape, value: ir.Value, width: int, is_convolution: bool) -> ir.Value:
    """Add nodes that give (5, width): negated minimum, maximum, sum, sum of squares and count."""

    def integers(*numbers: int) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(numbers, np.int64))})

    def reduced(kind: str, rows: ir.Value) -> ir.Value:
        return tape.op(kind, [rows, integers(0)])

    single = {"to": int(ir.DataType.FLOAT)}
    value = tape.op("Cast", [value], single)
    if is_convolution:
        value = tape.op("Transpose", [value], {"perm": [0, 2, 3, 1]})
    rows = tape.op("Reshape", [value, integers(-1, width)])
    count = tape.op("Cast", [tape.op("Shape", [rows], {"end": 1})], single)
    parts = [
        tape.op("Neg", [reduced("ReduceMin", rows)]),
        reduced("ReduceMax", rows),
        reduced("ReduceSum", rows),
        reduced("ReduceSum", tape.op("Mul", [rows, rows])),
        tape.op("Expand", [count, integers(1, width)]),
    ]
    return tape.op("Concat", parts, {"axis": 0})
