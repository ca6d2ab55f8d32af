"""The forms of 8-bit graph. Each runtime has fast kernels for another placement of Q/DQ nodes."""

from __future__ import annotations

from dataclasses import dataclass

from onnxruntime.quantization import QuantType

from onesdaug.bundle.manifest import Int8Form, Precision
from onesdaug.engines.table import backend_info


@dataclass(frozen=True)
class Scheme:
    """The number types and the Q/DQ placement of one form of 8-bit graph."""

    precision: Precision
    int8_form: Int8Form | None
    activations: QuantType
    weights: QuantType
    largest_weight: int
    """The quantised value of each output channel's largest weight."""
    for_gpu: bool
    """Whether weights stay in floating point behind a Q/DQ pair, for TensorRT to fold at build."""

    @property
    def symmetric(self) -> bool:
        """Whether activations have no zero point, which TensorRT requires."""
        return self.activations != QuantType.QUInt8

    @property
    def requantises(self) -> bool:
        """Whether convolutions output 8 bits too. ONNX Runtime has a fast kernel only for those."""
        return self.int8_form == "requantised"

    @property
    def outputs_first(self) -> bool:
        """Whether a linear layer's weights are stored as (outputs, inputs), unlike ONNX's own.

        OpenVINO's kernels take that order. Given the other, it may hold a transposed copy as well.
        """
        return self.int8_form == "unsigned"


_FP8 = QuantType.QFLOAT8E4M3FN
# Without VNNI, x86 adds each pair of byte products in 16 bits, where 2 x 255 x 127 saturates and
# 2 x 255 x 64 does not. A bundle may move to such a processor, so CPU weights always have 7 bits.
_SCHEMES = (
    Scheme("int8", "unsigned", QuantType.QUInt8, QuantType.QInt8, 64, for_gpu=False),
    Scheme("int8", "requantised", QuantType.QUInt8, QuantType.QInt8, 64, for_gpu=False),
    Scheme("int8", "signed", QuantType.QInt8, QuantType.QInt8, 127, for_gpu=True),
    Scheme("fp8", None, _FP8, _FP8, 448, for_gpu=True),
)


def scheme_for(target: str, precision: Precision) -> Scheme:
    """Return the quantisation scheme that the target's backend uses for INT8 or FP8."""
    form = backend_info(target).int8 if precision == "int8" else None
    return next(s for s in _SCHEMES if (s.precision, s.int8_form) == (precision, form))
