"""Every backend, described once. The command line, export, `doctor` and Ray read this table.

It imports nothing heavy, so that `--help` stays quick.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from onesdaug.errors import InputError

if TYPE_CHECKING:
    from onesdaug.bundle import Bundle
    from onesdaug.bundle.manifest import Form, Graph, Int8Form, Precision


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
    """The form of INT8 that its kernels take: see `export/quantize/schemes.py`."""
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


def check_runs(target: str, bundle: Bundle) -> None:
    """Refuse a backend that cannot compute a bundle's 8-bit graphs. Every backend runs the rest."""
    wanted = backend_info(target)
    for graph in bundle.manifest.graphs.values():
        if not _runs(wanted, graph):
            able = [name for name, info in BACKENDS.items() if _runs(info, graph)]
            remedy = bundle.how_to_export(f"--target {target} --precision {wanted.precisions[0]}")
            raise InputError(
                f"This bundle's {graph.precision} graphs run on {_either(able)}, and not on "
                f"{target}. Use that backend, or {remedy}. Enrolments work with the new bundle as "
                "they are."
            )


def _runs(info: BackendInfo, graph: Graph) -> bool:
    if graph.precision == "int8":
        return graph.int8_form in info.runs_int8
    return graph.precision != "fp8" or graph.precision in info.precisions


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
