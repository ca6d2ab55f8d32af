"""The pictures against which novelty is measured: blank frames, and two ordinary photos."""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from onesdaug.files import DATA
from onesdaug.runtime.chain import Chain

_SIDE = 224
_KNOWN = WeakKeyDictionary[Chain, np.ndarray]()


def reference_pictures() -> Iterator[Image.Image]:
    """Yield the blank frames, and then the `unknown.PHOTOS` photos. They never change."""
    random, shape = np.random.RandomState(0), (_SIDE, _SIDE, 3)  # Its stream is frozen.
    y, x = np.meshgrid(*[np.linspace(-1, 1, _SIDE)] * 2)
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
            yield photo.resize((_SIDE, _SIDE))


def reference_features(chain: Chain) -> np.ndarray:
    """Return (pictures, width). A chain encodes them only once."""
    if chain not in _KNOWN:
        embeddings = chain.embed(reference_pictures(), chain.bundle.settings(views=0))
        _KNOWN[chain] = np.array([one.features[0] for one in embeddings], np.float32)
    return _KNOWN[chain]
