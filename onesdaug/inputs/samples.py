"""The sample images that ship in the package. `data/CREDITS.md` says whose they are."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.files import DATA, write_atomically
from onesdaug.inputs.folders.listing import images_in

_QUERIES_A_CLASS = 6
REFERENCES, _REFERENCE_SIDE = 10, 224
"""How many reference pictures there are, and their side."""


def photos() -> list[Path]:
    """Return the paths of the sample photos."""
    return images_in(DATA / "photos")


def reference_pictures() -> Iterator[Image.Image]:
    """Yield what novelty is measured against: blank frames, then two photos. They never change."""
    random = np.random.RandomState(0)  # NumPy never changes this generator's stream.
    shape = _REFERENCE_SIDE, _REFERENCE_SIDE, 3
    y, x = np.meshgrid(*[np.linspace(-1, 1, _REFERENCE_SIDE)] * 2)
    glow = np.exp(-(x**2 + y**2))[..., None]
    frames = {
        "black": 0,
        "grey": 128,
        "white": 255,
        "no signal": (0, 0, 255),
        "static": random.uniform(0, 256, shape),
        "a lens cap": random.normal(8, 4, shape),
        "a finger": glow * (150, 40, 25) + random.normal(0, 2, shape),
        "a wall": 170 + 40 * glow + random.normal(0, 3, shape),
    }
    for pixels in frames.values():
        yield Image.fromarray(np.broadcast_to(pixels, shape).clip(0, 255).astype(np.uint8))
    for name in ("cat", "coffee"):
        with Image.open(DATA / "photos" / f"{name}.jpg") as photo:
            yield photo.resize((_REFERENCE_SIDE, _REFERENCE_SIDE))


def write_episode(folder: Path, seed: int) -> Path:
    """Write a random 5-way 1-shot episode and its images, and return the episode file's path.

    Its Fashion-MNIST classes are those that the pocket's encoder has never seen.
    """
    episode = folder / "episode.json"
    if episode.exists() and b"demo-images/" not in episode.read_bytes():
        raise InputError(f"{episode} exists and is not the demo's. Give --out another folder.")
    random = np.random.default_rng(seed)
    support, queries = {}, []
    for strip in images_in(DATA / "fashion"):  # Square images side by side, one class a file.
        with Image.open(strip) as stored:
            tiles = np.hsplit(np.asarray(stored), stored.width // stored.height)
        names = []
        for index in random.choice(len(tiles), 1 + _QUERIES_A_CLASS, replace=False):
            names.append(f"demo-images/{strip.stem}-{index}.png")
            encoded = io.BytesIO()
            Image.fromarray(tiles[index]).save(encoded, "PNG")
            write_atomically(folder / names[-1], encoded.getvalue())
        label = strip.stem.replace("-", " ")
        support[label] = names[0]
        queries += [{"image": name, "label": label} for name in names[1:]]
    write_atomically(episode, json.dumps({"support": support, "query": queries}, indent=2) + "\n")
    return episode
