"""Time what a user waits for, each in a new process on photos that it has not seen.

    python -m benchmarks.measure_waits GROCERY BUNDLE [--repeats 3]

The bundle has enrolled one other photo, so its graphs are compiled. Each time is the median of the
repeats, but 81 names are enrolled once.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from PIL import Image

from onesdaug.reports.pages import Table, markdown
from tests.support.commands import command
from tests.support.videos import ffmpeg, free_port

_RUN_PACKED = """
import sys, numpy, onnxruntime, PIL.Image
model = onnxruntime.InferenceSession("model.onnx")
model.run(None, {"image": numpy.asarray(PIL.Image.open(sys.argv[1]))[None]})
"""


def timed(words: list[str], is_ready: Callable[[], object] | None = None) -> tuple[float, int]:
    """Return the seconds until a command ends or is ready, and its peak memory in MiB."""
    with TemporaryDirectory() as cache:
        shutil.copytree("cache", cache, dirs_exist_ok=True)
        started, quiet = time.perf_counter(), subprocess.DEVNULL
        given = os.environ | {"XDG_CACHE_HOME": cache}
        process = subprocess.Popen(words, stdout=quiet, stderr=quiet, env=given)
        seconds = None
        while is_ready and not seconds:
            with suppress(httpx.TransportError):
                if is_ready():
                    seconds = time.perf_counter() - started
                    process.terminate()
            time.sleep(0.05)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {words}")
        return seconds or time.perf_counter() - started, usage.ru_maxrss >> 10


def main() -> None:
    """Print a table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grocery", type=os.path.abspath)
    parser.add_argument("bundle", type=os.path.abspath)
    parser.add_argument("--repeats", type=int, default=3)
    given, port, rows = parser.parse_args(), free_port(), []
    grocery, os.environ["ONESDAUG_BUNDLE"] = Path(given.grocery), given.bundle
    photos = sorted(grocery.glob("test/**/*.jpg"))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def row(what: str, line: str, is_ready: Callable[[], object] | None = None) -> None:
        words = command(*line.split()) if line else [sys.executable, "-c", _RUN_PACKED, "small.jpg"]
        found = []
        for _ in range(1 if "support" in line else given.repeats):
            if words[3] == "enroll":
                Path(words[-1]).unlink(missing_ok=True)
            found.append(timed(words, is_ready))
        seconds, peak = np.median(found, 0)
        rows.append([what, f"{seconds:.1f}", f"{peak:.0f}"])

    with TemporaryDirectory() as folder, chdir(folder):
        for name in ("Kiwi", "Leek"):
            Path("two", name).mkdir(parents=True)
            for photo in sorted(grocery.glob(f"train/*/{name}/*.jpg"))[:3]:
                shutil.copy(photo, f"two/{name}")
        shutil.copy(photos[0], "small.jpg")
        Image.open(photos[0]).resize((4000, 3000)).save("large.jpg")
        ffmpeg("-loop 1 -i small.jpg -t 2 -s 1920x1080 -pix_fmt yuv420p clip.mp4")
        first_use = command("enroll", photos[-1], "--label", "other", "--out", "other.zip")
        subprocess.run(
            first_use, env=os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}, check=True
        )
        row("`enroll`, 2 names of 3 photos", "enroll two --out two.zip")
        row("`enroll`, 81 names of 1 photo", f"enroll {grocery / 'support-1.csv'} --out all.zip")
        row("`classify`, one photo", "classify two.zip small.jpg")
        row("`classify`, 12 megapixels among 81 classes", "classify all.zip large.jpg")
        row("`watch`, two seconds of 1080p", "watch clip.mp4 two.zip")
        teach = f"teach {grocery / 'test'} --out new.zip --port {port}"
        first = f"`teach`, the first questions of {len(photos)} photos"
        row(first, teach, lambda: client.get("/images?view=ask").json()["images"])
        row("`serve`, until ready", f"serve all.zip --port {port}", lambda: client.get("/ready"))
        row("`pack`", "pack all.zip --out model.onnx")
        row("The packed file, loaded and run once", "")
    print(markdown([Table(["Wait", "Seconds", "Peak MiB"], rows)]))


if __name__ == "__main__":
    main()
