"""File helpers: atomic writes, locks against other writers, size limits and digests."""

from __future__ import annotations

import glob
import hashlib
import json
import logging
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onesdaug.errors import InputError

DATA = Path(__file__).parent / "data"
"""The files that ship in the package."""
PARTIAL_SUFFIX = ".partial"


def link_target(path: Path) -> Path:
    """Return the file that a symbolic link leads to, which need not exist, or else `path`."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def is_writable(path: Path) -> bool:
    """Return whether this user may write to `path`, or make it if it does not exist."""
    nearest = next(one for one in (path, *path.absolute().parents) if os.path.exists(one))
    return os.access(nearest, os.W_OK)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, and is removed if not.

    The block makes a file or a folder there. As in an ordinary write, a symbolic link is followed,
    and what is replaced keeps its permissions.
    """
    earlier = _replaced(path)
    path = link_target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        if earlier and stat.S_ISREG(earlier.st_mode):
            scratch.touch(0o600)  # A private file's new content must never be open to others.
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        if earlier:
            _give_permissions(scratch, earlier)
        scratch.replace(path)
    finally:
        remove(scratch)


def _replaced(path: Path) -> os.stat_result | None:
    """Return the status of the file or folder at `path`, if any. A device or a pipe is refused."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise InputError(f"{path} is a device or a pipe, and cannot be replaced. Name a file.")
    return status


def _give_permissions(path: Path, like: os.stat_result) -> None:
    """Copy a group, an owner and a mode, as far as this user and this file system allow."""
    if sys.platform == "win32":  # There, a file takes its permissions from its folder.
        return
    with suppress(OSError):
        os.chown(path, -1, like.st_gid)
        os.chown(path, like.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(like.st_mode))


def write_atomically(path: Path, data: bytes | memoryview | str) -> None:
    """Write a file whole or not at all. Text is encoded as UTF-8."""
    with staged(path) as scratch:
        scratch.write_bytes(data.encode() if isinstance(data, str) else data)


@contextmanager
def locked(lock: Path, busy: str, *, abandoned: str = ".*", waits: bool = False) -> Iterator[None]:
    """Hold a lock file, or raise `InputError` with the message `busy` if another process has it.

    The lock is released when its holder dies. `abandoned` matches the scratch files beside the lock
    that a killed holder may have left, which are deleted. If it `waits`, `busy` is only logged.
    """
    from filelock import FileLock, Timeout  # Imported late, to keep `--help` quick.

    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout as error:
        if not waits:
            raise InputError(busy) from error
        logging.getLogger(__name__).info(busy)
        held = FileLock(lock).acquire()
    with held:
        remove_abandoned(lock.parent, abandoned)
        yield


def remove_abandoned(folder: Path, pattern: str = ".*") -> None:
    """Delete the scratch files that an interrupted `staged` left in a folder."""
    for scratch in list(folder.glob(pattern + PARTIAL_SUFFIX)):
        remove(scratch)


def scratch_pattern(path: Path) -> str:
    """Return the pattern by which `remove_abandoned` finds the scratch files of one path."""
    return f".{glob.escape(path.name)}.????????"


def clear_abandoned(path: Path) -> None:
    """Delete the scratch files that a killed writer of `path` left beside it."""
    path = link_target(path)
    remove_abandoned(path.parent, scratch_pattern(path))


def open_limited(path: Path, most: int) -> IO[bytes]:
    """Open a regular file of at most `most` bytes for reading, or raise `OSError`.

    Pipes and devices are refused, since reading one may hang.
    """
    try:
        status = path.stat()
    except ValueError as error:  # A null character.
        raise OSError("no file can have that name") from error
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a file")
    if status.st_size > most:
        raise OSError(f"it has {status.st_size:,} bytes, and the limit is {most >> 20:,} MiB")
    return path.open("rb")


def refuse_hard_links(path: Path) -> None:
    """Refuse a weights file that has a second name, since onnx-ir will not read one."""
    if path.stat().st_nlink > 1:
        raise InputError(
            f"{path} is hard-linked to another file, and the ONNX library refuses such weights. "
            "Use a plain copy of the bundle."
        )


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return values that change when a file is written or replaced, or () if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """Return a 16-character hash of JSON-like values, which changes when any of them does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
