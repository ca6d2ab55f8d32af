"""Feature vectors on disk, in SQLite, so that an interrupted run keeps what it had computed."""

from __future__ import annotations

import logging
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL

from onesdaug.bundle import Bundle
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.files import is_writable, key_of
from onesdaug.runtime.chain import RunInfo
from onesdaug.schema import refuse_newer

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
FILE = "features.sqlite"
FEATURES_VERSION = 1
"""Part of the cache's keys. Raise it when a change to `runtime` changes an image's features."""
MOST_BYTES = 512 << 20
"""Past this size, the oldest quarter of the vectors makes room."""
_WRITE_SECONDS = 2.0
_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS features (
    maker TEXT, image BLOB, view INTEGER, vector BLOB, checksum INTEGER,
    PRIMARY KEY (maker, image, view)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class FeatureCache:
    """Stored feature vectors, by `maker`, image and view number.

    `image` is a file's digest, and `maker` is a hash of all else that shaped the vector.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._unwritten: list[tuple[str, bytes, int, bytes, int]] = []
        self._written_at = time.monotonic()

    def get(self, maker: str, image: bytes, views: int) -> list[np.ndarray]:
        """Return an image's first `views` vectors, stopping at one that is missing or damaged."""
        query = "SELECT view, vector, checksum FROM features WHERE maker = ? AND image = ?"
        whole = {
            view: vector
            for view, vector, checksum in self._database.execute(query, (maker, image))
            if zlib.crc32(vector) == checksum
        }
        count = next((view for view in range(views) if view not in whole), views)
        return [np.frombuffer(whole[view], "<f4") for view in range(count)]

    def put(self, maker: str, image: bytes, first: int, vectors: np.ndarray) -> None:
        """Add an image's vectors, numbered from `first`. They are written every few seconds."""
        for view, vector in enumerate(vectors, first):
            data = vector.astype("<f4").tobytes()
            self._unwritten.append((maker, image, view, data, zlib.crc32(data)))
        if time.monotonic() - self._written_at > _WRITE_SECONDS:
            self.write()

    def write(self) -> None:
        """Commit the vectors that have not been written yet."""
        rows, self._unwritten = self._unwritten, []
        if rows:
            with self._database:
                self._database.executemany("REPLACE INTO features VALUES (?, ?, ?, ?, ?)", rows)
                self._trim()
        self._written_at = time.monotonic()

    def _trim(self) -> None:
        pages, free, size = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * size > MOST_BYTES:
            self._database.execute(
                "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid "
                "LIMIT (SELECT count(*) / 4 + 1 FROM features))"
            )


def encoder_key(run_info: RunInfo, bundle: Bundle, *parts: object) -> str:
    """Return the `maker` of vectors from a bundle's encoder as it runs here, and from `parts`."""
    return key_of(
        [run_info.backend, run_info.version, run_info.device, run_info.precisions["encode"]],
        [np.__version__, PIL.__version__, FEATURES_VERSION],
        [run_info.files["encode"], bundle.preprocessing.model_dump()],
        parts,
    )


@contextmanager
def cache_folder(bundle: Bundle, given: Path | None) -> Iterator[Path]:
    """Yield the given folder, else the bundle's cache, or a temporary one if that is read-only."""
    if given or (is_writable(bundle.cache) and is_writable(bundle.cache / FILE)):
        yield given or bundle.cache
        return
    log.info(
        f"{bundle.folder} is read-only, so this run's results are not kept for the next. To keep "
        "them, give --cache DIR."
    )
    with TemporaryDirectory(prefix="onesdaug-") as folder:
        yield Path(folder)


@contextmanager
def open_cache(folder: Path, seconds: float = 60) -> Iterator[FeatureCache]:
    """Open or create the feature cache in a folder. Several processes may share one.

    `seconds` is how long to wait for another's write.
    """
    path = folder / FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the cache's folder ({error}). Give another --cache."
        ) from error
    try:
        with closing(sqlite3.connect(path, timeout=seconds, check_same_thread=False)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            refuse_newer(path, {"version": version}, FORMAT_VERSION)
            if not version:
                database.executescript(_CREATE)
            cache = FeatureCache(database)
            try:
                yield cache
            finally:
                cache.write()
    except sqlite3.Error as error:
        raise OnesdaugError(
            f"Cannot use the cache {path}: {error}. Free some space if the disk is full, delete "
            "the file if it is damaged, or give another --cache."
        ) from error
