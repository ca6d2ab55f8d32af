"""A bundle on its device, shared by any number of classifiers, augmenters and threads."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from typing_extensions import override

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.engines.table import backend_info
from onesdaug.errors import InputError, OnesdaugError, naming_arguments
from onesdaug.progress import Progress
from onesdaug.runtime.chain import Chain

_LOADED: weakref.WeakSet[LoadedBundle] = weakref.WeakSet()


class PythonWarnings(Progress):
    """Turns the library's warnings into Python's, and drops its other reports."""

    @override
    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


class LoadedBundle:
    """A bundle on its device, as `load_bundle` returns it.

    Any number of classifiers, augmenters and threads can share one, and their calls take turns.
    Close it, or use it in a `with`, to free the device's memory.
    """

    def __init__(self, open_chain: Callable[[], Chain], reopen: partial[LoadedBundle]) -> None:
        self._open_chain = open_chain
        self._reopen = reopen
        self._lock = threading.Lock()
        self._refusal: str | None = None
        """Why it can run no more images, once that is so."""
        self._close: weakref.finalize[[], LoadedBundle]
        self._open()
        _LOADED.add(self)

    @property
    def backend(self) -> str:
        """The name of the backend that runs it, such as `tensorrt-rtx`."""
        return self._chain.run_info.backend

    @property
    def device(self) -> str:
        """A description of the GPU or the processor that it runs on."""
        return self._chain.run_info.device

    @property
    def precision(self) -> str:
        """The precision that its graphs run in on this device, such as `bf16`."""
        return self._chain.run_info.precision()

    def close(self) -> None:
        """Free the device's memory. Running an image afterwards raises `OnesdaugError`."""
        with self._lock:
            self._refusal = "This bundle has been closed. Load it again."
            self._close()

    def __enter__(self) -> LoadedBundle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<onesdaug bundle {self._chain.bundle.folder} on {self.backend}>"

    def __deepcopy__(self, memo: object) -> LoadedBundle:
        """Return this same object, so that scikit-learn's `clone` shares the loaded bundle."""
        return self

    def __reduce__(self) -> tuple[partial[LoadedBundle], tuple[()]]:
        """Pickle it as a call of `load_bundle`, so another process loads it from its folder."""
        return self._reopen, ()

    @contextmanager
    def _turn(self) -> Iterator[Chain]:
        """Give one thread at a time the chain."""
        with self._lock:
            if self._refusal:
                raise OnesdaugError(self._refusal)
            if not self._close.alive:  # It was left to the parent of this forked process.
                self._open()
            self._has_run = True
            yield self._chain

    def _open(self) -> None:
        self._chain, self._has_run = self._open_chain(), False
        self._close = weakref.finalize(self, self._chain.close)

    def _after_fork(self) -> None:
        """In a forked child, give up the engines, whose threads exist only in the parent."""
        was_running, self._lock = self._lock.locked(), threading.Lock()
        if not (self._has_run and self._close.detach()):
            return
        # Freeing the engines would wait for those threads for ever, even as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._chain))
        if was_running or self.backend != "onnxruntime-cpu":
            self._refusal = (
                "This process was forked from one that had used this bundle, and its backend "
                "cannot run after that. Fork first, or start processes with multiprocessing's "
                "'spawn' method."
            )


def _after_fork() -> None:
    for bundle in _LOADED:
        bundle._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)


@naming_arguments()
def load_bundle(
    folder: str | os.PathLike[str] | None = None,
    *,
    backend: Target | None = None,
    batch_size: int | None = None,
    compile: bool = False,
) -> LoadedBundle:
    """Open a bundle that `onesdaug export` made. Each graph loads when it is first needed.

    Args:
        folder: The bundle's folder. The default is $ONESDAUG_BUNDLE, else ./onesdaug-bundle.
        backend: `trt`, `cuda`, `cpu`, `torch` or `openvino`. The default is the target that it was
            exported for. No other backend is ever tried.
        batch_size: The most images to work on at once.
        compile: Use `torch.compile`, on the `torch` backend.

    Returns:
        The bundle, to give to a `Classifier` or an `Augmenter`.

    Raises:
        InputError: There is no bundle there, it is damaged, or an argument is invalid.
        OnesdaugError: The backend is not installed, or has no device here.
    """
    if backend is not None:
        backend_info(backend)
    path = Path(folder or os.environ.get("ONESDAUG_BUNDLE") or "onesdaug-bundle").absolute()
    bundle = Bundle.open(path)
    return LoadedBundle(
        partial(Chain, bundle, backend, batch_size, PythonWarnings(), compile=compile),
        partial(load_bundle, path, backend=backend, batch_size=batch_size, compile=compile),
    )


def loaded(bundle: object) -> LoadedBundle:
    """Return `bundle` if it came from `load_bundle`, and otherwise raise."""
    if not isinstance(bundle, LoadedBundle):
        raise InputError(f"Give a bundle from onesdaug.load_bundle(folder), and not {bundle!r}.")
    return bundle
