"""The child process that turns one ONNX file into one engine. Its job is JSON on standard input."""

from __future__ import annotations

import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from polygraphy import config
from polygraphy.backend.trt import (
    CreateConfig,
    Profile,
    engine_bytes_from_network,
    network_from_onnx_path,
)
from polygraphy.logger import G_LOGGER

from onesdaug.engines.build import HAS_FP32_PRODUCTS


def configure(job: dict[str, Any], builder: Any, network: Any) -> Any:
    """Return the TensorRT builder configuration for a job's input shapes and target cards."""
    profile = Profile()
    for name, (smallest, tuned, largest) in job["profile"].items():
        profile.add(name, smallest, tuned, largest)
    if not config.USE_TENSORRT_RTX:
        return CreateConfig(profiles=[profile])(builder, network)
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    cards = {"use_gpu": job["current_gpu"], "compute_capabilities": job["capabilities"]}
    settings = CreateConfigRTX(profiles=[profile], **cards)(builder, network)
    # Otherwise an engine may allocate as it runs, which a CUDA graph cannot capture.
    settings.set_flag(import_module("tensorrt_rtx").BuilderFlag.REQUIRE_USER_ALLOCATION)
    return settings


def _has_fp32_products(network: Any) -> bool:
    trt = import_module("tensorrt_rtx")
    return any(
        layer.type == trt.LayerType.MATRIX_MULTIPLY and layer.get_input(0).dtype == trt.float32
        for layer in network
    )


def build(job: dict[str, Any]) -> None:
    """Build the engine for a job from `build.build_job`, and write it to `job["engine"]`."""
    # TensorRT's notes, which give the engine's memory, arrive as verbose messages of this module.
    G_LOGGER.module_severity = {
        "": G_LOGGER.WARNING,
        str(Path("backend/trt/util.py")): G_LOGGER.VERBOSE,
    }
    # Strongly typed: each layer's precision is the one in the ONNX file, and no flag sets it.
    network = network_from_onnx_path(job["onnx"], strongly_typed=True)
    if job["refuse_fp32_products"] and _has_fp32_products(network[1]):
        sys.exit(HAS_FP32_PRODUCTS)  # On Turing they fail to build, or build and give zeros.
    Path(job["engine"]).write_bytes(engine_bytes_from_network(network, partial(configure, job)))


if __name__ == "__main__":
    build(json.load(sys.stdin))
