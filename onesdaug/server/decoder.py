"""Decoding uploads within a bound on memory, without making small images wait for large ones."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, TypeVar

from fastapi import HTTPException
from PIL.JpegImagePlugin import JpegImageFile

from onesdaug.classifier.images import InputImage
from onesdaug.inputs.images.bit_depth import is_deep_colour
from onesdaug.inputs.images.decoding import FULL_SIZE, LEAST_SIDE, decoded_pixels
from onesdaug.inputs.images.formats import open_image
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.reader import Source
from onesdaug.server.admission import QueueSlot
from onesdaug.server.guard import RequestRules
from onesdaug.server.lanes import Lane, Rank
from onesdaug.server.uploads import UploadedImage, Uploads

T = TypeVar("T")
_Read = Callable[[Source], Iterable[InputImage]]
_PHOTO = 4_000_000
"""The most pixels of an image that is decoded beside others. A phone's JPEG decodes to fewer."""
_TURN = 1_000_000
"""Small images share a turn until they have this many pixels."""
_LEAST_COST = 100_000
"""Opening and resizing any image takes about as long as decoding this many pixels."""
_PIXEL_BYTES = 14
"""The most memory that a plain pixel takes, with the copies that are made as it is converted."""


class DecodingLanes:
    """The threads that decode, whose number bounds the memory. Large images go one at a time."""

    def __init__(self) -> None:
        self._lanes = Lane("photos", min(4, os.cpu_count() or 1)), Lane("large images")

    def call(self, cost: int, rank: Rank, work: Callable[[], T]) -> asyncio.Future[T]:
        """Queue work in the lane for its cost, which is in pixels or, if they are more, bytes."""
        return asyncio.wrap_future(self._lanes[cost > _PHOTO].call(rank, work))

    def close(self) -> None:
        """Drop the waiting work, and wait for that which has started."""
        for lane in self._lanes:
            lane.close()


@dataclass(frozen=True)
class MeasuredUploads:
    """The images of a request, which their headers have shown to be within the limits."""

    lanes: DecodingLanes
    uploads: Uploads
    costs: list[int]
    rank: Rank
    each: int
    """How many answers an image gets."""

    @classmethod
    async def of(
        cls,
        lanes: DecodingLanes,
        uploads: Uploads,
        rules: RequestRules,
        slot: QueueSlot,
        region: Region | None,
        regions: int,
    ) -> MeasuredUploads:
        """Read each image's header, and raise a 413 if there are too many pixels.

        An image with a number of named `regions` is decoded whole.
        """
        side = FULL_SIZE if regions else LEAST_SIDE

        def count(rows: list[int]) -> list[int]:
            images = (uploads.images[row] for row in rows)
            return [_counted_pixels(uploads, image, rules, region, side) for image in images]

        sizes, pixels = [max(image.size, _LEAST_COST) for image in uploads.images], list[int]()
        rank = Rank(sum(sizes), slot.arrival)
        for cost, rows in _turns(sizes, range(len(sizes))):
            pixels += await lanes.call(cost, rank, partial(count, rows))
            if sum(pixels) > rules.request_pixels:
                raise _too_many("These images count", rules.request_pixels, "fewer or smaller")
            slot.record_size(pixels=sum(pixels))
        costs = [max(pair) for pair in zip(pixels, sizes, strict=True)]
        return cls(lanes, uploads, costs, Rank(sum(costs), slot.arrival), max(1, regions))

    @property
    def by_count(self) -> Rank:
        """The request's rank on the device, where every image costs the same."""
        return Rank(self.each * len(self.costs), self.rank.arrival)

    async def in_groups(self, size: int, read: _Read) -> AsyncIterator[list[InputImage]]:
        """Decode a few images at a time, by `read`, and yield them in groups of up to `size`."""
        step = max(1, size // self.each)
        for start in range(0, len(self.costs), step):
            turns = [
                self.lanes.call(cost, self.rank, partial(self._decode, rows, read))
                for cost, rows in _turns(self.costs, range(len(self.costs))[start : start + step])
            ]
            try:
                group = [one for turn in turns for one in await turn]
            finally:
                for turn in turns:
                    turn.cancel()
            for first in range(0, len(group), size):
                yield group[first : first + size]

    def _decode(self, rows: list[int], read: _Read) -> list[InputImage]:
        found = list[InputImage]()
        for row in rows:
            upload = self.uploads.images[row]
            found += read(Source(self.uploads.open(upload), name=upload.name))
        return found


def _turns(costs: list[int], rows: range) -> Iterator[tuple[int, list[int]]]:
    """Yield each turn's cost and images: one image, or several that are small together."""
    cost, together = 0, list[int]()
    for row in rows:
        if together and cost + costs[row] > _TURN:
            yield cost, together
            cost, together = 0, []
        cost += costs[row]
        together.append(row)
    yield cost, together


def _counted_pixels(
    uploads: Uploads, image: UploadedImage, rules: RequestRules, region: Region | None, side: int
) -> int:
    pixels = memory_in_pixels(uploads.open(image), image.name, region, side)
    if pixels > rules.image_pixels:
        raise _too_many(f"{image.name} counts", rules.image_pixels, "smaller")
    return pixels


def _too_many(what: str, most: int, remedy: str) -> HTTPException:
    return HTTPException(
        413,
        f"{what} as more than the limit of {most / 1e6:g} megapixels. Send {remedy} images, or "
        "raise the server's --max-megapixels.",
    )


def memory_in_pixels(
    file: IO[bytes], name: str, region: Region | None = None, jpeg_side: int = LEAST_SIDE
) -> int:
    """Return the memory that decoding takes, as a number of opaque 8-bit pixels."""
    pixels, stored = decoded_pixels(file, name, region, jpeg_side), open_image(file, name)
    if isinstance(stored, JpegImageFile):
        # With several scans, every value is held at full size, in two bytes, until the last.
        bands = len(stored.getbands())
        if stored.info.get("progressive") or not _first_scan_has(bands, file):
            pixels += 2 * bands * stored.width * stored.height // _PIXEL_BYTES
        return pixels
    pixels += 2 * max(stored.height - stored.width, 0)  # A strip's rows cost more than its pixels.
    plain = stored.format not in ("WEBP", "AVIF") and stored.mode in ("1", "L", "P", "RGB")
    more_copies = stored.has_transparency_data or is_deep_colour(stored) or not plain
    return 2 * pixels if more_copies else pixels


def _first_scan_has(bands: int, file: IO[bytes]) -> bool:
    """Tell from the length of the scan's header, at whose end opening a JPEG stops reading."""
    file.seek(max(0, file.tell() - 8 - 2 * bands))
    return file.read(2) == b"\xff\xda"
