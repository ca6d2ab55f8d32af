"""A loaded bundle: images in, features of each image and of its views out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import SMALL, TEXT, Target
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import Buffer
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.host import HostMemory, release_memory
from onesdaug.engines.loading import load_engine, open_device
from onesdaug.errors import InputError, for_caller, option
from onesdaug.inputs.images.resizing import PreparedImage, ViewSource, prepare, source_of
from onesdaug.inputs.samples import reference_pictures
from onesdaug.runtime.text import TextEncoder
from onesdaug.runtime.views import ViewGenerator

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
_MUCH_CUT = 0.4
"""The share of an image that a crop may discard without a warning."""


@dataclass(frozen=True)
class Embedding:
    """The features of one image and of its views."""

    features: np.ndarray
    """(1 + views, width): the original comes first."""
    pictures: list[np.ndarray]
    """The views at the generator's size, if they were asked for."""


@dataclass(frozen=True)
class GeneratedViews:
    """The generated pictures of one image, with the hash of its pixels that seeded them."""

    identity: int
    start: np.ndarray
    """The image at the generator's size."""
    pictures: list[np.ndarray]


@dataclass(frozen=True)
class RunInfo:
    """The backend, device, files and precisions with which a bundle runs."""

    backend: str
    version: str
    device: str
    files: dict[str, list[str]]
    """The digests of the files that each graph is loaded from."""
    precisions: dict[str, str]
    """The precision that each graph runs in."""

    def precision(self, *, views: bool = True) -> str:
        """Return the precision of the graphs that a run uses, joined by commas if they differ."""
        used = self.precisions.values() if views else [self.precisions["encode"]]
        return ", ".join(sorted(set(used)))


