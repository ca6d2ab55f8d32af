"""The features of a dataset's images and of their views: from the cache, or computed into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image, ImageEnhance

from onesdaug import progress
from onesdaug.bundle.manifest import TEXT
from onesdaug.bundle.recipe import Fit
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.feature_cache import (
    FEATURES_VERSION,
    FINGERPRINT,
    CacheKey,
    FeatureCache,
    encoder_key,
    light_view_key,
    originals_key,
)
from onesdaug.files import key_of
from onesdaug.inputs.images import light, scenes
from onesdaug.inputs.images.decoding import LEAST_SIDE, ImageFile
from onesdaug.inputs.images.resizing import identity, least_jpeg_side, square, warped
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.cluster import Workers
from onesdaug.runtime.draws import random_warp

_Compute = Callable[[Chain, Iterator[Image.Image], Settings, int], Iterator[np.ndarray]]
"""A function that yields each image's vectors, leaving out those before a given view."""
JITTER = 0.4
"""The most by which a classical view changes brightness, contrast and colour."""


def _encoded(
    run: Chain, pictures: Iterator[Image.Image], settings: Settings, first: int
) -> Iterator[np.ndarray]:
    skip = 1 + first if settings.views else 0
    return (embedding.features for embedding in run.embed(pictures, settings, skip=skip))


def _classical(
    run: Chain, pictures: Iterator[Image.Image], settings: Settings, first: int
) -> Iterator[np.ndarray]:
    side, wanted = run.bundle.preprocessing.resize, range(first, settings.views)
    seed, fit = settings.seed, run.bundle.manifest.recipe.view_fit
    views = (classical_view(p, side, seed, v, fit) for p in pictures for v in wanted)
    embeddings = run.embed(views, settings.replace(views=0))
    while group := list(islice(embeddings, len(wanted))):
        yield np.concatenate([embedding.features for embedding in group])


def _light(
    kind: str, run: Chain, pictures: Iterator[Image.Image], settings: Settings, first: int
) -> Iterator[np.ndarray]:
    prepared = (run.prepare(picture, settings) for picture in pictures)
    if kind == FINGERPRINT:
        return (scenes.fingerprint(one)[None] for one in prepared)
    views = (light.view_of(one, kind) for one in prepared)
    return (embedding.features for embedding in run.embed(views, settings))


def _job(
    compute: _Compute,
    settings: Settings,
    first: int,
    run: Chain,
    items: Sequence[tuple[int, ImageFile]],
) -> Iterator[tuple[int, np.ndarray]]:
    side = LEAST_SIDE if settings.views else least_jpeg_side(run.bundle)
    found = compute(run, (file.load(side) for _, file in items), settings, first)
    return zip((row for row, _ in items), found, strict=True)


def _names_job(run: Chain, items: Sequence[tuple[int, str]]) -> Iterator[tuple[int, np.ndarray]]:
    vectors = run.text_encoder.encode_names([text for _, text in items])
    return zip((row for row, _ in items), vectors, strict=True)


def name_vectors(workers: Workers, cache: FeatureCache, names: Sequence[str]) -> np.ndarray:
    """Return (names, width): each class name's vector, from the cache or computed into it."""
    info, graph = workers.run_info, workers.bundle.manifest.graphs[TEXT]
    files = [file.sha256 for file in graph.files]
    key = key_of("names", FEATURES_VERSION, info.backend, info.version, info.device, files)
    found = [cache.get(CacheKey(key, name.encode())) for name in names]
    missing = [(row, name) for row, name in enumerate(names) if not found[row]]
    if missing:
        progress.update("reading the class names")
    for row, vector in workers.map(_names_job, missing):
        found[row] = [vector]
        cache.put(CacheKey(key, names[row].encode()), vector[None])
    return np.concatenate(found)


