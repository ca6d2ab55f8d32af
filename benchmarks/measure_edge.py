"""Time `classify` on large photos, beside the encoder alone.

    python benchmarks/measure_edge.py PHOTOS --bundle DIR

The photos are enlarged to 12 megapixels and given a sensor's grain, so that each is a JPEG of about
2.5 MB.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageChops

from onesdaug.bundle import Bundle
from onesdaug.inputs.folders.listing import walk
from onesdaug.runtime.chain import Chain

COUNT, SIZE = 200, (4000, 3000)


def seconds_of(work: Callable[[], object], repeats: int = 1) -> list[float]:
    """Return the time of each of several runs."""
    found = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        found.append(time.perf_counter() - started)
    return found


def write_photos(source: Path, folder: Path) -> None:
    """Write the large photos, and two classes of examples."""
    grain = np.random.default_rng(0).normal(128, 3.5, SIZE[::-1]).astype(np.uint8)
    grey = Image.fromarray(grain).convert("RGB")
    for name in ("new", "examples/a", "examples/b"):
        (folder / name).mkdir(parents=True)
    for number, path in enumerate(islice(walk(source), COUNT)):
        large = Image.open(path).convert("RGB").resize(SIZE, Image.Resampling.BILINEAR)
        ImageChops.add(large, grey, offset=-128).save(folder / "new" / f"{number}.jpg", quality=90)
        if number < 10:
            shutil.copy(path, folder / "examples" / "ab"[number % 2])


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--bundle", type=Path, required=True)
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder, bundle = Path(scratch), Bundle.open(given.bundle.absolute())
        write_photos(given.photos, folder)

        def run(line: str) -> None:
            command = [
                sys.executable,
                "-m",
                "onesdaug",
                *line.split(),
                "--bundle",
                str(bundle.folder),
            ]
            empty_cache = os.environ | {"XDG_CACHE_HOME": scratch}
            subprocess.run(command, cwd=folder, env=empty_cache, check=True, capture_output=True)

        run("enroll examples --out classes.zip")
        with Chain(bundle) as chain:
            settings = bundle.settings()
            image = [chain.prepare(Image.open(folder / "new" / "0.jpg"), settings)]
            times = seconds_of(lambda: list(chain.embed(image, settings)), 30)
            first, second = seconds_of(lambda: run("classify classes.zip new"), 2)
            times += seconds_of(lambda: list(chain.embed(image, settings)), 30)
        count, one = len(list((folder / "new").iterdir())), float(np.median(times))
    print(f"The encoder takes {1e3 * one:.0f} ms.")
    print(
        f"{count} photos take {first:.1f} s, {first / (count * one):.2f} times the encoder's time."
    )
    print(f"The second run takes {second:.1f} s, {second / first:.2f} of the first.")


if __name__ == "__main__":
    main()
