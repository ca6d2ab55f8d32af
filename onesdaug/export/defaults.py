"""The target and the precision that are fastest for an encoder on this machine's processor."""

from __future__ import annotations

import platform
from importlib.util import find_spec

from onesdaug.bundle.manifest import Precision, Target
from onesdaug.engines.host import cpu_flags
from onesdaug.engines.table import backend_info

_INT8_INSTRUCTIONS = {
    "amx_int8": "AMX",
    "avx512_vnni": "VNNI",
    "avx_vnni": "VNNI",
    "avx2": "AVX2",
    "asimddp": "Arm's dot product",
}
"""What multiplies bytes, by its flag, the fastest first. Each is at least twice as fast as FP32."""


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def fastest_target() -> Target:
    """Return OpenVINO if it is installed, except on Arm, whose INT8 is ONNX Runtime's strength."""
    return "openvino" if find_spec("openvino") and not _is_arm() else "cpu"


def fastest_precision(target: Target) -> tuple[Precision, str]:
    """Return the precision for SigLIP or DINOv2 on a CPU target, and the reason for it."""
    flags, usual = cpu_flags(), backend_info(target).precisions[0]
    if _is_arm() and target == "openvino":
        return usual, "OpenVINO is made for 16 bits on Arm"
    for flag, name in _INT8_INSTRUCTIONS.items():
        if flag in flags:
            return "int8", f"this processor has {name}"
    if platform.system() == "Linux" and not _is_arm():  # Only Linux lists the flags.
        return usual, "this processor lacks AVX2"
    return "int8", "it takes a quarter of the memory"
