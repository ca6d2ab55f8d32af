"""Every backend, described once. The command line, export, `doctor` and Ray read this table.

It imports nothing heavy, so that `--help` stays quick.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from onesdaug.errors import InputError

if TYPE_CHECKING:
    from onesdaug.bundle.manifest import Form, Int8Form, Precision


@dataclass(frozen=True)
class BackendInfo:
    """A backend's entry in the table: what it needs, what it runs and where its class is."""

    title: str
    extra: str
    """The name of the pip extra that running it needs."""
    packages: tuple[str, ...]
    """The distributions that can provide it, which `doctor` looks for."""
    precisions: tuple[Precision, ...]
    """The precisions that export accepts for it. The first is the default."""
    form: Form | None
    """Which form of a graph it reads. None is standard ONNX."""
    device: Literal["cpu", "gpu", "either"]
    implementation: str
    """`module:class` of its `Backend`, which is constructed from a `BackendRequest`."""
    int8: Int8Form | None = None
    """The form of INT8 that its kernels take: see `export/precision/schemes.py`."""
    runs_int8: tuple[Int8Form, ...] = ()
    """The forms of INT8 that it computes correctly, even if slowly."""


BACKENDS = {
    "trt": BackendInfo(
        title="TensorRT",
        extra="trt",
        packages=tuple(
            name + build
            for name in ("tensorrt-rtx", "tensorrt")
            for build in ("", "-cu12", "-cu13")
        ),
        precisions=("fp16", "fp32", "int8", "fp8"),
        form=None,
        device="gpu",
        implementation="onesdaug.engines.tensorrt:TensorRTBackend",
        int8="signed",
        runs_int8=("signed",),
    ),
    "cuda": BackendInfo(
        title="ONNX Runtime",
        extra="cuda",
        packages=("onnxruntime-gpu",),
        precisions=("fp16", "fp32"),
        form="gpu",
        device="gpu",
        implementation="onesdaug.engines.ort:CudaBackend",
    ),
    "cpu": BackendInfo(
        title="ONNX Runtime",
        extra="cpu",
        packages=("onnxruntime",),
        precisions=("fp32", "fp16", "int8"),
        form="cpu",
        device="cpu",
        implementation="onesdaug.engines.ort:CpuBackend",
        int8="requantised",
        runs_int8=("requantised", "unsigned", "signed"),
    ),
    "torch": BackendInfo(
        title="torch",
        extra="torch",
        packages=("torch",),
        precisions=("fp16", "fp32"),
        form="gpu",
        device="either",
        implementation="onesdaug.engines.torch.backend:TorchBackend",
    ),
    "openvino": BackendInfo(
        title="OpenVINO",
        extra="openvino",
        packages=("openvino",),
        precisions=("bf16", "fp32", "int8"),
        form=None,
        device="cpu",
        implementation="onesdaug.engines.openvino.backend:OpenVinoBackend",
        int8="unsigned",
        runs_int8=("unsigned", "requantised"),
    ),
}
PRECISIONS = tuple(dict.fromkeys(p for info in BACKENDS.values() for p in info.precisions))


def backend_info(target: str) -> BackendInfo:
    """Return the table's entry for a backend. An unknown name raises `InputError`."""
    if target not in BACKENDS:
        raise InputError(f"The backend must be {_either(list(BACKENDS))} (got {target!r}).")
    return BACKENDS[target]


def choose_precision(target: str, precision: Precision | None) -> Precision:
    """Return `precision`, or the target's default. Refuse one that the target cannot run."""
    taken = backend_info(target).precisions
    if precision is None or precision in taken:
        return precision or taken[0]
    others = [name for name, info in BACKENDS.items() if precision in info.precisions]
    raise InputError(
        f"The {target} target cannot run {precision}. Give it --precision {_either(list(taken))}, "
        f"or export {precision} with --target {_either(others)}."
    )


def check_runs(target: str, precision: Precision, int8: Int8Form | None) -> None:
    """Refuse a backend that cannot compute an 8-bit graph. Every backend runs the other graphs."""

    def runs(info: BackendInfo) -> bool:
        if precision == "int8":
            return int8 in info.runs_int8
        return precision != "fp8" or precision in info.precisions

    if not runs(backend_info(target)):
        able = [name for name, info in BACKENDS.items() if runs(info)]
        raise InputError(
            f"This bundle's {precision} graphs run on {_either(able)}, and not on {target}. Use "
            f"that backend, or run `onesdaug export --target {target}` again, in "
            f"{_either(list(BACKENDS[target].precisions))}."
        )


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
