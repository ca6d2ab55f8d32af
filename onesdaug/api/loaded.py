"""A bundle on its device, shared by any number of classifiers, augmenters and threads."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle, Target
from onesdaug.engines.table import backend_info
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.progress import Progress
from onesdaug.runtime.caveats import caveat
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.decoding import ImageLike

Images = Iterable[ImageLike] | np.ndarray


class Warnings(Progress):
    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


class LoadedBundle:
    """What `load_bundle` returns. Close it, or use it in a `with`, to free the device's memory."""

    def __init__(self, chain: Chain, reopen: partial[LoadedBundle]) -> None:
        self._chain = chain
        self._reopen = reopen
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, chain.close)

    @property
    def backend(self) -> str:
        """The one that runs it, such as `tensorrt-rtx`."""
        return self._chain.facts.backend

    @property
    def device(self) -> str:
        return self._chain.facts.device

    @property
    def precision(self) -> str:
        """What its graphs run in here, such as `bf16`."""
        return self._chain.facts.precision()

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> LoadedBundle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<onesdaug bundle {self._chain.bundle.folder} on {self.backend}>"

    def __deepcopy__(self, memo: object) -> LoadedBundle:
        """scikit-learn's `clone` shares it."""
        return self

    def __reduce__(self) -> tuple[partial[LoadedBundle], tuple[()]]:
        """Another process loads it again from its folder."""
        return self._reopen, ()

    @contextmanager
    def _turn(self) -> Iterator[Chain]:
        with self._lock:
            if not self._close.alive:
                raise OnesdaugError("This bundle has been closed. Load it again.")
            yield self._chain


def load_bundle(
    folder: str | os.PathLike[str] | None = None,
    *,
    backend: Target | None = None,
    batch_size: int | None = None,
    compile: bool = False,
) -> LoadedBundle:
    """Open what `onesdaug export` made: in `folder`, else $ONESDAUG_BUNDLE, else ./onesdaug-bundle.

    It runs on the target that it was exported for, or on `backend`, and never on another. Each
    graph loads when it is first needed.
    """
    if backend is not None:
        backend_info(backend)
    path = Path(folder or os.environ.get("ONESDAUG_BUNDLE") or "onesdaug-bundle").absolute()
    bundle = Bundle.open(path)
    if bundle.manifest.weights == "random":
        warnings.warn(str(caveat(bundle.manifest)), stacklevel=2)
    return LoadedBundle(
        Chain(bundle, backend, batch_size, Warnings(), compile=compile),
        partial(load_bundle, path, backend=backend, batch_size=batch_size, compile=compile),
    )


def loaded(bundle: object) -> LoadedBundle:
    if not isinstance(bundle, LoadedBundle):
        raise InputError(f"Give a bundle from onesdaug.load_bundle(folder), and not {bundle!r}.")
    return bundle


def several(images: Images) -> Iterable[ImageLike]:
    """One image would pass for a list: a path of its letters, and an array of its rows."""
    one_array = (
        isinstance(images, np.ndarray)
        and images.dtype.kind in "uifb"
        and (images.ndim < 3 or (images.ndim == 3 and images.shape[2] in (1, 3, 4)))
    )
    if one_array or isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("This takes several images, and was given one. Put it in a list.")
    return images