class Chain:
    """A bundle opened on a device, which turns images into views and features.

    Graphs load when they are first needed, so a run without views loads only the encoder. Only
    `prepare` may be called from several threads at once. A graph with random weights is refused
    unless `allow_random` is set, which is for callers that time or check graphs.
    """

    def __init__(
        self,
        bundle: Bundle,
        target: Target | None = None,
        batch_size: int | None = None,
        *,
        compile: bool = False,
        allow_random: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"{option('batch_size')} must be at least 1 (got {batch_size}).")
        self.bundle = bundle
        self._allow_random = allow_random
        self._warned_of_crop = False
        self._engines: dict[str, Engine] = {}
        graphs = bundle.manifest.graphs
        heaviest = graphs.get("denoise", graphs["encode"])
        limit = bundle.max_batch
        self.batch_size = min(batch_size or (1 if heaviest.is_large else limit), limit)
        if batch_size and batch_size > limit:
            log.info(f"This bundle takes {limit} images at a time, so batches are that size.")
        self.device = self._open(target, compile)

    def __enter__(self) -> Chain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the backend, which frees its engines and the device's memory."""
        self.device.backend.close()

    @cached_property
    def view_generator(self) -> ViewGenerator:
        """The generator of views. Its graphs load when this is first read."""
        return ViewGenerator(self.bundle, self.device, self._load, self.batch_size)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """The encoder of class names. Its graph loads when this is first read."""
        return TextEncoder(self.bundle, self._engine(TEXT))

    def unload_text(self) -> None:
        """Free the text tower's memory on a CPU. It loads again when it is next needed."""
        if TEXT in self._engines and isinstance(self.device.backend.memory, HostMemory):
            vars(self).pop("text_encoder", None)
            self._engines.pop(TEXT).release()
            release_memory()

    @property
    def run_info(self) -> RunInfo:
        """The backend, device, files and precisions that this chain runs images with.

        A graph's precision is final once the graph has loaded and passed its probe.
        """
        backend = self.device.backend
        graphs = {
            n: one for n, one in self.bundle.manifest.graphs.items() if n not in (TEXT, SMALL)
        }
        files = {name: [f.sha256 for f in backend.files(graph)] for name, graph in graphs.items()}
        precisions = {name: backend.precision(graph) for name, graph in graphs.items()}
        return RunInfo(backend.name, backend.version, backend.device, files, precisions)

    def map(
        self, job: Callable[[Chain, Sequence[T]], Iterable[R]], items: Sequence[T]
    ) -> Iterable[R]:
        """Run a job on the items in this process, so that a chain serves as `cluster.Workers`."""
        return job(self, items)

    def steps(self, settings: Settings) -> int:
        """Return how many times the UNet runs for each view."""
        return len(self.view_generator.schedule.plan(settings).steps) if settings.views else 0

    def load(self, settings: Settings, *, upscalers: bool = False, text: bool = False) -> None:
        """Load the graphs that every image needs with these settings, and perhaps the others."""
        self._engine("encode")
        if text:
            self._engine(TEXT)
        if settings.views:
            self.view_generator.configure(settings)
            for side in self.bundle.manifest.recipe.upscaler_sides * upscalers:
                self.view_generator.upscaler(side)
        self.device.backend.finish_loading()

    @cached_property
    def padded_sizes(self) -> list[int]:
        """The sizes that batches are padded up to, in order.

        It is empty unless the backend would have to compile for each new size.
        """
        powers = {2**n for n in range(self.batch_size.bit_length())}
        return sorted(powers | {self.batch_size}) if self.device.backend.prepares_each_size else []

    def warm_up(self, settings: Settings) -> None:
        """Run every graph and batch size that these settings can need, so that no image waits."""
        self.load(settings, upscalers=True)
        recipe = self.bundle.manifest.recipe
        blank = Image.new("RGB", (recipe.generator.size,) * 2, "grey")
        for side in recipe.upscaler_sides if settings.views else ():
            self.view_generator.upscale(source_of(blank.resize((side, side)), recipe))
        settings = settings.replace(views=min(settings.views, 1))
        prepared = self.prepare(blank, settings)
        # The first pass sizes the working memory, the second runs in it, and the third records.
        for _ in range(1 if self.device.backend.records == "nothing" else 3):
            for size in self.padded_sizes or [1]:
                list(self.embed([prepared] * size, settings))

    def prepare(
        self, image: Image.Image | PreparedImage, settings: Settings, *, original: bool = True
    ) -> PreparedImage:
        """Resize an image for the graphs, unless it is already prepared."""
        if isinstance(image, PreparedImage):
            return image
        return prepare(self.bundle, image, settings, original=original)

    def embed(
        self,
        images: Iterable[Image.Image | PreparedImage],
        settings: Settings,
        *,
        keep_pictures: bool = False,
        skip: int = 0,
    ) -> Iterator[Embedding]:
        """Yield the features of each RGB image, of any size, and of its views, in order.

        `skip` leaves out that many of each image's first vectors, starting with the original's, for
        a caller that has them already.
        """
        return self._pipelined(
            (self.prepare(image, settings, original=not skip) for image in images),
            lambda batch: self.submit(batch, settings, keep_pictures=keep_pictures, skip=skip),
        )

    def submit(
        self,
        batch: list[PreparedImage],
        settings: Settings,
        *,
        keep_pictures: bool = False,
        skip: int = 0,
    ) -> Callable[[], list[Embedding]]:
        """Give the device one batch of `embed`'s work. Return a function that waits for it."""
        wanted, batch = len(batch), self._padded(batch)
        device, encoder, count = self.device, self._engine("encode"), len(batch)
        originals, features = (self._encoder_buffers[n] for n in ("image", "features"))
        found, pictures = [], []
        self._warn_of_crop(max(one.discarded for one in batch))
        if not skip:
            device.upload(originals.rows(0, count), np.array([one.for_encoder for one in batch]))
            encoder.run(image=originals.rows(0, count), features=features.rows(0, count))
            found.append(device.download(features.rows(0, count)))
        if settings.views:
            self.view_generator.prepare([one.source for one in batch if one.source])
        for view in range(max(skip - 1, 0), settings.views):
            for decoded in self.view_generator.generate(view, settings):
                rows = features.rows(0, decoded.for_encoder.shape[0])
                encoder.run(image=decoded.for_encoder, features=rows)
                found.append(device.download(rows))
                if keep_pictures:
                    pictures.append(device.download(decoded.pictures))

        def wait() -> list[Embedding]:
            device.synchronize()
            by_view = np.concatenate(found).reshape(1 + settings.views - skip, count, -1)
            by_image = map(Embedding, by_view.swapaxes(0, 1), _by_image(pictures, count))
            return list(by_image)[:wanted]

        return wait

    def small_features(self, pictures: np.ndarray) -> np.ndarray:
        """Run the small network on (pictures, side, side, 3) bytes, and return their features."""
        engine, parts = self._engine(SMALL), []
        image, features = (self._small_buffers[name] for name in ("image", "features"))
        for start in range(0, len(pictures), image.shape[0]):
            count = len(some := pictures[start : start + image.shape[0]])
            self.device.upload(image.rows(0, count), some)
            engine.run(image=image.rows(0, count), features=features.rows(0, count))
            parts.append(self.device.download(features.rows(0, count)))
        self.device.synchronize()
        return np.concatenate(parts)

    @cached_property
    def reference_features(self) -> np.ndarray:
        """(pictures, width): the features of the pictures that novelty is measured against."""
        embeddings = self.embed(reference_pictures(), self.bundle.settings(views=0))
        return np.array([one.features[0] for one in embeddings], np.float32)

    def generate(
        self, images: Iterable[Image.Image], settings: Settings
    ) -> Iterator[GeneratedViews]:
        """Yield each image's views as pictures, without loading the encoder."""

        def submit(sources: list[ViewSource]) -> Callable[[], list[GeneratedViews]]:
            padded = self._padded(sources)
            starts = self.device.download(self.view_generator.prepare(padded))
            chunks = [
                self.device.download(decoded.pictures)
                for view in range(settings.views)
                for decoded in self.view_generator.generate(view, settings)
            ]

            def wait() -> list[GeneratedViews]:
                self.device.synchronize()
                identities = (source.identity for source in sources)
                return list(map(GeneratedViews, identities, starts, _by_image(chunks, len(padded))))

            return wait

        recipe = self.bundle.manifest.recipe
        return self._pipelined((source_of(image, recipe) for image in images), submit)

    def _pipelined(
        self, items: Iterator[T], submit: Callable[[list[T]], Callable[[], list[R]]]
    ) -> Iterator[R]:
        """Run the items in batches, reading the next batch while the device works on this one."""
        batch = list(islice(items, self.batch_size))
        while batch:
            wait, failure = submit(batch), None
            try:
                batch = list(islice(items, self.batch_size))
            except Exception as error:
                failure = error
            yield from wait()
            if failure:
                raise failure

    def _padded(self, batch: list[T]) -> list[T]:
        size = next((size for size in self.padded_sizes if size >= len(batch)), len(batch))
        return batch + batch[-1:] * (size - len(batch))

    def _warn_of_crop(self, discarded: float) -> None:
        if discarded > _MUCH_CUT and not self._warned_of_crop:
            self._warned_of_crop = True
            log.warning(
                f"This bundle's centre crop discards {discarded:.0%} of one of these images, and "
                "perhaps as much of others. If what tells the classes apart can lie near an edge, "
                "export a bundle that squashes or pads images, and enrol again"
                f"{for_caller(': --fit squash or --fit pad', '')}."
            )

    def _engine(self, name: str) -> Engine:
        if name not in self._engines:
            self._engines[name] = self._load(name)
        return self._engines[name]

    @cached_property
    def _encoder_buffers(self) -> dict[str, Buffer]:
        encoder = self._engine("encode")
        return {n: encoder.allocate(n, self.batch_size) for n in ("image", "features")}

    @cached_property
    def _small_buffers(self) -> dict[str, Buffer]:
        small = self._engine(SMALL)
        return {n: small.allocate(n, small.graph.max_batch) for n in ("image", "features")}

    def _open(self, target: Target | None, compile: bool) -> Device:
        return open_device(self.bundle, target, compile=compile)

    def _load(self, name: str) -> Engine:
        if not self._allow_random:
            self.bundle.refuse_random([name])
        return load_engine(self.device, self.bundle, name, self.batch_size)


def _by_image(chunks: list[np.ndarray], count: int) -> list[list[np.ndarray]]:
    """Regroup by image the pictures that were made view by view, a few images at a time."""
    flat = [picture for chunk in chunks for picture in chunk]
    return [flat[row::count] for row in range(count)]
