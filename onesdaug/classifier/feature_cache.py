"""The feature cache: vectors on disk, in SQLite, so that no command encodes a file twice.

They describe the user's photos, so they are kept in that user's private cache folder.
"""

from __future__ import annotations

import logging
import re
import shutil
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import PIL
from platformdirs import user_cache_path

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import MANIFEST
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.files import is_writable, key_of, remove, stamp_of
from onesdaug.runtime.chain import RunInfo
from onesdaug.schema import refuse_newer

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
FILE = "features.sqlite"
ADAPTED = "adapted"
"""The folder beside it, in which `eval` keeps the scores of adapted encoders."""
FINGERPRINT = "fingerprint"
"""The kind of light view under which an image's fingerprint is kept."""
FEATURES_VERSION = 1
"""Part of the cache's keys. Raise it when a change to the code changes an image's features."""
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
_VECTOR = "ifnull(CAST(vector AS BLOB), x'')"
"""The column as bytes, whatever type damage has given it."""
_NOT_DAMAGE = re.compile("locked|is full|readonly|unable to open|I/O|closed")
"""In the messages of SQLite's errors that lie with the machine, and not in the file."""
_Row = tuple[str, bytes, int, bytes, int]


class CacheKey(NamedTuple):
    """What a file's vectors are stored under."""

    encoder_key: str
    """A hash of all that shaped them, other than the file."""
    file_hash: bytes


class FeatureCache:
    """The cache in a folder, or else the user's. Threads and processes may share it.

    A damaged file is replaced by an empty one. Any other fault is an error, unless the cache is
    `optional`, in which case it turns off.
    """

    def __init__(self, folder: Path | None = None, *, optional: bool = False) -> None:
        self._folder, self._optional = folder, optional
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        self._is_off = False
        self._unwritten: list[_Row] = []
        self._written_at = time.monotonic()

    def __enter__(self) -> FeatureCache:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            try:
                self.write()
            finally:
                self._is_off = True
                self._disconnect()

    def get(self, key: CacheKey, views: int = 1) -> list[np.ndarray]:
        """Return an image's first `views` vectors, stopping at one that is missing or damaged."""
        query = f"SELECT view, {_VECTOR}, checksum FROM features WHERE maker = ? AND image = ?"
        rows = self._run(lambda database: database.execute(query, key).fetchall()) or ()
        whole = {view: vector for view, vector, checksum in rows if zlib.crc32(vector) == checksum}
        count = next((view for view in range(views) if view not in whole), views)
        return [np.frombuffer(whole[view], "<f4") for view in range(count)]

    def put(self, key: CacheKey, vectors: np.ndarray, first: int = 0) -> None:
        """Add an image's vectors, numbered from `first`. They are written every few seconds."""
        with self._lock:
            for view, vector in enumerate(vectors, first):
                data = vector.astype("<f4").tobytes()
                self._unwritten.append((*key, view, data, zlib.crc32(data)))
            if time.monotonic() - self._written_at > _WRITE_SECONDS:
                self.write()

    def get_image_id(self, key: CacheKey) -> str:
        """Return the hash of a file's pixels, or "" if it is not stored."""
        return np.array(self.get(_id_key(key)), np.uint8).tobytes().decode()

    def put_image_id(self, key: CacheKey, id: str) -> None:
        """Store the hash of a file's pixels, as a vector of its letters."""
        self.put(_id_key(key), np.array([list(id.encode())]))

    def write(self) -> None:
        """Commit the vectors that have not been written yet."""
        with self._lock:
            rows, self._unwritten = self._unwritten, []
            if rows:
                self._run(lambda database: _insert(database, rows))
            self._written_at = time.monotonic()

    def copy_from(self, other: Path) -> None:
        """Add the vectors of another cache, or as many as can be read if it is damaged."""
        for rows in _rows_of(other):
            self._unwritten += rows
            self.write()

    def _run(self, work: Callable[[sqlite3.Connection], Any]) -> Any:
        """Return what `work` does with the database, or None if the cache is off."""
        with self._lock:
            try:
                return None if self._is_off else self._run_or_replace(work)
            except (InputError, sqlite3.Error, OSError) as error:
                if self._optional:
                    log.info(f"Features are not kept for the next run: {error}")
                    self._is_off = True
                    return None
                if isinstance(error, InputError):
                    raise
                kind = InputError if isinstance(error, OSError) else OnesdaugError
                raise kind(
                    f"Cannot use the cache in {self._folder or 'your cache folder'}: {error}. Free "
                    "some space if the disk is full, or give another --cache."
                ) from error

    def _run_or_replace(self, work: Callable[[sqlite3.Connection], Any]) -> Any:
        self._folder = self._folder or user_folder()
        path = self._folder / FILE
        try:
            return work(self._database or self._connect(path))
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if _NOT_DAMAGE.search(str(error)):
                raise
        log.info(f"The cache {path} is damaged, so it is replaced by an empty one.")
        self._disconnect()
        _delete(path)
        return work(self._connect(path))

    def _connect(self, path: Path) -> sqlite3.Connection:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # SQLite gives its journal the same mode.
        patience = 5 if self._optional else 60  # The seconds to wait for another's write.
        self._database = sqlite3.connect(path, timeout=patience, check_same_thread=False)
        if not _version(self._database, path):
            self._database.executescript(_CREATE)
        return self._database

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


