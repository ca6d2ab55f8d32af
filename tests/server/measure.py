"""Load a real server on loopback, and print its waits and its peak memory.

    python -m tests.server.measure

It serves the demo's pocket bundle. Many clients first send small images, and then the largest
single image that the default limits allow.
"""

import io
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from PIL import Image

from onesdaug.bundle.pocket import unpack_pocket_bundle
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import garment
from tests.support.servers import serving


def png(picture):
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def largest_upload():
    """A PNG of 52 megapixels, with enough noise that it takes nearly 32 MiB."""
    pixels = np.zeros((7200, 7200, 3), np.uint8)
    pixels[:1500] = np.random.default_rng(0).integers(0, 256, (1500, 7200, 3), np.uint8)
    return png(Image.fromarray(pixels))


def load(client, data, clients, requests):
    def send(_):
        started = time.perf_counter()
        try:
            status = client.post("/classify", content=data, timeout=600).status_code
        except httpx.TransportError:  # A refusal can come while the upload is still being sent.
            status = "closed"
        return status, time.perf_counter() - started

    with ThreadPoolExecutor(clients) as pool:
        statuses, waits = zip(*pool.map(send, range(requests)), strict=True)
    print(
        f"{clients} clients, {len(data) / 2**20:.1f} MiB each: {dict(Counter(statuses))}, "
        f"median {np.median(waits):.2f} s, longest {max(waits):.2f} s"
    )


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main(folder):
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
