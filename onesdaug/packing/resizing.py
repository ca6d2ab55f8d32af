"""The resize, crop and padding of `inputs.images.fit`, as ONNX nodes for images of any size.

ONNX's own `Resize` lacks most of Pillow's filters, and some runtimes refuse its antialiasing. So
the graph works out Pillow's weights from the image's shape, as one matrix for each axis.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.onnx_nodes import BYTE, FLOAT, NodeWriter, Operand
from onesdaug.bundle.recipe import Filter
from onesdaug.inputs.images.region import PARTS, Region
from onesdaug.inputs.images.resizing import BORDER_LEVEL


def write_cut(op: NodeWriter, image: ir.Value, region: Region) -> ir.Value:
    """Cut bytes of (batch, height, width, 3) to a region, with `inputs.region.box_of`'s edges."""
    left, top, right, bottom = (round(edge * PARTS) for edge in region)
    sides, one = op("Shape", image, start=1, end=3), [1]
    starts, ends = (
        op("Div", op("Add", op("Mul", sides, edges), [PARTS // 2]), [PARTS])
        for edges in ([top, left], [bottom, right])
    )
    starts = op("Min", starts, op("Sub", sides, one))
    return op("Slice", image, starts, op("Max", ends, op("Add", starts, one)), [1, 2])


def write_resize(op: NodeWriter, image: ir.Value, sizing: Preprocessing) -> ir.Value:
    """Map bytes of (batch, height, width, 3) to the encoder's (batch, crop, crop, 3)."""
    levels = op("Transpose", op("Cast", image, to=FLOAT), perm=[0, 3, 1, 2])
    sides = op("Cast", op("Shape", levels, start=2), to=FLOAT)
    resized, starts = _placement(op, sides, sizing)

    def matrix(axis: int) -> tuple[ir.Value, ir.Value]:
        side, length, start = (op("Gather", one, [axis]) for one in (sides, resized, starts))
        return _axis_weights(op, side, length, start, sizing)

    def rounded(values: ir.Value) -> ir.Value:
        return op("Clip", op("Floor", op("Add", values, 0.5)), 0, 255)

    # Pillow rounds to grey levels after each pass. It goes across first, except on tall images.
    (down, rows_inside), (across, columns_inside) = matrix(0), matrix(1)
    levels = rounded(op("MatMul", levels, op("Transpose", across, perm=[1, 0])))
    levels = rounded(op("MatMul", down, levels))
    if sizing.pad:
        inside = op("And", rows_inside, op("Transpose", columns_inside, perm=[1, 0]))
        levels = op("Where", inside, levels, BORDER_LEVEL)
    return op("Cast", op("Transpose", levels, perm=[0, 2, 3, 1]), to=BYTE)


def _placement(op: NodeWriter, sides: ir.Value, sizing: Preprocessing) -> tuple[Operand, Operand]:
    """Return the resized height and width, and where the square starts along each."""
    if sizing.squash:
        return np.full(2, float(sizing.resize)), np.full(2, float(sizing.offset(sizing.resize)))
    if sizing.pad:
        scaled = op("Div", op("Mul", sides, sizing.crop), op("ReduceMax", sides))
        resized, halved = op("Max", op("Round", scaled), 1), "Round"
    else:
        resized = op("Floor", op("Div", op("Mul", sides, sizing.resize), op("ReduceMin", sides)))
        halved = sizing.odd_margin.capitalize()
    return resized, op(halved, op("Div", op("Sub", resized, sizing.crop), 2))


def _axis_weights(
    op: NodeWriter, side: ir.Value, resized: ir.Value, start: ir.Value, sizing: Preprocessing
) -> tuple[ir.Value, ir.Value]:
    """Return the (crop, side) weights of one axis, and which of its rows fall within the image."""
    places = op("Add", np.arange(sizing.crop)[:, None] + 0.5, start)
    centres = op("Div", op("Mul", places, side), resized)
    pixels = op("Range", 0.5, op("Squeeze", side), 1)
    offsets = op("Sub", pixels, centres)
    if sizing.filter != "nearest":  # A filter widens as the image shrinks, which prevents aliasing.
        offsets = op("Div", offsets, op("Max", op("Div", side, resized), 1))
    weights = _filtered(op, offsets, sizing.filter)
    total = op("Max", op("ReduceSum", weights, [1]), 1e-12)
    return op("Div", weights, total), op(
        "And", op("Greater", places, 0), op("Less", places, resized)
    )


def _filtered(op: NodeWriter, offsets: ir.Value, name: Filter) -> ir.Value:
    """Return the filter's weight at each offset."""

    def polynomial(x: ir.Value, *coefficients: float) -> Operand:
        value: Operand = coefficients[0]
        for coefficient in coefficients[1:]:
            value = op("Add", op("Mul", value, x), coefficient)
        return value

    def sinc(radians_a_pixel: float) -> ir.Value:
        angle = op("Mul", op("Max", away, 1e-6), radians_a_pixel)
        return op("Div", op("Sin", angle), angle)

    def within(reach: float, near: Operand, far: Operand = 0) -> ir.Value:
        return op("Where", op("Less", away, reach), near, far)

    if name in ("box", "nearest"):
        inside = op("And", op("Greater", offsets, -0.5), op("LessOrEqual", offsets, 0.5))
        return op("Cast", inside, to=FLOAT)
    away = op("Abs", offsets)
    if name == "bilinear":
        return within(1, polynomial(away, -1, 1))
    if name == "bicubic":
        outer = within(2, polynomial(away, -0.5, 2.5, -4, 2))
        return within(1, polynomial(away, 1.5, -2.5, 0, 1), outer)
    if name == "hamming":
        window = polynomial(op("Cos", op("Mul", away, math.pi)), 0.46, 0.54)
        return within(1, op("Mul", sinc(math.pi), window))
    return within(3, op("Mul", sinc(math.pi), sinc(math.pi / 3)))
