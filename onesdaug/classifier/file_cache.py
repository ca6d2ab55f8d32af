"""The features of files that were encoded before, so that no file is encoded twice."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from onesdaug.bundle.manifest import MANIFEST
from onesdaug.errors import OnesdaugError
from onesdaug.runtime.feature_cache import FeatureCache, encoder_key, move_out_of, open_cache
from onesdaug.runtime.shared import SharedChain

log = logging.getLogger(__name__)
_PATIENCE = 5
"""The seconds to wait for another process's write."""


class Slot(NamedTuple):
    """Where a file's features are kept."""

    maker: str
    digest: bytes


class FileCache:
    """The user's feature cache, for any thread. A fault in it only turns it off."""

    def __init__(self, chain: SharedChain) -> None:
        self._chain, self._lock, self._stack = chain, threading.Lock(), ExitStack()
        self._cache: FeatureCache | None = None
        self._is_off = False
        if (chain.folder / MANIFEST).is_file():
            move_out_of(chain.folder)

    def maker(self, *reading: object) -> str:
        """Return a hash of the encoder as it runs here, and of how files are read for it."""
        return encoder_key(self._chain.opened.run_info, self._chain.bundle, *reading)

    def get(self, slot: Slot) -> tuple[np.ndarray | None, str]:
        """Return a file's features as (1, width) and its id. Either may be absent."""
        features, letters = list[np.ndarray](), list[np.ndarray]()
        with self._guarded():
            if cache := self._opened():
                features = cache.get(slot.maker, slot.digest, 1)
                letters = cache.get(f"{slot.maker}-id", slot.digest, 1)
        return np.array(features) if features else None, np.array(
            letters, np.uint8
        ).tobytes().decode()

    def put(self, slot: Slot, features: np.ndarray | None = None, id: str = "") -> None:
        """Keep a file's features, or its id."""
        with self._guarded():
            if (cache := self._opened()) and features is not None:
                cache.put(slot.maker, slot.digest, 0, features)
            if cache and id:
                cache.put(f"{slot.maker}-id", slot.digest, 0, np.array([list(id.encode())]))

    def close(self) -> None:
        """Write what is new."""
        with self._guarded():
            self._is_off = True
            self._stack.close()

    def _opened(self) -> FeatureCache | None:
        if not (self._cache or self._is_off):
            self._cache = self._stack.enter_context(open_cache(seconds=_PATIENCE))
        return None if self._is_off else self._cache

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (OnesdaugError, sqlite3.Error, OSError) as error:
                if not self._is_off:
                    log.info(f"Features are not kept for the next run: {error.__cause__ or error}")
                self._is_off = True
