"""Reading a classifier's images: from the feature cache, or else decoded, cut and resized."""

from __future__ import annotations

import logging
import os
import pickle
import shutil
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain as chained
from itertools import islice
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment_file import EnrolmentHeader, image_id
from onesdaug.classifier.feature_cache import (
    FINGERPRINT,
    CacheKey,
    FeatureCache,
    light_view_key,
    originals_key,
)
from onesdaug.errors import InputError
from onesdaug.inputs.images import light, scenes
from onesdaug.inputs.images.decoding import (
    FULL_SIZE,
    LEAST_SIDE,
    STORED_PIXELS,
    ImageLike,
    as_image,
    as_regions,
    content_hash,
    file_name,
    in_memory,
    is_readable_only_once,
)
from onesdaug.inputs.images.region import Regions, cut_to, narrowest, split_part
from onesdaug.inputs.images.resizing import PreparedImage, least_jpeg_side, prepare
from onesdaug.inputs.reader import Reader, Source, decoding_threads
from onesdaug.inputs.video.clips import with_frames
from onesdaug.runtime.shared import SharedChain

log = logging.getLogger(__name__)
Sources = Iterable[Source | ImageLike]
SPOOL_BYTES = 512 << 20
"""The most that reading ahead keeps: about 3,500 images for a 224-pixel encoder."""
_IN_MEMORY_BYTES = 64 << 10


@dataclass(frozen=True)
class InputImage:
    """An image that is ready for the graphs, or its features. It is small, whatever its file."""

    path: str | None
    name: str | None
    label: str | None
    id: str = ""
    """A hash of its pixels, if it was asked for."""
    prepared: PreparedImage | None = None
    features: np.ndarray | None = None
    """(1, width), if the cache had them."""
    cache_key: CacheKey | None = None
    region: str | None = None
    """The name of the region that it is, of a query that has several."""


class ImageStream:
    """Images that are read as they are asked for. It can be iterated once."""

    def __init__(
        self, images: Iterable[InputImage], total: int | None = None, *, live: bool = False
    ) -> None:
        """A source is `live` if asking for its next image may block, as it does on a camera."""
        self.total = total
        self._images, self._live = iter(images), live
        self._prefetched: list[InputImage] = []
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[InputImage]:
        return self._images

    def batches(self, size: int) -> Iterator[list[InputImage]]:
        """Yield up to `size` images at a time, or one at a time from a live source."""
        while batch := self._prefetched or list(islice(self._images, 1 if self._live else size)):
            self._prefetched = []
            yield batch
            if self._failure:
                raise self._failure

    def prefetch(self, size: int) -> None:
        """Read the next batch now. An error in it is raised once the present batch is done."""
        try:
            self._prefetched = [] if self._live else list(islice(self._images, size))
        except Exception as error:
            self._failure = error


