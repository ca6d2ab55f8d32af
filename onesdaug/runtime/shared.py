"""A bundle that opens on its device when it is first needed, behind a lock for threads."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.errors import OnesdaugError
from onesdaug.runtime.chain import Chain

_ALIVE: weakref.WeakSet[SharedChain] = weakref.WeakSet()


@dataclass(frozen=True)
class DeviceOptions:
    """Where and how a bundle runs. The defaults are its own target, in this process."""

    backend: Target | None = None
    batch_size: int | None = None
    compile: bool = False
    ray: str | None = None
    workers: int | None = None

    def open(self, bundle: Bundle) -> Chain:
        """Open the bundle in this process. `cluster.open_workers` also obeys `ray`."""
        return Chain(bundle, self.backend, self.batch_size, compile=self.compile)


class SharedChain:
    """The bundle in a folder, for any number of classifiers and threads.

    The manifest is read, and the device opened, only when they are needed.
    """

    def __init__(self, folder: Path, options: DeviceOptions) -> None:
        self.folder, self.options = folder, options
        self.changing = threading.RLock()
        """For a caller that replaces a classifier, so that no thread loses another's change."""
        self._lock = threading.Lock()
        self._chain: Chain | None = None
        self._has_run = False
        self._refusal: str | None = None
        """Why it can run no more images, once that is so."""
        self._close: weakref.finalize[[], SharedChain] | None = None
        _ALIVE.add(self)

    def __enter__(self) -> SharedChain:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def bundle(self) -> Bundle:
        """The stored bundle."""
        return Bundle.open(self.folder)

    def check(self) -> Bundle:
        """Read the manifest now, so that a missing bundle is refused before anything is written."""
        return self.bundle

    @property
    def opened(self) -> Chain:
        """The chain, for reading its `run_info`. To run it, use `locked`."""
        if self._chain is None:
            self._chain = self.options.open(self.bundle)
            self._close = weakref.finalize(self, self._chain.close)
        return self._chain

    @contextmanager
    def locked(self) -> Iterator[Chain]:
        """Hold the lock on the chain, and yield the chain."""
        with self._lock:
            if self._refusal:
                raise OnesdaugError(self._refusal)
            self._has_run = True
            yield self.opened

    @cached_property
    def batch_size(self) -> int:
        """The most images that the device takes at once."""
        with self.locked() as chain:
            return chain.batch_size

    def close(self) -> None:
        """Free the device's memory. Running an image afterwards raises `OnesdaugError`."""
        with self._lock:
            self._refusal = "This bundle has been closed. Load it again."
            if self._close:
                self._close()

    def _after_fork(self) -> None:
        """In a forked child, give up the engines, whose threads exist only in the parent."""
        self.changing = threading.RLock()
        was_running, self._lock, chain = self._lock.locked(), threading.Lock(), self._chain
        if not (chain and self._has_run and self._close and self._close.detach()):
            return
        # Freeing the engines would wait for those threads for ever, even as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(chain))
        if was_running or chain.run_info.backend != "onnxruntime-cpu":
            self._refusal = (
                "This process was forked from one that had used this bundle, and its backend "
                "cannot run after that. Fork first, or start processes with multiprocessing's "
                "'spawn' method."
            )
        else:
            self._chain, self._has_run = None, False


def _after_fork() -> None:
    for shared in _ALIVE:
        shared._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)
