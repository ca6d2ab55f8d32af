"""Decoding every image before a run starts, without having to decode it again during the run.

A bad file must be named before any model loads or any answer is printed. What the graphs need of
each image is small, so the first pass keeps it in a temporary file.
"""

from __future__ import annotations

import os
import pickle
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, TypeVar

from onesdaug import progress
from onesdaug.engines.host import thread_limit

KEPT_BYTES = 512 << 20
"""The most to keep: about 3,500 images for a 224-pixel encoder. The rest are decoded again."""
_IN_MEMORY_BYTES = 64 << 10
_MOST_THREADS = 4
T = TypeVar("T")
R = TypeVar("R")


def read_ahead(
    items: Iterable[T], read: Callable[[T], R], name: Callable[[T], str] = str
) -> tuple[int, Iterator[R]]:
    """Call `read` on every item now, on several cores. Return their number, and the results.

    If not all results can be kept, `items` is iterated again. Files may have come or gone by then,
    so those that have been given are known by `name`, and not by their places.
    """

    def count_then_results() -> Iterator[Any]:
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
            count, kept, room = 0, 0, _room()
            named = _in_threads(lambda item: (name(item), read(item)), items)
            for count, result in enumerate(named, 1):
                progress.update("checking the images", count)
                if not spool.closed and spool.tell() < room:
                    kept = kept + 1 if _keep(result, spool) else 0
            yield count
            if kept:
                spool.seek(0)
            given = Counter[str]()
            for key, found in (pickle.load(spool) for _ in range(kept)):
                if kept < count:
                    given[key] += 1
                yield found
        for item in items if kept < count else ():
            if given[key := name(item)]:
                given[key] -= 1
            else:
                yield read(item)

    results = count_then_results()  # As a generator, it closes its file however it is left.
    return next(results), results


def _keep(result: object, spool: SpooledTemporaryFile[bytes]) -> bool:
    """Append `result` to the spool. If the disk refuses, close the spool and return False."""
    try:
        pickle.dump(result, spool, pickle.HIGHEST_PROTOCOL)
        spool.flush()
    except OSError:  # A quota, or a disk that filled meanwhile. The images are decoded again.
        with suppress(OSError):
            spool.close()
        return False
    return True


def _room() -> int:
    """Return how many bytes may be kept. A full or read-only disk must not stop classifying."""
    try:
        return min(KEPT_BYTES, shutil.disk_usage(gettempdir()).free // 2)
    except OSError:
        return 0


def _in_threads(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map as `Executor.map` does, but with only a few results waiting at any time."""
    threads = min(thread_limit() or os.cpu_count() or 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
