"""See how often the interval of `teach`'s check holds the accuracy on new photos.

    python -m benchmarks.measure_check DATASET ... --bundle DIR [--heaps 20]

Each heap is a random half of a dataset, and the other half is the new photos. It is labelled as the
page asks, through the page's routes, until the page gives its verdict.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from fastapi.testclient import TestClient

from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.reader import DEFAULT_READER
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach.contents import Page
from onesdaug.teach.routes import create_teaching_app
from onesdaug.teach.session import open_session
from tests.support.teaching import act, cards


def holds(data: Dataset, chain: SharedChain, seed: int, folder: Path) -> bool:
    """Teach one heap, print its figures, and return whether the interval holds."""
    sources = data.sources
    own, new = np.array_split(np.random.default_rng(seed).permutation(len(sources)), 2)
    for number in own:
        (folder / f"{number}.jpg").symlink_to(data.paths[number].absolute())
    with open_session(folder, folder / f"{seed}.zip", chain, DEFAULT_READER) as session:
        session.heap.start()
        while not session.heap.is_finished:
            time.sleep(0.05)
        client = TestClient(create_teaching_app([Page(session)], None), "http://127.0.0.1")
        while (state := client.get("/state").json())["guidance"]["stage"] not in (
            "good",
            "fair",
            "alike",
        ):
            is_check = state["guidance"]["step"] == "check"
            for card in cards(client, "check" if is_check else "ask"):
                name = sources[int(Path(card["name"]).stem)].label
                act(client, "label", targets=[card["id"]], name=name, is_check=is_check)
        found = session.classifier.classify([data.paths[number] for number in new])
        truth = np.mean([one.label == sources[n].label for one, n in zip(found, new, strict=True)])
    checked, right, low, high = state["accuracy"].values()
    print(f"{data.origin.name}: {right} of {checked} ({low:.2f} to {high:.2f}), new {truth:.2f}")
    return bool(low <= truth <= high)


def main() -> None:
    """Take the datasets in turn."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--heaps", type=int, default=20)
    given, held = parser.parse_args(), 0
    datasets = [load_dataset(path) for path in given.datasets]
    with SharedChain(given.bundle, DeviceOptions()) as chain:
        for seed in range(given.heaps):
            with TemporaryDirectory() as folder:
                held += holds(datasets[seed % len(datasets)], chain, seed, Path(folder))
    print(f"The interval held {held} times in {given.heaps}.")


if __name__ == "__main__":
    main()
