"""The images that 8-bit export takes its quantisation ranges from, and those that it holds out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from onesdaug.errors import InputError
from onesdaug.files import DATA
from onesdaug.inputs.folders.listing import images_in, walk
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import identity
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.samples import photos

FEWEST, _MOST, _MOST_IF_LARGE = 16, 128, 32
T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """A sample image that is loaded on demand, with a hash of its pixels."""

    load: Callable[[], Image.Image]
    identity: int


@dataclass(frozen=True)
class Samples:
    """The sample images, split into those for quantisation ranges and those held out to compare."""

    for_ranges: list[Sample]
    """The shipped photos, on which each graph's probe is made, and then the user's own."""
    held_out: list[Sample]


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return at most `most` evenly spaced items, so that every class folder is represented."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[place] for place in places.round().astype(int)]


def sample_paths(folder: Path | None, reader: Reader, most: int) -> list[Path]:
    """Return at most `most` images from any depth of the folder that `--samples` names, if any."""
    if folder is None:
        return []
    if not (paths := list(walk(folder, reader)) if folder.is_dir() else []):
        fault = "has none" if folder.exists() else "does not exist"
        raise InputError(f"--samples needs a folder with images in it, and {folder} {fault}.")
    return spread(paths, most)


def find_samples(
    folder: Path | None, reader: Reader = DEFAULT_READER, *, large: bool, random_weights: bool
) -> Samples:
    """Search `folder` to any depth, and hold out every fourth image for the comparison.

    A `large` generator takes a minute for each image, so fewer are used.
    """
    most = _MOST_IF_LARGE if large else _MOST
    shipped = [_sample(partial(load_image, path)) for path in photos()]
    if folder is None and random_weights:
        return Samples(shipped, [_sample(partial(_mirrored_part, one)) for one in shipped])
    read = (_sample(partial(reader.load, path)) for path in sample_paths(folder, reader, 2 * most))
    known = {one.identity: one for one in read}
    own = spread(
        [one for one in known.values() if all(one.identity != s.identity for s in shipped)], most
    )
    if len(own) < FEWEST and not (random_weights and len(own) >= 2):
        found = f"{folder} has {len(own)}" if folder else "none were given"
        raise InputError(
            f"8-bit export takes its quantisation ranges from at least {FEWEST} different images "
            f"like those that you will classify, and {found}. Give --samples a folder of "
            f"{FEWEST} to {most}. They need no labels."
        )
    held_out = own[1::4]
    return Samples(shipped + [one for one in own if one not in held_out], held_out)


def varied_samples(folder: Path | None, reader: Reader = DEFAULT_READER) -> Samples:
    """Return pictures made from the shipped ones and any of `folder`, for a direct export."""
    shipped = [load_image(path) for path in photos()]
    made = [one for photo in shipped for one in _variations(photo)]
    garments = [load_image(path) for path in images_in(DATA / "fashion")]
    made += [strip.crop((0, 0, 4 * strip.height, strip.height)) for strip in garments[:2]]
    unlike = [_mirrored_part(_sample(photo.copy)) for photo in shipped]
    unlike += [strip.crop((0, 0, strip.height, strip.height)) for strip in garments[2:4]]
    own = [_sample(partial(reader.load, path)) for path in sample_paths(folder, reader, FEWEST)]
    held_out = own[1::4]
    return Samples(
        [_sample(one.copy) for one in shipped + made] + [one for one in own if one not in held_out],
        [_sample(one.copy) for one in unlike] + held_out,
    )


def _variations(photo: Image.Image) -> list[Image.Image]:
    """Return a close-up, a grey detail, the photo in other colours on white, and a blurred one."""
    width, height = photo.size
    return [
        photo.crop((0, 0, width // 2, height // 2)).rotate(90),
        photo.crop((width // 2, height // 2, width, height)).convert("L").convert("RGB"),
        ImageOps.expand(Image.merge("RGB", photo.split()[::-1]), width // 3, "white"),
        ImageOps.mirror(photo.resize((64, 64))),
    ]


def _sample(load: Callable[[], Image.Image]) -> Sample:
    return Sample(load, identity(load()))


def _mirrored_part(sample: Sample) -> Image.Image:
    image = sample.load()
    part = image.crop((0, 0, 3 * image.width // 4, 3 * image.height // 4))
    return part.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
