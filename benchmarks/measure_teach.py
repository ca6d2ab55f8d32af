"""Time the teaching page on 10,000 encoded images of 30 classes, in Chromium.

    python -m benchmarks.measure_teach BUNDLE

The images are small and their features are made up, and put in a temporary feature cache.
Everything else is real: the text tower, and the light views, which are still being encoded.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from onesdaug.classifier import open_classifier
from onesdaug.classifier.feature_cache import user_cache
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from tests.support.commands import command
from tests.support.teaching import act
from tests.support.videos import free_port, program

IMAGES, CLASSES, EXAMPLES = 10_000, 30, 5
SCROLL = """async () => {
  const main = document.querySelector("main"), times = [];
  for (let n = 0; n < 120; n++) {
    times.push(await new Promise(requestAnimationFrame));
    main.scrollTop += 30;
  }
  return times.slice(1).map((time, n) => time - times[n]);
}"""


def write_heap(heap: Path, bundle: Path) -> list[str]:
    """Return the ids of the images, whose classes go round in turn."""
    random, ids = np.random.default_rng(0), []
    heap.mkdir()
    with SharedChain(bundle, DeviceOptions()) as chain, user_cache(chain.folder) as cache:
        classifier = open_classifier(chain, cache=cache)
        centres = random.normal(size=(CLASSES, 1, chain.bundle.width)) + 1
        for n in range(IMAGES):
            Image.fromarray(random.integers(0, 255, (24, 32, 3), np.uint8)).save(heap / f"{n}.png")
            (image,) = classifier.read([heap / f"{n}.png"], identify=True)
            assert image.cache_key is not None
            cache.put(image.cache_key, random.normal(centres[n % CLASSES], 1.5))
            ids.append(image.id)
    return ids


def label_times(page: Page, presses: int) -> str:
    """Press a class's button several times, and say how long each photo took to go."""
    times = []
    for _ in range(presses):
        page.locator(".card.current").wait_for()
        page.wait_for_timeout(700)  # The page refuses a label for a photo that has only just come.
        name = page.locator(".card.current").get_attribute("title")
        started = time.perf_counter()
        page.locator("#chips button").first.dispatch_event("click")
        is_gone = "(name) => !document.querySelector(`.card[title='${name}']`)"
        page.wait_for_function(is_gone, arg=name, timeout=10_000)
        times.append(time.perf_counter() - started)
    return f"median {np.median(times):.2f} s, at most {max(times):.2f}"


def main() -> None:
    """Teach some of the heap through the routes, and then time the page."""
    with TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, port = Path(scratch), free_port()
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        os.environ["XDG_CACHE_HOME"] = scratch
        ids = write_heap(folder / "heap", bundle := Path(sys.argv[1]).absolute())
        teach = command("teach", "heap", "--out", "c.zip", "--port", port, "--bundle", bundle)
        url = f"http://127.0.0.1:{port}"
        with subprocess.Popen(teach, cwd=folder, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout is not None
                process.stdout.readline()
                client = httpx.Client(base_url=url, trust_env=False, timeout=60)
                while not client.get("/state").json()["reading"]["finished"]:
                    time.sleep(1)
                for n in range(CLASSES):
                    act(client, "label", targets=ids[n::CLASSES][:EXAMPLES], name=f"kind {n}")
                page = browser.new_page()
                page.goto(url)
                print("A label shows its effect in Label:", label_times(page, 17))
                page.get_by_role("link", name="Review", exact=True).click()
                page.locator("#pager").wait_for()
                print("In Review:", label_times(page, 10))
                print(f"Scrolling: {np.quantile(page.evaluate(SCROLL), 0.95):.0f} ms, p95")
                print(
                    f"The server has {psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB"
                )
            finally:
                process.terminate()


if __name__ == "__main__":
    main()
