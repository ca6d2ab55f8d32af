"""Few-shot image classification with generated views (1S-DAug), on TensorRT or ONNX Runtime.

The supported interface is the `onesdaug` command and the names in `__all__`. The modules of this
package are internal.
"""

import os
from typing import TYPE_CHECKING

from onesdaug.errors import InputError, OnesdaugError

if TYPE_CHECKING:
    from onesdaug.api import Augmenter, Classifier, Event, LoadedBundle, Result, Watch, load_bundle

# These libraries read their switch for telemetry as they are imported, and any module may be the
# first to import them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.5.0"
__all__ = [
    "Augmenter",
    "Classifier",
    "Event",
    "InputError",
    "LoadedBundle",
    "OnesdaugError",
    "Result",
    "Watch",
    "load_bundle",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that the command line starts without NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'onesdaug' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module("onesdaug.api"), name)
