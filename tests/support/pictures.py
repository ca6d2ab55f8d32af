"""Images for tests, and what a chain makes of them."""

import struct
import zlib

import numpy as np
from PIL import Image

from onesdaug.files import DATA
from onesdaug.runtime.chain import Chain

POCKET = DATA / "pocket"


def garment(name="coat", index=0, size=(28, 28)):
    with Image.open(DATA / "fashion" / f"{name}.png") as strip:
        tile = strip.crop((28 * index, 0, 28 * index + 28, 28)).convert("RGB")
    return tile.resize(size, Image.Resampling.BICUBIC)


def photo(size):
    with Image.open(DATA / "photos" / "cat.jpg") as stored:
        return stored.resize(size, Image.Resampling.BICUBIC)


def png(width, height, depth, rows):
    """In RGB. Pillow writes neither 16 bits of it, nor a header that lies."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + r for r in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def mixed_images(count):
    """Of all sizes, among them some that take the upscaler."""
    sizes = [(28, 28), (8, 8), (90, 30), (5, 7), (1, 1), (32, 32), (33, 200)]
    names = ["coat", "dress", "shirt", "sneaker", "ankle-boot"]
    return [garment(names[i % 5], i // 5, sizes[i % 7]) for i in range(count)]


def features(bundle, images, target=None, batch_size=None, compile=False, **settings):
    with Chain(bundle, target, batch_size, compile=compile) as chain:
        return np.stack([e.features for e in chain.embed(images, bundle.settings(**settings))])


def view(bundle, image, target=None, **settings):
    with Chain(bundle, target, 1) as chain:
        chosen = bundle.settings(views=1, **settings)
        return next(chain.embed([image], chosen, keep_pictures=True)).pictures[0]


def relative(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
