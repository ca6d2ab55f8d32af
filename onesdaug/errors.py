"""The errors that onesdaug raises on purpose. Each message gives a cause and a remedy."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

from onesdaug.installation import install_command

_EXPORT = ("torch", "torchvision", "diffusers", "transformers", "timm", "spandrel", "onnxscript")
ONNX_WRITERS = ("onnx_ir", "huggingface_hub", "safetensors")
"""The modules of the `cpu` extra that only export needs."""
_EXTRAS = {
    "export": _EXPORT,
    "cpu": ("onnxruntime",),
    "cuda": ("onnxruntime", "cuda"),
    "torch": ("torch", "onnx_ir"),
    "logistic": ("sklearn",),
    "pack": ("onnx", "onnx_ir"),
    "plot": ("matplotlib",),
    "ray": ("ray", "pyarrow", "pandas"),
    "serve": ("fastapi", "uvicorn", "python_multipart", "prometheus_client"),
    "trt": ("polygraphy", "cuda"),
    "watch": ("av", "paho"),
}
"""The modules that each extra installs. One that is not listed has a module of its own name."""
_IN_PYTHON_API = ContextVar("in_python_api", default=False)


class OnesdaugError(Exception):
    """A failure with a known cause. The command line reports it with status 1."""


class InputError(OnesdaugError, ValueError):
    """Something that the user supplied is wrong. The command line reports it with status 2."""


class InputWarning(UserWarning):
    """Something that the user supplied does not have the effect that they may expect."""


class BackendError(OnesdaugError, RuntimeError):
    """A backend is missing, or failed to build, load or run a graph."""


class NumericalError(OnesdaugError, ArithmeticError):
    """A graph gave NaN or infinity, or disagrees with its original model."""


@contextmanager
def naming_arguments() -> Iterator[None]:
    """Make messages name Python arguments, and not flags, in a block or a decorated function."""
    token = _IN_PYTHON_API.set(True)
    try:
        yield
    finally:
        _IN_PYTHON_API.reset(token)


def for_caller(command_line: str, python: str) -> str:
    """Return the wording that suits the interface through which the user called."""
    return python if _IN_PYTHON_API.get() else command_line


def option(name: str, value: object = None) -> str:
    """Spell an option as the user would type it: `--batch-size 1`, or `batch_size=1` in Python."""
    flag = f"--{name.replace('_', '-')}"
    if value is None:
        return for_caller(flag, name)
    return for_caller(f"{flag} {value}", f"{name}={value!r}")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error is a failure to allocate host memory."""
    # torch and the C++ libraries under it have no class for a failed allocation on the host.
    return isinstance(error, MemoryError) or bool(
        re.search("allocate memory|bad_alloc", str(error))
    )


def is_disk_full(error: Exception) -> bool:
    """Return whether an error is a write that a full disk or a quota refused."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: Exception) -> str:
    """Return a message for the user that gives the cause of any error, and a remedy."""
    if isinstance(error, OnesdaugError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Close other programs, or lower --batch-size or --size."
    if isinstance(error, OSError) and error.errno is not None:
        remedy = "Free some space" if is_disk_full(error) else "Check that path"
        return f"{error}. {remedy}, then run it again."
    return (
        f"Unexpected {type(error).__name__}: {error}\nRun it again with ONESDAUG_DEBUG=1 for a "
        "traceback, and report that as a bug."
    )


def require(extra: str, purpose: str, also: tuple[str, ...] = ()) -> None:
    """Raise, with the install command, unless an extra's modules are present, and `also` these."""
    missing = [name for name in (*_EXTRAS.get(extra, (extra,)), *also) if find_spec(name) is None]
    if missing:
        raise BackendError(
            f"{purpose} needs packages that are not installed ({', '.join(missing)}). "
            f"Run: {install_command(extra)}"
        )
