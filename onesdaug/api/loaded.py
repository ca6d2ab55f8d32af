"""A bundle on its device, shared by any number of classifiers, augmenters and threads."""

from __future__ import annotations

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from onesdaug.bundle.caveats import caveat
from onesdaug.bundle.manifest import Target
from onesdaug.engines.table import backend_info
from onesdaug.errors import InputError, naming_arguments
from onesdaug.runtime.shared import DeviceOptions, SharedChain

log = logging.getLogger(__name__)


class LoadedBundle:
    """A bundle on its device, as `load_bundle` returns it.

    Any number of classifiers, augmenters and threads can share one, and their calls take turns.
    Close it, or use it in a `with`, to free the device's memory.
    """

    def __init__(self, chain: SharedChain) -> None:
        self._chain = chain

    @property
    def backend(self) -> str:
        """The name of the backend that runs it, such as `tensorrt-rtx`."""
        return self._chain.opened.run_info.backend

    @property
    def device(self) -> str:
        """A description of the GPU or the processor that it runs on."""
        return self._chain.opened.run_info.device

    @property
    def precision(self) -> str:
        """The precision that its graphs run in on this device, such as `bf16`."""
        return self._chain.opened.run_info.precision()

    def close(self) -> None:
        """Free the device's memory. Running an image afterwards raises `OnesdaugError`."""
        self._chain.close()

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
        options = self._chain.options
        given: dict[str, Any] = {"backend": options.backend, "batch_size": options.batch_size}
        return partial(load_bundle, self._chain.folder, **given, compile=options.compile), ()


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
    chain = SharedChain(path, DeviceOptions(backend, batch_size, compile))
    if warning := caveat(chain.opened.bundle.manifest):  # Opening it reports a missing device now.
        log.warning(warning)
    return LoadedBundle(chain)


def chain_of(bundle: object) -> SharedChain:
    """Return the chain of a bundle that came from `load_bundle`, and otherwise raise."""
    if not isinstance(bundle, LoadedBundle):
        raise InputError(f"Give a bundle from onesdaug.load_bundle(folder), and not {bundle!r}.")
    return bundle._chain
