"""A loaded bundle: images in, features of each image and of its views out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle, Target
from onesdaug.engines.base import Buffer
from onesdaug.engines.device import Engine, load_engine, open_device
from onesdaug.errors import InputError
from onesdaug.progress import SILENT, Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.augmenter import Augmenter
from onesdaug.runtime.images import fit


@dataclass(frozen=True)
class Embedding:
    features: np.ndarray
    """(1 + views, width): the original comes first."""
    pictures: list[np.ndarray]
    """The views at the generator's size, if they were asked for."""


class Chain:
    """Graphs load when they are first needed, so a run without views loads only the encoder."""

    def __init__(
        self,
        bundle: Bundle,
        target: Target | None = None,
        batch_size: int | None = None,
        progress: Progress = SILENT,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size must be at least 1 (got {batch_size}).")
        self.bundle = bundle
        self._progress = progress
        graphs = bundle.manifest.graphs
        heaviest = graphs.get("denoise", graphs["encode"])
        limit = heaviest.max_batch
        self.batch_size = min(batch_size or (1 if heaviest.is_large else limit), limit)
        if batch_size and batch_size > limit:
            progress.note(f"This bundle takes {limit} images at a time, so batches are that size.")
        self.device = open_device(bundle, target, progress)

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
        self, images: Iterable[Image.Image], settings: Settings, *, keep_pictures: bool = False
    ) -> Iterator[Embedding]:
        """Takes RGB images of any size, and holds only one batch of them at a time."""
        stream = iter(images)
        while batch := list(islice(stream, self.batch_size)):
            yield from self._embed_batch(batch, settings, keep_pictures)

    def _embed_batch(
        self, images: list[Image.Image], settings: Settings, keep_pictures: bool
    ) -> Iterator[Embedding]:
        device, encoder, count = self.device, self._encoder, len(images)
        originals, features = (self._encoder_buffers[n] for n in ("image", "features"))
        originals = originals.rows(0, count)
        device.upload(originals, np.stack([fit(i, self.bundle.preprocessing) for i in images]))
        encoder.run(image=originals, features=features.rows(0, count))
        found = [device.download(features.rows(0, count))]
        pictures = []
        if settings.views:
            self.augmenter.prepare(images)
        for view in range(settings.views):
            for decoded in self.augmenter.generate(view, settings):
                rows = features.rows(0, decoded.for_encoder.shape[0])
                encoder.run(image=decoded.for_encoder, features=rows)
                found.append(device.download(rows))
                if keep_pictures:
                    pictures.append(device.download(decoded.pictures))
        device.synchronize()

        by_view = np.concatenate(found).reshape(1 + settings.views, count, -1)
        flat = [picture for chunk in pictures for picture in chunk]
        for row in range(count):
            yield Embedding(by_view[:, row], flat[row::count])

    @cached_property
    def _encoder(self) -> Engine:
        return self._load("encode")

    @cached_property
    def _encoder_buffers(self) -> dict[str, Buffer]:
        return {n: self._encoder.allocate(n, self.batch_size) for n in ("image", "features")}

    def _load(self, name: str) -> Engine:
        return load_engine(self.device, self.bundle, name, self.batch_size, self._progress)
