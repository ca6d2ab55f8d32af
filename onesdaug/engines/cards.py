"""What each NVIDIA card can build and run, by its compute capability."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from onesdaug.errors import InputError

if TYPE_CHECKING:
    from onesdaug.bundle.manifest import Precision

Library = Literal["tensorrt_rtx", "tensorrt"]
"""The module name of TensorRT-RTX or of classic TensorRT."""
RTX: Library = "tensorrt_rtx"
CLASSIC: Library = "tensorrt"
Capability = tuple[int, int]
TURING, ADA = (7, 5), (8, 9)
RTX_CARDS: dict[str, Capability] = {
    "sm75": TURING,
    "sm80": (8, 0),
    "sm86": (8, 6),
    "sm89": ADA,
    "sm120": (12, 0),
    "sm121": (12, 1),
}
"""The cards that TensorRT-RTX 1.7 lists: not Orin (8.7), H100 (9.0) or B200 (10.0)."""
NO_FP32_ON_TURING = (
    "TensorRT-RTX cannot multiply matrices in FP32 on a Turing card (compute capability 7.5)"
)
_WITH_ATTENTION = ("denoise", "perturb", "decode")


def capability_of(gpu: str) -> Capability:
    """Parse the compute capability, as (major, minor), from `cuda.describe_gpu`'s text."""
    major, minor = gpu.rstrip(")").rpartition(" ")[2].split(".")
    return int(major), int(minor)


def check_card_takes(precision: Precision, capability: Capability | None) -> None:
    """Refuse FP8 on a card before Ada, which TensorRT-RTX's builder would not always do."""
    if precision == "fp8" and capability and capability < ADA:
        raise InputError(
            "FP8 needs an Ada or later card, from 8.9 up, and this one has compute capability "
            f"{capability[0]}.{capability[1]}. Export for it with --precision int8 or fp16."
        )


def fp32_advice(kind: str, library: str | None = None, capability: Capability | None = None) -> str:
    """Return a sentence that says how to run a kind of graph in FP32.

    `library` is the TensorRT that would build it, if any.
    """
    flag = f"--keep-fp32 {kind}"
    if (library, capability) == (RTX, TURING):
        return f"{NO_FP32_ON_TURING}, so export again with --target cuda {flag}."
    if library and kind in _WITH_ATTENTION:
        return (
            f"Export again with {flag} --max-batch 1. TensorRT does not fuse FP32 attention, "
            "which takes gigabytes at 512 pixels, so on a small card give --target cuda too."
        )
    return f"Export again with {flag}."
