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
ONNX_WRITERS = ("onnx", "onnx_ir", "huggingface_hub", "safetensors")
"""The modules of the `cpu` extra that only export needs."""
_EXTRAS = {
    "export": _EXPORT,
    "cpu": ("onnxruntime",),
    "cuda": ("onnxruntime", "cuda"),
    "heic": ("pillow_heif",),
    "torch": ("torch", "onnx_ir"),
    "logistic": ("sklearn",),
    "pack": ("onnx", "onnx_ir"),
    "plot": ("matplotlib",),
    "ray": ("ray", "pyarrow", "pandas"),
    "serve": ("fastapi", "uvicorn", "python_multipart", "prometheus_client"),
    "trt": ("polygraphy", "cuda"),
    "watch": ("av", "paho", "threadpoolctl"),
}
"""The modules that each extra installs. One that is not listed has a module of its own name."""
_IN_PYTHON_API = ContextVar("in_python_api", default=False)
# `Path` turns the two slashes of a URL into one, or into a backslash. A password may hold any
# character, so the login ends at the last `@`. Spaces count unless the first word is a host's port.
_ADDRESS = re.compile(
    r"""(?<![a-z0-9+.-])(?P<scheme>[a-z][a-z0-9+.-]{1,15}:[/\\]{1,2})
    (?P<login>[^\s:/@]*:(?!\d+\b).{0,4096}@|\S{0,4096}@)?(?P<host>[^\s/\\?\#]*)(?P<rest>\S*)""",
    re.IGNORECASE | re.VERBOSE,
)
_BARE_LOGIN = re.compile(r"""(?<![^\s'"(=])[^\s:/@'"(=]+:(?![/\\])\S{1,4096}@(?=[\w\[])""")
_VALUE = re.compile(r"([?&;][\w.-]{1,40}|password|passwd|pwd)=\S+", re.IGNORECASE)
_PLACEHOLDER_HOSTS = ("HOST", "CAMERA")
_PUNCTUATION = ".,:;)`'\""


class OnesdaugError(Exception):
    """A failure with a known cause. The command line reports it with status 1."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(a) if isinstance(a, str) else a for a in args))


class InputError(OnesdaugError, ValueError):
    """Something that the user supplied is wrong. The command line reports it with status 2."""


class InputWarning(UserWarning):
    """Something that the user supplied does not have the effect that they may expect."""


class BackendError(OnesdaugError, RuntimeError):
    """A backend is missing, or failed to build, load or run a graph."""


class NumericalError(OnesdaugError, ArithmeticError):
    """A graph gave NaN or infinity, or disagrees with its original model."""


def without_secrets(text: str) -> str:
    """Return a message without the logins, queries and private paths of any addresses in it.

    Some cameras take a password or a token in the path, so only a plain web link keeps its path.
    """

    def hidden(secret: str) -> str:
        return "..." + secret[len(secret.rstrip(_PUNCTUATION)) :].removeprefix("...")

    def address(found: re.Match[str]) -> str:
        scheme, login, host, rest = found.groups()
        is_link = scheme.lower() in ("http://", "https://") and not login
        if is_link or (host.startswith(_PLACEHOLDER_HOSTS) and login in (None, "USER:PASSWORD@")):
            return found[0]
        if login and re.search("[?=]", login):  # That `@` may be inside a query's password.
            return scheme + hidden(host + rest)
        return (
            scheme + host + (rest[0] + hidden(rest[1:]) if rest[1:].strip(_PUNCTUATION) else rest)
        )

    text = _BARE_LOGIN.sub("", _ADDRESS.sub(address, text))
    return _VALUE.sub(lambda found: f"{found[1]}={hidden(found[0])}", text)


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
        return without_secrets(f"{error}. {remedy}, then run it again.")
    return without_secrets(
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
