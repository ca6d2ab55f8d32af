"""The stock encoder through OpenVINO, converted and compiled at its defaults.

A process of its own converts the model first, so that the timed one holds no torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from typing_extensions import override

from onesdaug.bench.timing import BenchJob, Lap, NoiseLevel, System, SystemInfo, versions
from onesdaug.bundle import Bundle
from onesdaug.engines.host import HostMemory, describe_cpu, thread_limit
from onesdaug.engines.openvino import ov
from onesdaug.errors import BackendError
from onesdaug.inputs.images.resizing import fit


def _path(job: BenchJob, name: str) -> Path:
    return job.scratch / f"openvino-{name}.xml"


def convert(job: BenchJob, name: str, module: Any, *examples: Any) -> None:
    """Save a torch module as OpenVINO's converter gives it, with its weights still in FP32."""
    if job.on_gpu:
        raise BackendError(
            "The openvino peer runs only on the CPU, but onesdaug ran on a GPU. Add --backend cpu."
        )
    model = ov.convert_model(module.eval(), example_input=examples)
    ov.save_model(model, _path(job, name), compress_to_fp16=False)


def compile_converted(job: BenchJob, name: str) -> Any:
    """Compile a model that `convert` saved, for the CPU, at defaults but for the job's threads."""
    threads = {"INFERENCE_NUM_THREADS": thread_limit()} if job.threads else {}
    return ov.compile_model(_path(job, name), "CPU", threads)


def describe(compiled: Any, note: str | None = None) -> SystemInfo:
    """Return the `SystemInfo` of an OpenVINO peer, with the precision that OpenVINO chose."""
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return SystemInfo(
        backend="openvino",
        version=versions("openvino")["openvino"],
        device=describe_cpu(),
        on_gpu=False,
        precision={"f32": "fp32", "f16": "fp16"}.get(precision, precision),
        libraries=versions("torch", "transformers", "diffusers"),
        note=note,
    )


def convert_models(bundle: Bundle, job: BenchJob) -> None:
    """Convert the original models that the job needs to OpenVINO, into its scratch folder."""
    import torch

    from onesdaug.bench.peers.openvino_pipeline import convert_pipeline
    from onesdaug.bench.peers.transformers import StockEncoder

    if job.generates:
        convert_pipeline(bundle, job)
    else:
        side = bundle.preprocessing.crop
        images = torch.zeros(2, side, side, 3, dtype=torch.uint8)
        convert(job, "encoder", StockEncoder(bundle), images)


class OpenVinoEncoderPeer(System):
    """The original encoder run by OpenVINO, after `convert_models` has saved it."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._how, self._compiled = bundle.preprocessing, compile_converted(job, "encoder")
        self.about = describe(self._compiled)

    @override
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        return self._compiled(np.stack([fit(image, self._how) for image in images]))[0]

    @override
    def in_use(self) -> int:
        return HostMemory().in_use()
