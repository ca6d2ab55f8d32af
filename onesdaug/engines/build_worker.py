"""The child process that turns one ONNX file into one engine. Its job is JSON on standard input."""

from __future__ import annotations

import json
import sys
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


def build(job: dict[str, Any]) -> None:
    G_LOGGER.module_severity = G_LOGGER.WARNING
    profile = Profile()
    for name, (smallest, tuned, largest) in job["profile"].items():
        profile.add(name, smallest, tuned, largest)
    if config.USE_TENSORRT_RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        settings = CreateConfigRTX(profiles=[profile], use_gpu=job["current_gpu"])
    else:
        settings = CreateConfig(profiles=[profile])
    # Strongly typed: each layer's precision is the one in the ONNX file, and no flag sets it.
    network = network_from_onnx_path(job["onnx"], strongly_typed=True)
    Path(job["engine"]).write_bytes(engine_bytes_from_network(network, settings))


if __name__ == "__main__":
    build(json.load(sys.stdin))
