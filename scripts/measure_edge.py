"""Time `classify` on large photos, and compare the encoder's rate with this processor's peak.

    python scripts/measure_edge.py PHOTOS --bundle DIR

The photos are enlarged to 12 megapixels and given a sensor's grain, so that each is a JPEG of about
2.5 MB. The peak is that of one large layer in OpenVINO, which must be the bundle's target.
"""

from __future__ import annotations

import argparse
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
from onesdaug.engines.openvino import linear_layers, ov
from onesdaug.inputs.folders import walk
from onesdaug.runtime.chain import Chain

COUNT, SIZE, SIDE = 200, (4000, 3000), 1536


def seconds_of(work: Callable[[], object], repeats: int = 1) -> list[float]:
    """Return the time of each of several runs."""
    found = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        found.append(time.perf_counter() - started)
    return found


def peak(*, int8: bool) -> float:
    """Return the most operations a second that a square layer reaches, in billions."""
    ops, core, random = ov.opset13, ov.Core(), np.random.default_rng(0)
    x = given = ops.parameter([SIDE, SIDE], np.float32)
    weight = ops.constant(random.random((SIDE, SIDE), np.float32))
    if int8:
        x = ops.fake_quantize(x, *[ops.constant(np.float32(end)) for end in (0, 1) * 2], 256)
        integers = ops.convert(random.integers(-60, 60, (SIDE, SIDE), np.int8), np.float32)
        weight = ops.multiply(integers, np.full((SIDE, 1), 0.5, np.float32))
    model = ov.Model([ops.matmul(x, weight, False, True)], [given])
    if linear_layers.has_slow_int8_products(core):
        linear_layers.use_convolutions(model)
    request = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    ).create_infer_request()
    request.get_input_tensor().data[:] = random.random((SIDE, SIDE))
    return 2e-9 * SIDE**3 / min(seconds_of(lambda: request.infer(share_outputs=True), 20))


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
        folder, unknown = Path(scratch), shutil.ignore_patterns("features.sqlite")
        bundle = Bundle.open(
            Path(shutil.copytree(given.bundle, folder / "onesdaug-bundle", ignore=unknown))
        )
        write_photos(given.photos, folder)

        def run(line: str) -> None:
            command = [sys.executable, "-m", "onesdaug", *line.split()]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)

        run("enroll examples --out classes.zip")
        with Chain(bundle) as chain:
            settings = bundle.settings()
            image = [chain.prepare(Image.open(folder / "new" / "0.jpg"), settings)]
            times = seconds_of(lambda: list(chain.embed(image, settings)), 30)
            first, second = seconds_of(lambda: run("classify classes.zip new"), 2)
            times += seconds_of(lambda: list(chain.embed(image, settings)), 30)
        count, one = len(list((folder / "new").iterdir())), float(np.median(times))
    rate, peaks = (
        1e3 * bundle.manifest.graphs["encode"].tflop / one,
        (peak(int8=True), peak(int8=False)),
    )
    print(f"The encoder takes {1e3 * one:.0f} ms, at {rate:.0f} billion operations a second.")
    print(
        f"That is {rate / peaks[0]:.0%} of {peaks[0]:.0f}, the INT8 peak. FP32's is {peaks[1]:.0f}."
    )
    print(
        f"{count} photos take {first:.1f} s, {first / (count * one):.2f} times the encoder's time."
    )
    print(f"The second run takes {second:.1f} s, {second / first:.2f} of the first.")


if __name__ == "__main__":
    main()