class DatasetFeatures:
    """The features of a list of images, read from the cache or computed into it.

    Each method returns (images, vectors, width), with zeros for an image that is not wanted.
    """

    def __init__(self, workers: Workers, cache: FeatureCache, files: Sequence[ImageFile]) -> None:
        self._workers = workers
        self._bundle = workers.bundle
        self._cache = cache
        self._files = files
        self.digests = [file.digest for file in files]
        self.computed = 0
        """The number of vectors that were not in the cache."""

    def originals(self) -> np.ndarray:
        """Return the features of every original image, which are those that `classify` caches."""
        settings, everyone = self._bundle.settings(views=0), range(len(self._files))
        # Release 0.1.0 kept eval's own under a key with no parts.
        return self._collect(
            "encoding", self._originals_key, everyone, settings, _encoded, self._key()
        )

    def generated(self, wanted: Sequence[int], settings: Settings) -> np.ndarray:
        """Return the features of the generated views of the `wanted` images."""
        tables = self._bundle.manifest.tables
        assert tables is not None
        run_info, fit = self._workers.run_info, self._bundle.manifest.recipe.view_fit_key
        key = self._key(run_info.files, run_info.precisions, tables.sha256, settings.of_views, *fit)
        activity = f"generating views at noise {settings.noise:g}"
        return self._collect(activity, key, wanted, settings, _encoded)

    def classical(self, wanted: Sequence[int], settings: Settings) -> np.ndarray:
        """Return the features of the classical views (warp and jitter) of the `wanted` images."""
        key = self._key("classical", settings.seed, *self._bundle.manifest.recipe.view_fit_key)
        return self._collect("making classical views", key, wanted, settings, _classical)

    def light(self, wanted: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of the `wanted` images' light views, and their fingerprints."""

        def of_kind(kind: str, width: int | None = None) -> np.ndarray:
            key, settings = (
                light_view_key(self._originals_key, kind),
                self._bundle.settings(views=0),
            )
            compute = partial(_light, kind)
            return self._collect(
                f"making {kind} views", key, wanted, settings, compute, None, width
            )

        views = np.concatenate([of_kind(kind) for kind in light.KINDS], 1)
        return views, of_kind(FINGERPRINT, scenes.FINGERPRINT)[:, 0]

    @property
    def _originals_key(self) -> str:
        return originals_key(self._workers.run_info, self._bundle, least_jpeg_side(self._bundle))

    def _key(self, *parts: object) -> str:
        return encoder_key(self._workers.run_info, self._bundle, *parts)

    def _collect(
        self,
        activity: str,
        key: str,
        wanted: Sequence[int],
        settings: Settings,
        compute: _Compute,
        earlier_key: str | None = None,
        width: int | None = None,
    ) -> np.ndarray:
        count, width = settings.views or 1, width or self._bundle.width
        table = np.zeros((len(self._files), count, width), np.float32)
        by_known: list[list[int]] = [[] for _ in range(count + 1)]
        for row in wanted:
            known = self._cache.get(CacheKey(key, self.digests[row]), count)
            if earlier_key and not known:
                known = self._cache.get(CacheKey(earlier_key, self.digests[row]))
            table[row, : len(known)] = np.reshape(known, (-1, width))
            by_known[len(known)].append(row)
        done = len(by_known.pop())
        for first, rows in enumerate(by_known):
            if rows:
                progress.update(activity, done, len(wanted))
            job, items = (
                partial(_job, compute, settings, first),
                [(r, self._files[r]) for r in rows],
            )
            for row, vectors in self._workers.map(job, items):
                table[row, first:] = vectors
                self._cache.put(CacheKey(key, self.digests[row]), table[row, first:], first)
                done += 1
                self.computed += count - first
                progress.update(activity, done, len(wanted))
        self._cache.write()
        return table


def classical_view(
    image: Image.Image, side: int, seed: int, view: int, fit: Fit = "crop"
) -> Image.Image:
    """Return the baseline for a generated view: the same warp, and then colour jitter."""
    random = np.random.default_rng([identity(image), view, seed])
    result = warped(square(image, side, fit), random_warp(random))
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        result = change(result).enhance(random.uniform(1 - JITTER, 1 + JITTER))
    return result
