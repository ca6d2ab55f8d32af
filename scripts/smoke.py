#!/usr/bin/env python3
"""Try each installed GPU backend on an exported pocket bundle, and say how each one ended.

It needs only the packages that run a bundle. Each backend has a process of its own, in which every
graph must pass its probe, and the denoising loop is recorded as a CUDA graph and replayed.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def installed_targets() -> list[str]:
    """Return the GPU targets that this Python has packages for, the fastest first."""
    packages = {package.name.lower().replace("_", "-") for package in distributions()}
    found = {
        "trt": find_spec("polygraphy") and (find_spec("tensorrt_rtx") or find_spec("tensorrt")),
        "torch": find_spec("torch") and find_spec("onnx_ir"),
        "cuda": "onnxruntime-gpu" in packages,
    }
    return [name for name, present in found.items() if present]


def onesdaug(*arguments: object, deadline: float) -> str:
    """Run a `onesdaug` command, and return its standard output.

    It raises `subprocess.SubprocessError` if the command fails or runs past `deadline`.
    """
    return subprocess.run(
        [sys.executable, "-m", "onesdaug", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=deadline - time.monotonic(),
        check=True,
    ).stdout


def try_target(target: str, pocket: Path, limit: float, *, rehearse: bool) -> tuple[bool, str]:
    """Run a copy of the bundle on `target`. Return whether it passed, and a report."""
    started = time.monotonic()
    run = partial(onesdaug, deadline=started + limit)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bundle = shutil.copytree(pocket, Path(scratch, "b"), ignore=shutil.ignore_patterns("cache"))
        backend = "cpu" if rehearse and target != "torch" else target
        quick = ["--noise", 0.25, "--repeats", 3, "--batch-size", 1, "--json"]
        try:
            if target == "trt" and not any(bundle.glob("engines/*.engine")):
                run("build", "--bundle", bundle)
            found = json.loads(run("bench", "--bundle", bundle, "--backend", backend, *quick))
        except subprocess.TimeoutExpired:
            return False, f"{target}: STOPPED after {limit:g} s. Give it more with --limit."
        except subprocess.CalledProcessError as error:
            said = "\n".join(error.stderr.splitlines()[-12:])
            return False, f"{target}: FAILED with status {error.returncode}\n{said}"
    return True, (
        f"{target}: passed in {time.monotonic() - started:.0f} s, with {found['backend']} on "
        f"{found['device']}"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Try every installed GPU backend, print the reports, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pocket", type=Path, help="the bundle, exported for trt, cuda or torch")
    parser.add_argument("--limit", type=float, default=55, help="the seconds for a backend")
    parser.add_argument("--rehearse", action="store_true", help="let the CPU stand in for a GPU")
    options = parser.parse_args(arguments)
    if not (options.pocket / "manifest.json").is_file():
        parser.error(f"{options.pocket} is not a bundle. Export one with --recipe pocket")
    if not (targets := installed_targets()):
        parser.error('no GPU backend is installed. Run: pip install ".[trt]"')
    attempt = partial(
        try_target, pocket=options.pocket, limit=options.limit, rehearse=options.rehearse
    )
    with ThreadPoolExecutor() as pool:  # All at once, since nothing here is a measurement.
        endings = list(pool.map(attempt, targets))
    print(*(report for _, report in endings), sep="\n")
    return int(not all(passed for passed, _ in endings))


if __name__ == "__main__":
    sys.exit(main())
