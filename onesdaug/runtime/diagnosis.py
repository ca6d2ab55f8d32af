"""What this machine has, and whether a bundle can run on it."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import psutil

from onesdaug import __version__, progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import describe_weights
from onesdaug.bundle.manifest import Target
from onesdaug.engines.cuda import (
    CudaMemory,
    NoGpuError,
    OldDriverError,
    describe_gpu,
    driver_cuda,
    driver_version,
    gpu_memory,
    why_torch_misses_gpu,
)
from onesdaug.engines.host import cpu_flags, describe_cpu
from onesdaug.engines.table import BACKENDS
from onesdaug.engines.tensorrt import TensorRTBackend
from onesdaug.errors import OnesdaugError
from onesdaug.installation import install_command
from onesdaug.runtime.chain import Chain

_DRIVER = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Finding:
    """One line of `onesdaug doctor`: what was checked, and how it stands."""

    name: str
    status: Literal["ok", "absent", "problem"]
    """The verdict. Something absent is a problem only where a bundle needs it."""
    detail: str
    """What was found. For a problem, it includes the remedy."""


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
    """Yield a finding for the system, the CPU, the driver, the GPU and each backend's library."""
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    yield Finding("onesdaug", "ok", f"{__version__} on {system}")
    cpu = [describe_cpu(), " ".join(cpu_flags()), f"{_gib(psutil.virtual_memory().available)} free"]
    yield Finding("CPU", "ok", ", ".join(filter(None, cpu)))
    yield from _driver_and_gpu()
    libraries: dict[str, tuple[tuple[str, ...], str]] = {
        "cuda-bindings": (("cuda-bindings",), "trt")
    }
    for info in BACKENDS.values():  # Two backends can share a library, in different builds.
        others = libraries.get(info.title, ((), ""))[0]
        libraries[info.title] = (info.packages + others, info.extra)
    for name, (packages, extra) in libraries.items():
        if not (found := _installed(*packages)):
            yield Finding(name, "absent", f"If you need it: {install_command(extra)}")
        elif fault := _fault_of(name, found):
            yield Finding(name, "problem", fault)
        else:
            yield Finding(name, "ok", ", ".join(found))


def _driver_and_gpu() -> Iterator[Finding]:
    text = _DRIVER.read_text("utf-8") if _DRIVER.exists() else ""
    release = re.findall(r"\d+\.\d+(?:\.\d+)?", text)[:1]
    driver = ", ".join(release + [f"CUDA {driver_version()}"] * bool(driver_cuda()))
    try:
        gpu, (free, total) = describe_gpu(), gpu_memory()
        found = Finding("GPU", "ok", f"{gpu}, {_gib(free)} free of {_gib(total)}")
    except OldDriverError as error:
        yield Finding("driver", "problem", f"The GPU cannot be used, because {error}.")
        yield Finding("GPU", "absent", "None can be used with this driver.")
        return
    except NoGpuError as error:
        advice = "Install the `trt`, `cuda` or `torch` extra, and check that nvidia-smi works."
        found = Finding("GPU", "absent", f"None can be used: {error}. {advice}")
    except OnesdaugError as error:
        found = Finding("GPU", "problem", str(error))
    yield Finding("driver", "ok" if driver else "absent", driver)
    yield found


def _fault_of(library: str, found: list[str]) -> str | None:
    """Return why a library's installed packages would fail, with the remedy, or else None."""
    if library == "ONNX Runtime" and len(found) > 1:
        remedy = f"Uninstall both, then run: {install_command('cuda')}"
        return f"{' and '.join(found)} overwrite each other. {remedy}"
    driver = driver_cuda()
    if driver and driver < (13, 0) and any("-cu13 " in package for package in found):
        return (
            f"It is built for CUDA 13, and the driver supports {driver_version()}. Update the "
            "driver to release 580 or later, or install a -cu12 extra in a new environment."
        )
    return why_torch_misses_gpu() if library == "torch" else None


def examine_bundle(folder: Path, target: Target | None, *, trial: bool) -> Iterator[Finding]:
    """Check a bundle's manifest, files, backend and memory, stopping at the first problem.

    With `trial`, every graph also loads, passes its probe and runs.
    """
    step = "bundle"
    try:
        bundle = Bundle.open(folder)
        manifest = bundle.manifest
        weights = describe_weights(manifest.random_graphs)
        about = f"{manifest.recipe.title} for {manifest.target}, {weights}"
        yield Finding(step, "ok", f"{folder}: {about}")
        step = "files"
        yield _files(bundle)
        step = "backend"
        with Chain(bundle, target, 1, allow_random=True) as chain:
            info = chain.run_info
            runs = f"{info.backend} {info.version} on {info.device}, in {info.precision()}"
            yield Finding(step, "ok", runs)
            step = "memory"
            yield _room(chain)
            step = "trial"
            if trial:
                yield _trial(chain)
    except OnesdaugError as error:
        yield Finding(step, "problem", str(error))


def _files(bundle: Bundle) -> Finding:
    files = bundle.manifest.files
    for done, file in enumerate(files):
        progress.update("checking the files", done, len(files))
        bundle.path(file, verify=True)
    return Finding("files", "ok", f"all {len(files)} match their digests")


def _room(chain: Chain) -> Finding:
    backend = chain.device.backend
    graphs = chain.bundle.manifest.graphs.values()
    on_gpu = isinstance(backend.memory, CudaMemory)
    free = gpu_memory()[0] if on_gpu else psutil.virtual_memory().available
    needed = sum(file.size for graph in graphs for file in backend.files(graph))
    figures = f"the weights take {_gib(needed)}"
    if isinstance(backend, TensorRTBackend) and (built := chain.bundle.manifest.engine_bytes):
        figures = (
            f"by the builder's figures the engines take {_gib(built)} at their largest batch, "
            f"which is {chain.bundle.max_batch}"
        )
        if chain.bundle.max_batch == 1:
            needed = built
        elif needed < free < built:  # Working memory is allocated for the batch that really runs.
            figures += " (too much: keep --batch-size low, or export with --max-batch 1)"
    figures += f", and {_gib(free)} is free"
    if needed > free:
        raise OnesdaugError(
            f"It does not fit: {figures}. Close other programs, or export with --recipe fast, "
            "--precision int8 or --generator none."
        )
    return Finding("memory", "ok", figures)


def _trial(chain: Chain) -> Finding:
    settings, started = chain.bundle.settings(), time.monotonic()
    chain.load(settings, upscalers=True)
    seconds = time.monotonic() - started
    chain.warm_up(settings)
    if chain.bundle.reads_names:
        chain.text_encoder.encode(["a photo of a cat."])
    used = _gib(chain.device.backend.memory.in_use())
    found = f"the graphs match their probes and loaded in {seconds:.1f} s"
    return Finding("trial", "ok", f"{found}, and one image ran in {used}")
