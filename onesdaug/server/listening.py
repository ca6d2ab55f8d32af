"""Taking an address, and answering on it until the process is told to stop."""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn
from starlette.types import ASGIApp
from typing_extensions import override

from onesdaug.errors import InputError
from onesdaug.server.guard import is_loopback

_SHORTEST_TOKEN = 16
_CLOSING_SECONDS = 5
"""The time to finish the running batch and close the device, once requests have had theirs."""


def check_address(host: str, token: str | None) -> None:
    """Refuse a host other than loopback without a token, and a short or non-ASCII token."""
    suggestion = 'such as one from `python -c "import secrets; print(secrets.token_hex())"`'
    if token is None and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host!r}, so it needs a token. Set ONESDAUG_TOKEN to a "
            f"secret, {suggestion}, or leave out --host."
        )
    if token is not None and not (len(token) >= _SHORTEST_TOKEN and token.isascii()):
        raise InputError(f"A token needs {_SHORTEST_TOKEN} or more ASCII characters, {suggestion}.")


@contextmanager
def listening(host: str, port: int) -> Iterator[tuple[socket.socket, str]]:
    """Open a listening socket, and yield it with its URL. Connections wait while engines load."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Give another --port or --host."
        ) from error
    with closing(listener):
        # asyncio sets this only on sockets that name their protocol. Without it replies lag 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = f"[{host}]" if ":" in host else host
        yield listener, f"http://{name}:{listener.getsockname()[1]}"


def answer(listener: socket.socket, app: ASGIApp, patience: int) -> None:
    """Serve requests until SIGINT, SIGTERM or SIGHUP. Those in hand get `patience` seconds."""
    # uvicorn raises the signal again when it has finished. Exiting lets the kernel cache be saved.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    _Server(_configured(app, patience)).run([listener])


@contextmanager
def answering(listener: socket.socket, app: ASGIApp) -> Iterator[None]:
    """Serve requests on another thread, for the length of a block."""
    server = uvicorn.Server(_configured(app, _CLOSING_SECONDS))
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _CLOSING_SECONDS)


def _configured(app: ASGIApp, patience: int) -> uvicorn.Config:
    # The event loop gives up Python's lock at each system call. While a thread reads headers, it
    # would wait the default 5 ms to have it back, hundreds of times for one request.
    sys.setswitchinterval(0.0005)
    return uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_graceful_shutdown=patience
    )


class _Server(uvicorn.Server):
    """A server whose process ends on time even if one of its threads is stuck."""

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = (self.config.timeout_graceful_shutdown or 0) + _CLOSING_SECONDS
        deadline = threading.Timer(seconds, _abandon)
        deadline.daemon = True
        deadline.start()
        await super().shutdown(sockets)


def _abandon() -> None:
    """End the process at once. The enrolment is safe, since it is replaced in one step."""
    logging.getLogger("uvicorn.error").error(
        "Work was still running when the time to stop ran out. If it is only slow, raise "
        "--stop-seconds."
    )
    os._exit(1)
