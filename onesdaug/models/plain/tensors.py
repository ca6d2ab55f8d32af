"""A checkpoint's tensors, which are read from the disk only when they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that some checkpoints are in.
import numpy as np
from safetensors import safe_open

Stored = Callable[[], np.ndarray]
"""A function that reads one tensor in FP32."""


class OtherLayoutError(Exception):
    """A checkpoint is not in the published layout of its family."""


class Tensors:
    """The tensors of one tower in some safetensors files. Their names may have a prefix."""

    def __init__(self, files: Sequence[Path], prefix: str) -> None:
        self._places: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for file in files:
            with safe_open(file, "np") as opened:
                for name in opened.keys():  # noqa: SIM118 - it is not a dict.
                    self._places[name] = file, name, tuple(opened.get_slice(name).get_shape())
        own = {n.removeprefix(prefix): p for n, p in self._places.items() if n.startswith(prefix)}
        self._places = own or self._places

    def take(self, name: str, *shape: int) -> Stored:
        """Return the reader of a tensor, which must exist and have this shape."""
        if name not in self._places or self._places[name][2] != shape:
            raise OtherLayoutError(name)
        return partial(_read, *self._places.pop(name)[:2])

    def check_none_left(self, prefix: str) -> None:
        """Raise if a tensor under `prefix` was not taken, as when the config is another model's."""
        for name in self._places:
            if name.startswith(prefix):
                raise OtherLayoutError(name)


def _read(file: Path, name: str) -> np.ndarray:
    with safe_open(file, "np") as opened:  # Closing it each time keeps the file out of memory.
        return opened.get_tensor(name).astype(np.float32, copy=False)
