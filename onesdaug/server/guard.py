"""What a request must pass before its body is read: its sender, its size, room in the queue."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onesdaug.server.metrics import Metrics

_OPEN = ("/health", "/docs", "/openapi.json")
_ROUTES = ("classify", "classes", "health", "metrics")


@dataclass(frozen=True)
class RequestRules:
    """The server's token, its limits on requests, and its default threshold."""

    token: str | None = None
    queue: int = 64
    """The most requests that may be uploading, waiting or running at once."""
    upload_bytes: int = 32 << 20
    upload_seconds: float = 120.0
    """The time allowed for an upload, so that a stalled client gives up its place in the queue."""
    threshold: float | None = None
    """The distance past which the answer is `unknown`, for a request that gives none."""


def is_loopback(host: str) -> bool:
    """Return whether a host is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """ASGI middleware that enforces `RequestRules`, and counts and times each request."""

    def __init__(self, app: ASGIApp, rules: RequestRules, metrics: Metrics) -> None:
        self._app = app
        self._rules = rules
        self._metrics = metrics
        self._queued = 0
        metrics.queued.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request or pass it on to the application, and record it in the metrics."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.monotonic(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        queues = scope["method"] not in ("GET", "HEAD")
        refusal = self._refusal(scope["path"], Headers(scope=scope), queues=queues)
        queues &= refusal is None
        self._queued += queues
        try:
            await (refusal or self._app)(scope, self._limited(receive, started), noting)
        finally:
            self._queued -= queues
            first = scope["path"].strip("/").partition("/")[0]
            # Only known routes become labels, since Prometheus keeps each label for ever.
            route = first if first in _ROUTES else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - started)

    def _refusal(self, path: str, headers: Headers, *, queues: bool) -> JSONResponse | None:
        def refuse(status: int, detail: str, extra: dict[str, str] | None = None) -> JSONResponse:
            return JSONResponse({"detail": detail}, status, extra)

        token, length = self._rules.token, headers.get("content-length", "")
        if token is None and _from_a_web_page(headers):
            return refuse(403, "Other hosts and web pages need a server that has a token.")
        if token is not None and path not in _OPEN:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.encode(), token.encode()
            ):
                challenge = {"WWW-Authenticate": "Bearer"}
                return refuse(401, "Send the header `Authorization: Bearer TOKEN`.", challenge)
        if length.isdecimal() and int(length) > self._rules.upload_bytes:
            return refuse(413, self._too_large)
        if queues and self._queued >= self._rules.queue:
            return refuse(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        return None

    @property
    def _too_large(self) -> str:
        return (
            f"A request may have {self._rules.upload_bytes / 2**20:g} MiB. Send fewer or smaller "
            "images, or raise the server's --max-upload-mib."
        )

    def _limited(self, receive: Receive, started: float) -> Receive:
        """Wrap `receive` to limit the body's size and time.

        A chunked request declares no length.
        """
        size = 0

        async def counted() -> Message:
            nonlocal size
            left = started + self._rules.upload_seconds - time.monotonic()
            try:
                message = await asyncio.wait_for(receive(), left)
            except asyncio.TimeoutError:
                raise HTTPException(408, "The upload took too long. Send it again.") from None
            size += len(message.get("body", b""))
            if size > self._rules.upload_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return counted


def _from_a_web_page(headers: Headers) -> bool:
    """Return whether a request names a host other than loopback, or comes from another origin.

    Any site can make a browser post to loopback, directly or under a name of its own.
    """
    host = headers.get("host", "localhost")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return True
    return not is_loopback(name) or headers.get("origin", f"http://{host}") != f"http://{host}"
