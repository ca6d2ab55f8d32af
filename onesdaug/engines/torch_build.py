"""Checking whether the installed torch can use the GPU, without the slow import of torch."""

from __future__ import annotations

import runpy
from importlib.util import find_spec
from pathlib import Path

from onesdaug.engines.cuda import driver_cuda


def why_torch_misses_gpu() -> str | None:
    """Return the cause and its remedy if there is an NVIDIA driver that torch cannot use."""
    spec, driver = find_spec("torch"), driver_cuda()
    if not (spec and spec.origin and driver):
        return None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if build["cuda"] and int(build["cuda"].partition(".")[0]) <= driver[0]:
        return None
    made_for = f"CUDA {build['cuda']}" if build["cuda"] else "the CPU only, as pip's is on Windows"
    return (
        f"torch {build['__version__']} is built for {made_for}, so `train`, `adapt`, the bench's "
        f"peers and the torch backend cannot use the GPU. Install its build for CUDA {driver[0]}, "
        "with the command that PyTorch's installation page gives."
    )
