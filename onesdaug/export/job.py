"""Exporting a bundle, with every quick check before the large libraries are imported."""

from __future__ import annotations

import logging
import platform
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import replaceable_models
from onesdaug.bundle.manifest import Precision, Target
from onesdaug.bundle.recipe import Recipe, Role
from onesdaug.engines.build import Builder, Flavour, find_builder
from onesdaug.engines.host import cpu_flags
from onesdaug.engines.table import backend_info, choose_precision
from onesdaug.errors import ONNX_WRITERS, InputError, require
from onesdaug.inputs.reader import DEFAULT_READER, Reader

log = logging.getLogger(__name__)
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


_GRAPHS = ("upscale", "condition", "perturb", "denoise", "decode", "encode", "text")


def export_bundle(
    recipe: Recipe,
    target: Target | None,
    folder: Path,
    *,
    precision: Precision | None = None,
    keep_fp32: Collection[str] = (),
    samples: Path | None = None,
    reader: Reader = DEFAULT_READER,
    max_batch: int | None = None,
    random: Collection[Role] = (),
    tensorrt: Flavour = "auto",
    gpu: str | None = None,
) -> Bundle:
    """Make or update the bundle in `folder`. The arguments are those of `onesdaug export`.

    The models in `random` are built with random weights.
    """
    for name in keep_fp32:
        if name not in _GRAPHS:
            raise InputError(f"--keep-fp32 takes {', '.join(_GRAPHS)} (got {name!r}).")
    if reader != DEFAULT_READER and not samples:
        raise InputError(
            "For export, --bit-depth, --include and --exclude say how to read --samples. Give that "
            "folder, or leave them out."
        )
    if not target and recipe.generates:
        raise InputError(
            f"The {recipe.name} recipe needs a --target: trt for an RTX card, or openvino for a "
            "CPU. To classify photos with one strong encoder, give --recipe edge."
        )
    if not target:
        target = fastest_target()
        log.info(f"Target: {target}, the fastest CPU runtime that is installed.")
    choose_precision(target, precision)
    builder = builder_for(target, tensorrt, gpu)
    if recipe.generates:
        require("export", "Exporting a generator")
    require("cpu", "Exporting", also=ONNX_WRITERS)
    if (info := backend_info(target)).device != "gpu":  # Export checks on its own kernels.
        require(info.extra, f"The {target} target")
    from onesdaug.export.pipeline import export

    return export(
        recipe.model_copy(update={"encoder": recipe.encoder.with_default_fit()}),
        target,
        folder,
        builder=builder,
        precision=precision,
        keep_fp32=keep_fp32,
        max_batch=max_batch,
        random=random,
        sample_folder=samples,
        reader=reader,
    )


def choose_random_models(recipe: Recipe, named: Collection[Role]) -> frozenset[Role]:
    """Return the models that `--random-weights` stands in for: those that the user did not name."""
    if roles := replaceable_models(recipe).difference(named):
        return roles
    raise InputError(
        "--random-weights stands in for the models of the paper, fast and turbo recipes that you "
        "do not name, and this export has none. Leave it out, or use --recipe paper."
    )


def builder_for(target: Target, tensorrt: Flavour, gpu: str | None) -> Builder | None:
    """Return the engine builder for the `trt` target. Any other has none, and refuses a `gpu`."""
    if gpu and target != "trt":
        raise InputError(f"--gpu is for TensorRT's engines. Leave it out for --target {target}.")
    return find_builder(tensorrt, gpu) if target == "trt" else None