def _id_key(key: CacheKey) -> CacheKey:
    return key._replace(encoder_key=f"{key.encoder_key}-id")


def _version(database: sqlite3.Connection, path: Path) -> int:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    refuse_newer(path, {"version": version}, FORMAT_VERSION)
    return int(version)


def _insert(database: sqlite3.Connection, rows: list[_Row]) -> None:
    with database:
        database.executemany("REPLACE INTO features VALUES (?, ?, ?, ?, ?)", rows)
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * size > MOST_BYTES:
            database.execute(
                "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid "
                "LIMIT (SELECT count(*) / 4 + 1 FROM features))"
            )


def _rows_of(path: Path) -> Iterator[list[_Row]]:
    uri = f"{path.resolve().as_uri()}?mode=rw"  # It does not make a file that has just gone.
    try:
        with closing(sqlite3.connect(uri, timeout=60, uri=True)) as database:
            _version(database, path)
            found = database.execute(
                f"SELECT maker, image, view, {_VECTOR}, checksum FROM features"
            )
            yield from iter(lambda: found.fetchmany(2000), [])
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if _NOT_DAMAGE.search(str(error)):
            raise


def _delete(path: Path) -> None:
    for file in (path.with_name(f"{path.name}-journal"), path):
        file.unlink(missing_ok=True)


def encoder_key(run_info: RunInfo, bundle: Bundle, *parts: object) -> str:
    """Return a hash of a bundle's encoder as it runs here, and of what else shapes its vectors."""
    return key_of(
        [run_info.backend, run_info.version, run_info.device, run_info.precisions["encode"]],
        [np.__version__, PIL.__version__, FEATURES_VERSION],
        [run_info.files["encode"], bundle.preprocessing.model_dump()],
        parts,
    )


def originals_key(run_info: RunInfo, bundle: Bundle, jpeg_side: int, region: object = None) -> str:
    """Return the `encoder_key` of images with no views, which every command shares."""
    return encoder_key(run_info, bundle, region, jpeg_side)


def light_view_key(originals: str, kind: str) -> str:
    """Return the `encoder_key` of one kind of light view, from that of the originals."""
    return f"{originals}-{kind}"


def user_cache(bundle: Path) -> FeatureCache:
    """Return the user's cache for a command that classifies. A fault only turns it off."""
    if (bundle / MANIFEST).is_file():
        move_out_of(bundle)
    return FeatureCache(optional=True)


def user_folder() -> Path:
    """Return this user's cache folder, after making it so that no one else can read it."""
    folder = user_cache_path("onesdaug", appauthor=False)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def move_out_of(bundle: Path) -> None:
    """Move the features that an earlier release kept in a bundle's folder to the user's cache."""
    file, scores = bundle / "cache" / FILE, bundle / "cache" / ADAPTED
    if not (stamp := stamp_of(file) + stamp_of(scores)):
        return
    try:
        copied = user_folder() / f"copied-{key_of(stamp)}"  # So that it is not done on each run.
        if not copied.exists():
            if file.exists():
                with FeatureCache() as cache:
                    cache.copy_from(file)
            if scores.exists():
                (new := user_folder() / ADAPTED).mkdir(exist_ok=True)
                for one in scores.glob("*.json"):
                    shutil.copyfile(one, new / one.name)
            copied.touch()
            log.info(f"The features in {file.parent} are now kept in {copied.parent}.")
        if is_writable(file.parent):
            _delete(file)
            remove(scores)
            copied.unlink(missing_ok=True)
            return
        cause: object = "it cannot be changed"
    except (OnesdaugError, OSError) as error:
        cause = error.__cause__ or error
    log.warning(
        f"{file.parent} still holds the features of earlier photos ({cause}). Delete that folder "
        "before you share the bundle."
    )


@contextmanager
def cache_folder(bundle: Bundle, given: Path | None) -> Iterator[Path]:
    """Yield the given folder, else the user's, or a temporary one if that cannot be written."""
    folder = given
    if not (given and given.resolve() == bundle.cache.resolve()):
        move_out_of(bundle.folder)
    with suppress(OSError):
        if not given and is_writable(user_folder() / FILE):
            folder = user_folder()
    if folder:
        yield folder
        return
    log.info(
        "Your cache folder cannot be written, so this run's results are not kept for the next. To "
        "keep them, give --cache DIR."
    )
    with TemporaryDirectory(prefix="onesdaug-") as scratch:
        yield Path(scratch)