class ImageLoader:
    """Reads images as one enrolment and its bundle need them. Any thread may call `load`."""

    def __init__(
        self,
        chain: SharedChain,
        header: EnrolmentHeader,
        settings: Settings,
        reader: Reader,
        cache: FeatureCache | None,
        *,
        identify: bool,
        regions: Regions,
    ) -> None:
        """With `identify`, each image also gets its id. With `regions`, it stands for those."""
        self._bundle, self._header, self._settings = chain.bundle, header, settings
        self._reader, self._identify, self._regions = reader, identify, regions
        share = narrowest(header.region) if header.shrinks_first else 1
        self._jpeg_side = LEAST_SIDE if settings.views else least_jpeg_side(chain.bundle, share)
        self._cache = None if settings.views else cache
        if self._cache:
            region = {"decoded": header.region} if header.region_to_decode else header.region
            key = partial(originals_key, chain.opened.run_info, chain.bundle)
            self._key = key(self._jpeg_side, region)
            self._keys = {name: key(FULL_SIZE, {"decoded": one}) for name, one in regions.items()}

    def stream(self, sources: Sources) -> ImageStream:
        """Read the sources lazily, or all at once if a bad one must be named before the run."""
        reader = self._reader
        live = not (reader.checks_first or isinstance(sources, Sized))
        sources = with_frames(sources, reader)
        each = max(1, len(self._regions))
        total = each * len(sources) if isinstance(sources, Sized) else None
        if reader.checks_first and not reader.skipped:
            images = self._read_ahead(sources, is_listing=total is None)
            return ImageStream(images, total=each * next(images))
        return ImageStream(
            chained.from_iterable(map(self._load_or_skip, sources)), total, live=live
        )

    def load(self, source: Source) -> InputImage:
        """Read one image, or raise `InputError`. A file is read from the disk once."""
        image = InputImage(file_name(source.image), source.name, source.label)
        content, is_file = source.image, isinstance(source.image, str | os.PathLike)
        if is_file and self._header.region and split_part(image.path)[1]:
            raise InputError(
                f"{image.path} is a region already, and this enrolment would cut its own out of "
                "it. Give whole pictures, or enrol in a file that has no --region."
            )
        if self._cache and is_file:
            content = in_memory(content, self._reader.bit_depth)
            key = CacheKey(self._key, content_hash(content, self._reader.bit_depth))
            cached = self._cache.get(key)
            image = replace(image, cache_key=key, features=np.array(cached) if cached else None)
            if self._identify:
                image = replace(image, id=self._cache.get_image_id(key))
        elif self._identify and (is_file or is_readable_only_once(content)):
            # It may have to be decoded at two sizes.
            content = in_memory(content, self._reader.bit_depth)

        whole = None
        if self._identify and not image.id:  # An id is of the whole picture, at the usual size.
            whole = as_image(content, self._reader.bit_depth)
            image = replace(image, id=image_id(whole))
            if self._cache and image.cache_key:
                self._cache.put_image_id(image.cache_key, image.id)
        if image.features is not None:
            return image
        picture = self._decode_region(content, whole)
        return replace(image, prepared=prepare(self._bundle, picture, self._settings))

    def load_regions(self, source: Source) -> list[InputImage]:
        """Read each named region of one image, which is decoded once at most."""
        whole, content = InputImage(file_name(source.image), source.name, None), source.image
        images = {name: replace(whole, region=name) for name in self._regions}
        if self._cache and isinstance(content, str | os.PathLike):
            content = in_memory(content, self._reader.bit_depth)
            digest = content_hash(content, self._reader.bit_depth)
            for name, image in images.items():
                cached = self._cache.get(key := CacheKey(self._keys[name], digest))
                features = np.array(cached) if cached else None
                images[name] = replace(image, cache_key=key, features=features)
        if new := [name for name, image in images.items() if image.features is None]:
            parts = as_regions(content, self._reader.bit_depth, [self._regions[n] for n in new])
            for name, part in zip(new, parts, strict=True):
                prepared = prepare(self._bundle, part, self._settings)
                images[name] = replace(images[name], prepared=prepared)
        return list(images.values())

    def light_views(self, image: InputImage) -> Iterator[InputImage]:
        """Yield each kind of light view of a loaded image, and then its fingerprint as features.

        All have that image's id.
        """
        prepared = image.prepared
        for kind in (*light.KINDS, FINGERPRINT):
            key, cached = image.cache_key, None
            if self._cache and key:
                key = key._replace(encoder_key=light_view_key(key.encoder_key, kind))
                cached = self._cache.get(key)
            view = replace(image, prepared=None, features=None, cache_key=key)
            if cached:
                yield replace(view, features=np.array(cached))
                continue
            if prepared is None:  # Its own features were cached, so its file was not decoded.
                picture = self._decode_region(str(image.path), None)
                prepared = prepare(self._bundle, picture, self._settings)
            if kind != FINGERPRINT:
                yield replace(view, prepared=light.view_of(prepared, kind))
                continue
            found = scenes.fingerprint(prepared)[None]
            if self._cache and key:
                self._cache.put(key, found)
            yield replace(view, features=found)

    def _decode_region(self, content: ImageLike, whole: Image.Image | None) -> Image.Image:
        """Decode the enrolment's region, or cut it from `whole` if that gives the same pixels."""
        side, region = self._jpeg_side, self._header.region_to_decode
        picture = None if whole is None else cut_to(whole, region)
        if whole and picture and (region or side != LEAST_SIDE):
            was_shrunk = whole.width * whole.height < whole.info[STORED_PIXELS]
            if was_shrunk or min(picture.size) >= 2 * side:
                picture = None
        if picture is None:
            picture = as_image(content, self._reader.bit_depth, side, region)
        return cut_to(picture, self._header.region) if self._header.shrinks_first else picture

    def _load_or_skip(
        self, given: Source | ImageLike, is_listing: bool = False
    ) -> list[InputImage]:
        """Pass over a bad image if the reader allows, and a file deleted since it was listed."""
        source = given if isinstance(given, Source) else Source(given)
        try:
            return self.load_regions(source) if self._regions else [self.load(source)]
        except InputError as error:
            if is_listing and isinstance(source.image, Path) and not os.path.lexists(source.image):
                log.warning(f"{source.image} has been deleted, so it gets no answer.")
            else:
                self._reader.skip(source.image, error)
            return []

    def _read_ahead(self, sources: Sources, is_listing: bool) -> Iterator[Any]:
        """Read every source into a temporary file, then yield their number, and then the images.

        Those that do not fit are read again. Files may have come or gone by then, so the ones that
        have been given are known by their names, and not by their places.
        """
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            count, kept, room = 0, 0, _spool_room()
            for count, named in enumerate(self._load_in_threads(sources, is_listing), 1):
                progress.update("checking the images", count)
                if not spool.closed and spool.tell() < room:
                    kept = kept + 1 if _append(named, spool) else 0
            yield count
            if kept:
                spool.seek(0)
            given = Counter[str]()
            for name, images in (pickle.load(spool) for _ in range(kept)):
                if kept < count:
                    given[name] += 1
                yield from images
        for source in sources if kept < count else ():
            if given[name := _name_of(source)]:
                given[name] -= 1
            else:
                yield from self._load_or_skip(source, is_listing)

    def _load_in_threads(
        self, sources: Sources, is_listing: bool
    ) -> Iterator[tuple[str, list[InputImage]]]:
        """Yield each source's name and images in order, with only a few waiting at any time."""
        threads = decoding_threads()
        with ThreadPoolExecutor(threads) as pool:
            waiting: deque[tuple[str, Future[list[InputImage]]]] = deque()
            for source in sources:
                future = pool.submit(self._load_or_skip, source, is_listing)
                waiting.append((_name_of(source), future))
                if len(waiting) > 2 * threads:
                    name, future = waiting.popleft()
                    yield name, future.result()
            yield from ((name, future.result()) for name, future in waiting)


def _name_of(given: Source | ImageLike) -> str:
    """Return what tells a file, or a video's frame, from the other sources."""
    if isinstance(given, Source):
        return f"{given.label}/{given.name or given.image!s}"
    return str(given)


def _append(value: object, spool: SpooledTemporaryFile[bytes]) -> bool:
    """Append a value to the spool. If the disk refuses, close the spool and return False."""
    try:
        pickle.dump(value, spool, pickle.HIGHEST_PROTOCOL)
        spool.flush()
    except OSError:  # A quota, or a disk that filled meanwhile. The images are decoded again.
        with suppress(OSError):
            spool.close()
        return False
    return True


def _spool_room() -> int:
    """Return how many bytes may be kept. A full or read-only disk must not stop classifying."""
    try:
        return min(SPOOL_BYTES, shutil.disk_usage(gettempdir()).free // 2)
    except OSError:
        return 0
