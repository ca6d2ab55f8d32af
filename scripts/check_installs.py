#!/usr/bin/env python
"""Build the wheel, install each CPU extra alone in a new environment, and run its job there.

    python scripts/check_installs.py
    python scripts/check_installs.py --only cpu openvino --versions newest    # what CI runs

The tests run in one environment that has every extra at its newest version, so they cannot show a
missing dependency or a lower bound that is too low. One job downloads the `edge` encoder, and the
environments with torch take 6 GB each. It needs uv, which the `dev` extra installs.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests" / "stored" / "version-4.tar.xz"
"""Small bundles and images, so that the jobs that only run a bundle need no export."""
VERSIONS = ("newest", "lowest", "3.10")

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
_WRITE_VIDEO = """
import av, PIL.Image
with av.open("video.mp4", "w") as video:
    stream = video.add_stream("mpeg4", 5)
    frame = av.VideoFrame.from_image(PIL.Image.open("queries/coat.png").convert("RGB"))
    video.mux([*stream.encode(frame), *stream.encode()])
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
        "onesdaug export --recipe edge",
        "onesdaug enroll support --out new.zip",
        "onesdaug classify new.zip queries",
        f"python -c {shlex.quote(_WRITE_VIDEO)}",
        "onesdaug watch video.mp4 new.zip",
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


def run(*command: object, cwd: Path = ROOT) -> None:
    """Run a command quietly. If it fails, `subprocess.CalledProcessError` has its output."""
    subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=True,
    )


def check(wheel: Path, extras: str, versions: str, oldest_python: str) -> None:
    """Install the wheel with these extras in a new environment, and run their job."""
    uv = [sys.executable, "-m", "uv"]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        python = oldest_python if versions == "3.10" else sys.executable
        run(*uv, "venv", "--python", python, folder / "env")
        install = [*uv, "pip", "install", "--python", programs / "python"]
        if versions == "lowest":  # Read from there, our dependencies count as direct ones.
            listed = [word for extra in extras.split(",") for word in ("--extra", extra)]
            run(*install, "--resolution", "lowest-direct", "-r", "pyproject.toml", *listed)
        run(*install, f"{wheel}[{extras}]")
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
    parser.add_argument("--oldest-python", default="3.10", help="its path, if uv cannot find it")
    given, failures = parser.parse_args(), 0
    with TemporaryDirectory() as scratch:
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", scratch)
        (wheel,) = Path(scratch).glob("*.whl")
        for extras in given.only:
            # PyAV needs Python 3.11.
            for versions in (v for v in given.versions if v != "3.10" or "watch" not in extras):
                started = time.monotonic()
                try:
                    check(wheel, extras, versions, given.oldest_python)
                except subprocess.CalledProcessError as error:
                    failures += 1
                    said = "\n".join(error.stdout.splitlines()[-15:])
                    print(f"{extras}, {versions}: FAILED in {shlex.join(error.cmd)}\n{said}")
                else:
                    print(f"{extras}, {versions}: ok in {time.monotonic() - started:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
