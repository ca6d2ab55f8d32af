"""Writing files so that a reader sees the old content or the new, and naming content by digest."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, and is removed if not.

    The block makes a file or a folder there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        remove(scratch)


def write_atomically(path: Path, data: bytes | memoryview | str) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(data.encode() if isinstance(data, str) else data)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """A short name for JSON-like values, which changes when any of them does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
