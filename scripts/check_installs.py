#!/usr/bin/env python
"""Build the wheel, install each CPU extra alone in a new environment, and run its job there.

    python scripts/check_installs.py
    python scripts/check_installs.py --only cpu openvino,serve,watch --versions newest    # as CI

The tests run on one Python with every extra, so they cannot show a missing dependency, a lower
bound that is too low, or a release that only another Python gets. Each extra is tried three times:

- `newest`: the newest Python that all its packages have wheels for, and their newest versions.
- `oldest`: the oldest such Python.
- `lowest`: our lower bounds, on Python 3.11.

One job downloads the `edge` encoder, and the environments with torch take 6 GB each. It needs uv,
which the `dev` extra installs. micromamba installs any Python that uv cannot find.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests" / "stored" / "version-4.tar.xz"
"""Small bundles and images, so that the jobs that only run a bundle need no export."""
VERSIONS = ("newest", "oldest", "lowest")
UV = [sys.executable, "-m", "uv"]

_SERVE = """
import json, subprocess, sys, time, urllib.request as web
serve = "serve classes.zip --bundle bundle --port 8642".split()
server, opener = subprocess.Popen([sys.executable, "-m", "onesdaug", *serve]), web.build_opener(
    web.ProxyHandler({}))
image, kind = open("queries/coat.png", "rb").read(), {"Content-Type": "image/png"}
try:
    for _ in range(120):
        try:
            reply = opener.open(web.Request("http://127.0.0.1:8642/classify", image, kind))
            break
        except OSError:
            time.sleep(0.5)
    assert json.load(reply)["predictions"][0]["scores"]
finally:
    server.terminate()
    server.wait()
"""
_WRITE_HEIC = """
import PIL.Image, pillow_heif
pillow_heif.from_pillow(PIL.Image.open("queries/coat.png").convert("RGB")).save("coat.heic")
"""


def _on_a_device(backend: str) -> list[str]:
    options = f"--bundle edge --backend {backend}"
    return [
        f"onesdaug doctor {options}",
        f"onesdaug enroll support --out new.zip --describe coat=cape {options}",
        f"onesdaug classify new.zip queries {options}",
        f"onesdaug infer episode.json --bundle bundle --backend {backend} --report report.html",
    ]


JOBS = {
    "demo": ["onesdaug demo --out demo"],
    "cpu": [*_on_a_device("cpu"), "onesdaug pack edge.zip --bundle edge --out model.onnx"],
    "openvino": [*_on_a_device("openvino"), "onesdaug classify int8.zip queries --bundle int8"],
    "openvino,serve,watch": [
        f"python {shlex.quote(str(ROOT / 'scripts/follow_short_way.py'))}",
        "onesdaug doctor",
        f"pytest --noconftest {shlex.quote(str(ROOT / 'tests/inputs/test_video_matrix.py'))}",
    ],
    "cpu,serve": [f"python -c {shlex.quote(_SERVE)}"],
    "cpu,plot": ["onesdaug bench --bundle bundle --noise 0.25 --repeats 1 --plot bench.png"],
    "cpu,heic": [
        f"python -c {shlex.quote(_WRITE_HEIC)}",
        "onesdaug classify classes.zip coat.heic --bundle bundle",
    ],
    "cpu,logistic": ["onesdaug infer episode.json --bundle bundle --head logistic"],
    "cpu,ray": ["onesdaug augment queries --out shared --bundle bundle --ray local"],
    "torch": _on_a_device("torch"),
    "export,cpu,openvino": [
        "onesdaug demo --out demo",
        "onesdaug export --target openvino --recipe pocket --precision int8 --samples demo",
        "onesdaug infer demo/episode.json",
    ],
}
"""The commands that must succeed with only these extras installed."""


def run(*command: object, cwd: Path = ROOT) -> str:
    """Run a command, and return its output. If it fails, `CalledProcessError` has that."""
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=True,
    ).stdout


def _requirements(extras: str) -> list[str]:
    return ["pyproject.toml", *(word for extra in extras.split(",") for word in ("--extra", extra))]


def has_wheels(extras: str, minor: int) -> bool:
    """Return whether these extras install on Python 3.`minor` with no compiler."""
    options = ["--only-binary", ":all:", "--python-version", f"3.{minor}"]
    try:
        run(*UV, "pip", "compile", *_requirements(extras), *options)
    except subprocess.CalledProcessError as error:
        if "No solution found" not in error.stdout:
            raise
        return False
    return True


def python_version(extras: str, versions: str) -> str:
    """Return the version of Python for one of `VERSIONS`."""
    if versions == "oldest":
        return "3.11" if "watch" in extras else "3.10"  # PyAV needs 3.11.
    if versions == "lowest":
        return "3.11"
    return f"3.{next(minor for minor in count(14) if not has_wheels(extras, minor + 1))}"


def find_python(version: str) -> str:
    """Return the path of a Python of this version, after installing it if there is none."""
    with suppress(subprocess.CalledProcessError):
        return run(*UV, "--quiet", "python", "find", "--system", version).strip()
    prefix = Path(sys.prefix, f"python-{version}")
    if not prefix.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"Python {version} is missing. Put it on the PATH, or install micromamba.")
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", f"python={version}")
    return str(prefix)


def check(wheel: Path, extras: str, python: str, *, lowest: bool) -> None:
    """Install the wheel with these extras in a new environment, and run their job."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        run(*UV, "venv", "--python", find_python(python), folder / "env")
        install = [*UV, "pip", "install", "--python", programs / "python"]
        if lowest:  # Read from there, our dependencies count as direct ones.
            run(*install, "--resolution", "lowest-direct", "-r", *_requirements(extras))
        runs_tests = any(line.startswith("pytest") for line in JOBS[extras])
        run(*install, f"{wheel}[{extras}]", *["pytest"] * runs_tests)
        with tarfile.open(STORED) as archive:
            archive.extractall(folder, filter="data")
        for line in JOBS[extras]:
            program, *arguments = shlex.split(line)
            run(programs / program, *arguments, cwd=folder)


def main() -> int:
    """Check each chosen install, print how it ended, and return the exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="EXTRAS")
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=VERSIONS)
    given, failures = parser.parse_args(), 0
    with TemporaryDirectory() as scratch:
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", scratch)
        (wheel,) = Path(scratch).glob("*.whl")
        for extras in given.only:
            for versions in given.versions:
                started, python = time.monotonic(), python_version(extras, versions)
                name = f"{extras}, {versions}, Python {python}"
                try:
                    check(wheel, extras, python, lowest=versions == "lowest")
                except subprocess.CalledProcessError as error:
                    failures += 1
                    said = "\n".join(error.stdout.splitlines()[-15:])
                    print(f"{name}: FAILED in {shlex.join(error.cmd)}\n{said}", flush=True)
                else:
                    print(f"{name}: ok in {time.monotonic() - started:.0f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
