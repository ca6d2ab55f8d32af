"""The sample images that ship in the package. `data/CREDITS.md` says whose they are."""

from __future__ import annotations

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.files import DATA, write_atomically
from onesdaug.inputs.folders import images_in

_QUERIES_A_CLASS = 6


def photos() -> list[Path]:
    """Return the paths of the sample photos."""
    return images_in(DATA / "photos")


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
