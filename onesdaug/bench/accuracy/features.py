"""The features of a dataset's images and of their views: from the cache, or computed into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

from onesdaug.bench.accuracy.cache import FeatureCache
from onesdaug.errors import InputError
from onesdaug.files import file_digest, key_of
from onesdaug.progress import Progress
from onesdaug.recipe import Settings
from onesdaug.runtime import augmenter, chain, classical, denoiser, draws, images, schedule
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.images import load_image

_Compute = Callable[[Iterator[Image.Image], int], Iterator[np.ndarray]]
"""From images to the vectors of each, less those before a given view."""
_SCORING_ONLY = {"views", "original_weight", "gate", "metric", "temperature"}


def view_settings(settings: Settings) -> dict[str, object]:
    """Those that shape a generated view. A new setting counts until it is known not to."""
    return settings.model_dump(exclude=_SCORING_ONLY)


def image_digests(paths: Sequence[Path], progress: Progress) -> list[bytes]:
    digests = []
    for done, path in enumerate(paths):
        progress.update("reading the images", done, len(paths))
        try:
            digests.append(xxhash.xxh3_128_digest(path.read_bytes()))
        except OSError as error:
            raise InputError(
                f"Cannot read the image {path}: {error.strerror}. Replace it or leave it out."
            ) from error
    return digests


class Features:
    """Each method returns (images, vectors, width), with zeros for an image that is not wanted."""

    def __init__(
        self, run: Chain, cache: FeatureCache, paths: Sequence[Path], progress: Progress
    ) -> None:
        self._chain = run
        self._cache = cache
        self._paths = paths
        self._progress = progress
        self.digests = image_digests(paths, progress)
        self.computed = 0
        """Vectors that were not in the cache."""

    def originals(self) -> np.ndarray:
        settings = self._chain.bundle.settings(views=0)

        def compute(pictures: Iterator[Image.Image], first: int) -> Iterator[np.ndarray]:
            return (embedding.features for embedding in self._chain.embed(pictures, settings))

        return self._collect("encoding", self._key(), range(len(self._paths)), 1, compute)

    def generated(self, wanted: Sequence[int], settings: Settings) -> np.ndarray:
        manifest = self._chain.bundle.manifest
        assert manifest.tables is not None
        key = self._key(
            [self._graph_key(name) for name in sorted(manifest.graphs)],
            manifest.tables.sha256,
            view_settings(settings),
            modules=(augmenter, denoiser, draws, schedule),
        )

        def compute(pictures: Iterator[Image.Image], first: int) -> Iterator[np.ndarray]:
            return (e.features for e in self._chain.embed(pictures, settings, skip=1 + first))

        activity = f"generating views at noise {settings.noise:g}"
        return self._collect(activity, key, wanted, settings.views, compute)

    def classical(self, wanted: Sequence[int], settings: Settings) -> np.ndarray:
        bundle, count = self._chain.bundle, settings.views
        make = partial(
            classical.classical_view, side=bundle.preprocessing.resize, seed=settings.seed
        )

        def compute(pictures: Iterator[Image.Image], first: int) -> Iterator[np.ndarray]:
            views = (make(one, view=view) for one in pictures for view in range(first, count))
            embeddings = self._chain.embed(views, bundle.settings(views=0))
            while group := list(islice(embeddings, count - first)):
                yield np.concatenate([embedding.features for embedding in group])

        key = self._key(settings.seed, modules=(classical, draws))
        return self._collect("making classical views", key, wanted, count, compute)

    def _graph_key(self, name: str) -> list[str]:
        graph = self._chain.bundle.manifest.graphs[name]
        return [file.sha256 for file in self._chain.device.backend.files(graph)]

    def _key(self, *parts: object, modules: Sequence[object] = ()) -> str:
        backend = self._chain.device.backend
        code = [file_digest(Path(vars(module)["__file__"])) for module in (images, chain, *modules)]
        return key_of(
            [backend.name, backend.version, backend.device],
            [version("numpy"), version("pillow"), code],
            [self._graph_key("encode"), self._chain.bundle.preprocessing.model_dump()],
            parts,
        )

    def _collect(
        self, activity: str, key: str, wanted: Sequence[int], count: int, compute: _Compute
    ) -> np.ndarray:
        (width,) = self._chain.bundle.manifest.graphs["encode"].outputs["features"].shape
        table = np.zeros((len(self._paths), count, width), np.float32)
        by_known: list[list[int]] = [[] for _ in range(count + 1)]
        for row in wanted:
            known = self._cache.get(key, self.digests[row], count)
            table[row, : len(known)] = np.reshape(known, (-1, width))
            by_known[len(known)].append(row)
        done = len(by_known.pop())
        for first, rows in enumerate(by_known):
            found = compute((load_image(self._paths[row]) for row in rows), first)
            for row in rows:
                self._progress.update(activity, done, len(wanted))
                table[row, first:] = next(found)
                self._cache.put(key, self.digests[row], first, table[row, first:])
                done += 1
                self.computed += count - first
        self._cache.write()
        return table
