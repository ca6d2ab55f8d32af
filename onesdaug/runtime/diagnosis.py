"""What this machine has, and whether a bundle can run on it."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import psutil

from onesdaug import __version__
from onesdaug.bundle import Bundle, Target
from onesdaug.engines.cuda import CudaMemory, NoGpuError, describe_gpu, driver_version, gpu_memory
from onesdaug.engines.host import cpu_flags, describe_cpu
from onesdaug.engines.table import BACKENDS
from onesdaug.errors import OnesdaugError, install_command
from onesdaug.progress import Progress
from onesdaug.runtime.chain import Chain

_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "absent", "problem"]
    """What is absent is a problem only where a bundle needs it."""
    detail: str
    """Of a problem, with its remedy."""


def _installed(*names: str) -> list[str]:
    found = []
    for name in names:
        try:
            found.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            continue
    return found


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def examine_machine() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    yield Finding("onesdaug", "ok", f"{__version__} on {system}")
    cpu = [describe_cpu(), " ".join(cpu_flags()), f"{_gib(psutil.virtual_memory().available)} free"]
    yield Finding("CPU", "ok", ", ".join(filter(None, cpu)))
    release = re.search(r"\d+\.\d+(\.\d+)?", _DRIVER.read_text()) if _DRIVER.exists() else None
    try:
        gpu, (free, total) = describe_gpu(), gpu_memory()
    except OnesdaugError as error:
        advice = "Install the `trt`, `cuda` or `torch` extra, and check that nvidia-smi works."
        yield Finding("driver", "ok" if release else "absent", release[0] if release else "")
        if isinstance(error, NoGpuError):
            yield Finding("GPU", "absent", f"None can be used: {error}. {advice}")
        else:
            yield Finding("GPU", "problem", str(error))
    else:
        yield Finding(
            "driver", "ok", f"{release[0] + ', ' if release else ''}CUDA {driver_version()}"
        )
        yield Finding("GPU", "ok", f"{gpu}, {_gib(free)} free of {_gib(total)}")
    libraries: dict[str, tuple[tuple[str, ...], str]] = {
        "cuda-bindings": (("cuda-bindings",), "trt")
    }
    for info in BACKENDS.values():  # Two backends can share a library, in different builds.
        others = libraries.get(info.title, ((), ""))[0]
        libraries[info.title] = (info.packages + others, info.extra)
    for name, (packages, extra) in libraries.items():
        found = _installed(*packages)
        if name == "ONNX Runtime" and len(found) > 1:
            remedy = f"Uninstall both, then run: {install_command('cuda')}"
            yield Finding(name, "problem", f"{' and '.join(found)} overwrite each other. {remedy}")
        elif found:
            yield Finding(name, "ok", ", ".join(found))
        else:
            yield Finding(name, "absent", f"If you need it: {install_command(extra)}")


def examine_bundle(
    folder: Path, target: Target | None, progress: Progress, *, trial: bool
) -> Iterator[Finding]:
    """Up to the first problem. With `trial`, every graph loads, passes its probe and runs."""
    step = "bundle"
    try:
        bundle = Bundle.open(folder)
        manifest = bundle.manifest
        about = f"{manifest.recipe.name} for {manifest.target}, {manifest.weights} weights"
        yield Finding(step, "ok", f"{folder}: {about}")
        step = "files"
        yield _files(bundle, progress)
        step = "backend"
        with Chain(bundle, target, 1, progress) as chain:
            facts = chain.facts
            runs = f"{facts.backend} {facts.version} on {facts.device}, in {facts.precision()}"
            yield Finding(step, "ok", runs)
            step = "memory"
            yield _room(chain)
            step = "trial"
            if trial:
                yield _trial(chain)
    except OnesdaugError as error:
        yield Finding(step, "problem", str(error))


def _files(bundle: Bundle, progress: Progress) -> Finding:
    files = bundle.manifest.files
    for done, file in enumerate(files):
        progress.update("checking the files", done, len(files))
        bundle.path(file, verify=True)
    return Finding("files", "ok", f"all {len(files)} match their digests")


def _room(chain: Chain) -> Finding:
    backend = chain.device.backend
    graphs = chain.bundle.manifest.graphs.values()
    weights = sum(file.size for graph in graphs for file in backend.files(graph))
    on_gpu = isinstance(backend.memory, CudaMemory)
    free = gpu_memory()[0] if on_gpu else psutil.virtual_memory().available
    figures = f"the weights take {_gib(weights)}, and {_gib(free)} is free"
    if weights > free:
        raise OnesdaugError(
            f"It does not fit: {figures}. Close other programs, or export with --recipe fast or "
            "--generator none."
        )
    return Finding("memory", "ok", figures)


def _trial(chain: Chain) -> Finding:
    chain.warm_up(chain.bundle.settings())
    used = _gib(chain.device.backend.memory.in_use())
    return Finding("trial", "ok", f"the graphs match their probes, and one image ran in {used}")
