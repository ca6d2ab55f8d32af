"""From a source to what the graphs need of it, or to its features if those are known."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment_file import EnrolmentHeader, image_id
from onesdaug.classifier.file_cache import FileCache, Slot
from onesdaug.inputs.decoding import LEAST_SIDE, STORED_PIXELS, as_image, file_name, rereadable
from onesdaug.inputs.reader import Reader, Source
from onesdaug.inputs.region import Region, cut_to, narrowest
from onesdaug.runtime.chain import PreparedImage, prepare


@dataclass(frozen=True)
class InputImage:
    """An image that is ready for the graphs, or its features. It is small, whatever its file."""

    prepared: PreparedImage | None
    path: str | None
    name: str | None
    label: str | None
    id: str
    """A hash of its pixels, if it was asked for."""
    features: np.ndarray | None = None
    """(1, width), if the cache had them."""
    slot: Slot | None = None


@dataclass(frozen=True)
class Reading:
    """One way of reading images for a bundle. Any thread may call it."""

    bundle: Bundle
    settings: Settings
    reader: Reader
    header: EnrolmentHeader
    """That of the enrolment, which says what part of a picture counts."""
    identify: bool
    """Whether to work out each image's id."""
    cache: FileCache | None = None

    def __post_init__(self) -> None:
        _ = self._maker  # It opens the device, which several threads must not do at once.

    def __call__(self, source: Source) -> InputImage:
        """Read one image, or raise `InputError`."""
        known = InputImage(None, file_name(source.image), source.name, source.label, "")
        if not (self.cache and self._maker and isinstance(source.image, str | os.PathLike)):
            return self._decoded(source, known)
        file = self.reader.file(Path(source.image))
        slot = Slot(self._maker, file.digest)
        features, id = self.cache.get(slot)
        known = replace(known, id=id, features=features, slot=slot)
        if features is not None and (id or not self.identify):
            return known
        found = self._decoded(source, known)
        if self.reader.file(file.path) != file:  # A camera was still writing it.
            return replace(found, features=None, slot=None)
        self.cache.put(slot, id="" if id else found.id)
        return found

    @cached_property
    def _maker(self) -> str | None:
        if not self.cache or self.settings.views:
            return None
        region = self.header.region_to_decode
        return self.cache.maker(
            {"decoded": region} if region else self.header.region, self._jpeg_side
        )

    @cached_property
    def _jpeg_side(self) -> int:
        """The short side that a JPEG, or its region, must keep: twice the encoder's."""
        share = narrowest(self.header.region) if self.header.shrinks_first else 1
        wanted = math.ceil(2 * self.bundle.preprocessing.resize / share)
        return LEAST_SIDE if self.settings.views else min(max(wanted, 448), LEAST_SIDE)

    def _decoded(self, source: Source, known: InputImage) -> InputImage:
        depth, side, given = self.reader.bit_depth, self._jpeg_side, source.image
        region, image = self.header.region_to_decode, None
        if self.identify and not known.id:  # An id is of the whole picture, at the usual size.
            whole = as_image(given := rereadable(given), depth)
            known = replace(known, id=image_id(whole))
            image = _part_of(whole, side, region)
        if image is None:
            image = as_image(given, depth, side, region)
        if self.header.shrinks_first:
            image = cut_to(image, self.header.region)
        return replace(known, prepared=prepare(self.bundle, image, self.settings))


def _part_of(whole: Image.Image, jpeg_side: int, region: Region | None) -> Image.Image | None:
    """Return what decoding with this side and region would give, if `whole` has those pixels."""
    if not region and jpeg_side == LEAST_SIDE:
        return whole
    part = cut_to(whole, region)
    is_shrunk = whole.width * whole.height < whole.info[STORED_PIXELS]
    return None if is_shrunk or min(part.size) >= 2 * jpeg_side else part
