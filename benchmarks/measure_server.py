"""Load a real server on loopback, and print its waits and its peak memory.

    python -m benchmarks.measure_server

It serves the demo's pocket bundle. Many clients first send small images, and then the largest
single image that the default limits allow.
"""

import io
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from PIL import Image

from onesdaug.bundle.pocket import unpack_pocket_bundle
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import garment
from tests.support.servers import serving


def png(picture: Image.Image) -> bytes:
    """Return a picture as a PNG file."""
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def largest_upload() -> bytes:
    """Return a PNG of 52 megapixels, with enough noise that it takes nearly 32 MiB."""
    pixels = np.zeros((7200, 7200, 3), np.uint8)
    pixels[:1500] = np.random.default_rng(0).integers(0, 256, (1500, 7200, 3), np.uint8)
    return png(Image.fromarray(pixels))


def load(client: httpx.Client, data: bytes, clients: int, requests: int) -> None:
    """Send the image from several clients at once, and print the waits."""

    def send(_: int) -> tuple[str, float]:
        started, status = time.perf_counter(), "closed"
        # A refusal can come while the upload is still being sent.
        with suppress(httpx.TransportError):
            status = str(client.post("/classify", content=data, timeout=600).status_code)
        return status, time.perf_counter() - started

    with ThreadPoolExecutor(clients) as pool:
        statuses, waits = zip(*pool.map(send, range(requests)), strict=True)
    print(
        f"{clients} clients, {len(data) / 2**20:.1f} MiB each: {dict(Counter(statuses))}, "
        f"median {np.median(waits):.2f} s, longest {max(waits):.2f} s"
    )


def peak_mib(process: Popen[str]) -> float:
    """Return the most memory that a process has held."""
    status = Path(f"/proc/{process.pid}/status").read_text("utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main(folder: Path) -> None:
    """Enrol a few garments in an empty folder, serve them, and apply each load."""
    bundle = unpack_pocket_bundle(folder / "bundle").folder
    file, options = folder / "classes.zip", ("--bundle", bundle, "--views", 1, "--steps", 1)
    run("enroll", write_garments(folder / "examples", 2), "--out", file, *options).succeeded()
    with serving(file, "--bundle", bundle) as (process, client):
        for data, clients, requests in (
            (png(garment("coat", 5)), 32, 2000),
            (largest_upload(), 70, 70),
        ):
            load(client, data, clients, requests)
            print(f"Peak memory: {peak_mib(process):.0f} MiB")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
