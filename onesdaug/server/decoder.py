"""Decoding uploads within a bound on memory, without making small images wait for large ones."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TypeVar

from fastapi import HTTPException
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from onesdaug.inputs.bit_depth import is_deep_colour
from onesdaug.inputs.decoding import decode, decoded_pixels, uncertain_range
from onesdaug.inputs.opening import open_image
from onesdaug.server.guard import RequestRules
from onesdaug.server.lanes import Lane, Rank
from onesdaug.server.places import Place
from onesdaug.server.uploads import Uploads

T = TypeVar("T")
_SMALL, _PHOTO = 1_000_000, 13_000_000
"""The most pixels of a job in the first two lanes. The third takes the rest, one at a time."""
_LEAST_COST = 30_000
"""Opening and resizing any image takes about as long as decoding this many pixels."""


class DecodingLanes:
    """Threads for small images, for photos and for larger ones. Their number bounds the memory."""

    def __init__(self) -> None:
        self._lanes = [
            Lane("small images", min(4, os.cpu_count() or 1)),
            Lane("photos", 2),
            Lane("large images"),
        ]

    def call(self, cost: int, rank: Rank, work: Callable[[], T]) -> asyncio.Future[T]:
        """Queue work in the lane for its cost, which is in pixels or, if they are more, bytes."""
        return asyncio.wrap_future(self._lanes[(cost > _SMALL) + (cost > _PHOTO)].call(rank, work))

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
    bit_depth: int | None
    _warnings: dict[int, str] = field(default_factory=dict, init=False)

    @classmethod
    async def of(
        cls, lanes: DecodingLanes, uploads: Uploads, rules: RequestRules, place: Place
    ) -> MeasuredUploads:
        """Read each image's header, and raise a 413 if there are too many pixels."""
        size = sum(image.size for image in uploads.images)
        costs = await lanes.call(size, Rank(size, place.arrival), partial(_costs, uploads, rules))
        place.weigh(pixels=sum(costs))
        return cls(lanes, uploads, costs, Rank(sum(costs), place.arrival), rules.bit_depth)

    @property
    def by_count(self) -> Rank:
        """The request's rank on the device, where every image costs the same."""
        return Rank(len(self.costs), self.rank.arrival)

    @property
    def notes(self) -> dict[str, list[str]]:
        """The `warnings` key of the reply, if decoding has given any."""
        warnings = [text for _, text in sorted(self._warnings.items())]
        return {"warnings": warnings} if warnings else {}

    async def in_groups(
        self, size: int, keep: Callable[[str, Image.Image], T]
    ) -> AsyncIterator[list[T]]:
        """Decode `size` images at a time, and yield what `keep` makes of each name and image."""
        for start in range(0, len(self.costs), size):
            turns = [
                self.lanes.call(cost, self.rank, partial(self._decode, rows, keep))
                for cost, rows in self._turns(range(len(self.costs))[start : start + size])
            ]
            try:
                group = [one for turn in turns for one in await turn]
            finally:
                for turn in turns:
                    turn.cancel()
            yield group

    def _turns(self, rows: range) -> Iterator[tuple[int, list[int]]]:
        """Yield each turn's cost and images: one image, or several that are small together."""
        cost, together = 0, list[int]()
        for row in rows:
            if together and cost + self.costs[row] > _SMALL:
                yield cost, together
                cost, together = 0, []
            cost += self.costs[row]
            together.append(row)
        yield cost, together

    def _decode(self, rows: list[int], keep: Callable[[str, Image.Image], T]) -> list[T]:
        kept = []
        for row in rows:
            upload = self.uploads.images[row]
            image = decode(self.uploads.open(upload), upload.name, self.bit_depth)
            if warning := uncertain_range(image):
                self._warnings[row] = warning
            kept.append(keep(upload.name, image))
        return kept


def _costs(uploads: Uploads, rules: RequestRules) -> list[int]:
    """Return the cost of decoding each image, or raise at the first that passes a limit."""

    def refuse(what: str, most: int, remedy: str) -> HTTPException:
        return HTTPException(
            413,
            f"{what} as more than the limit of {most / 1e6:g} megapixels. Send {remedy} images, or "
            "raise the server's --max-megapixels.",
        )

    costs, total = [], 0
    for image in uploads.images:
        pixels = _counted_pixels(uploads.open(image), image.name)
        total += pixels
        if pixels > rules.image_pixels:
            raise refuse(f"{image.name} counts", rules.image_pixels, "smaller")
        if total > rules.request_pixels:
            raise refuse("These images count", rules.request_pixels, "fewer or smaller")
        costs.append(max(pixels, image.size, _LEAST_COST))
    return costs


def _counted_pixels(file: IO[bytes], name: str) -> int:
    """Return the memory that decoding takes, as a number of opaque pixels of up to 14 bytes."""
    pixels, stored = decoded_pixels(file, name), open_image(file, name)
    if isinstance(stored, JpegImageFile):
        if stored.info.get("progressive") or not _scan_has_every_band(stored, file):
            # All its values are held at full size, in two bytes each, until the last scan.
            pixels += stored.width * stored.height * len(stored.getbands()) // 7
        return pixels
    pixels += 2 * max(stored.height - stored.width, 0)  # A strip's rows cost more than its pixels.
    plain = stored.format not in ("WEBP", "AVIF") and stored.mode in ("1", "L", "P", "RGB")
    has_copies = stored.has_transparency_data or is_deep_colour(stored) or not plain
    return 2 * pixels if has_copies else pixels


def _scan_has_every_band(stored: JpegImageFile, file: IO[bytes]) -> bool:
    """Tell from the length of the first scan's header, which is where opening stopped reading."""
    file.seek(max(0, file.tell() - 8 - 2 * len(stored.getbands())))
    return file.read(2) == b"\xff\xda"
