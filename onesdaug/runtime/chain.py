"""A loaded bundle: images in, features of each image and of its views out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle, Target
from onesdaug.engines.base import Buffer
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.loading import load_engine, open_device
from onesdaug.errors import InputError
from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.augmenter import Augmenter, Source
from onesdaug.runtime.images import fit


@dataclass(frozen=True)
class Embedding:
    features: np.ndarray
    """(1 + views, width): the original comes first."""
    pictures: list[np.ndarray]
    """The views at the generator's size, if they were asked for."""


@dataclass(frozen=True)
class _Batch:
    count: int
    for_encoder: list[np.ndarray]
    sources: list[Source]


class Chain:
    """Graphs load when they are first needed, so a run without views loads only the encoder."""

    def __init__(
        self,
        bundle: Bundle,
        target: Target | None = None,
        batch_size: int | None = None,
        progress: Progress = SILENT,
        *,
        compile: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size must be at least 1 (got {batch_size}).")
        self.bundle = bundle
        self._progress = progress
        graphs = bundle.manifest.graphs
        heaviest = graphs.get("denoise", graphs["encode"])
        limit = bundle.max_batch
        self.batch_size = min(batch_size or (1 if heaviest.is_large else limit), limit)
        if batch_size and batch_size > limit:
            progress.note(f"This bundle takes {limit} images at a time, so batches are that size.")
        self.device = self._open(target, compile)

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.device.backend.close()

    @cached_property
    def augmenter(self) -> Augmenter:
        return Augmenter(self.bundle, self.device, self._load, self.batch_size)

    def steps(self, settings: Settings) -> int:
        """How many times the UNet runs for each view."""
        return len(self.augmenter.schedule.plan(settings).steps) if settings.views else 0

    def embed(
        self,
        images: Iterable[Image.Image],
        settings: Settings,
        *,
        keep_pictures: bool = False,
        skip: int = 0,
    ) -> Iterator[Embedding]:
        """Takes RGB images of any size, and reads one batch ahead of the one that it returns.

        `skip` leaves out the first features, for a caller that has them: the original's, and so on.
        """
        batches = self._read(iter(images), settings, skip)
        batch = next(batches, None)
        while batch:
            collect = self._queue(batch, settings, keep_pictures, skip)
            try:
                batch = next(batches, None)  # Decoded and resized while the device works.
            except Exception:
                yield from collect()
                raise
            yield from collect()

    def _read(
        self, images: Iterator[Image.Image], settings: Settings, skip: int
    ) -> Iterator[_Batch]:
        while batch := list(islice(images, self.batch_size)):
            yield _Batch(
                len(batch),
                [fit(image, self.bundle.preprocessing) for image in batch if not skip],
                [self.augmenter.source(image) for image in batch if settings.views],
            )

    def _queue(
        self, batch: _Batch, settings: Settings, keep_pictures: bool, skip: int
    ) -> Callable[[], list[Embedding]]:
        """Give the device all the work of a batch. The result waits for it."""
        device, encoder, count = self.device, self._encoder, batch.count
        originals, features = (self._encoder_buffers[n] for n in ("image", "features"))
        found, pictures = [], []
        if batch.for_encoder:
            device.upload(originals.rows(0, count), np.stack(batch.for_encoder))
            encoder.run(image=originals.rows(0, count), features=features.rows(0, count))
            found.append(device.download(features.rows(0, count)))
        if settings.views:
            self.augmenter.prepare(batch.sources)
        for view in range(max(skip - 1, 0), settings.views):
            for decoded in self.augmenter.generate(view, settings):
                rows = features.rows(0, decoded.for_encoder.shape[0])
                encoder.run(image=decoded.for_encoder, features=rows)
                found.append(device.download(rows))
                if keep_pictures:
                    pictures.append(device.download(decoded.pictures))

        def collect() -> list[Embedding]:
            device.synchronize()
            by_view = np.concatenate(found).reshape(1 + settings.views - skip, count, -1)
            flat = [picture for chunk in pictures for picture in chunk]
            return [Embedding(by_view[:, row], flat[row::count]) for row in range(count)]

        return collect

    @cached_property
    def _encoder(self) -> Engine:
        return self._load("encode")

    @cached_property
    def _encoder_buffers(self) -> dict[str, Buffer]:
        return {n: self._encoder.allocate(n, self.batch_size) for n in ("image", "features")}

    def _open(self, target: Target | None, compile: bool) -> Device:
        return open_device(self.bundle, target, self._progress, compile=compile)

    def _load(self, name: str) -> Engine:
        return load_engine(self.device, self.bundle, name, self.batch_size, self._progress)
