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

from onesdaug.server.admission import SCOPE_KEY, QueueSlot, RequestQueue
from onesdaug.server.metrics import Metrics

_ROUTES = ("classify", "classes", "health", "ready", "metrics")


@dataclass(frozen=True)
class RequestRules:
    """The server's token, and its limits on requests."""

    token: str | None = None
    queue: int = 64
    """The most requests that may be uploading, waiting or running at once."""
    upload_bytes: int = 32 << 20
    upload_seconds: float = 120.0
    """The time allowed for an upload, so that a stalled client gives up its place in the queue."""
    image_pixels: int = 52_000_000
    """The most that one image may count as, which bounds the memory for decoding."""
    read_only: bool = False
    """Whether the routes that change the classes are left out."""
    open_paths: tuple[str, ...] = ("/health", "/ready", "/docs", "/openapi.json")
    """The paths that need no token."""

    @property
    def request_pixels(self) -> int:
        """The most that all the images of a request may count as, which bounds its time."""
        return 12 * self.image_pixels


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
        self._queue = RequestQueue(rules.queue)
        metrics.queued.set_function(lambda: len(self._queue.held))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request or pass it on to the application, and record it in the metrics."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        slot = scope[SCOPE_KEY] = QueueSlot(self._queue)
        status = None

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._admit(scope, slot)
            await self._app(scope, self._limited(receive, slot.arrival), noting)
        except HTTPException as refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await reply(scope, receive, noting)
        except asyncio.CancelledError:  # uvicorn has waited as long as it may for this request.
            if status is None:
                stopped = "The server stopped before it could answer. Send the request again."
                await JSONResponse({"detail": stopped}, 503)(scope, receive, noting)
        finally:
            slot.leave()
            first = scope["path"].strip("/").partition("/")[0]
            # Only known routes become labels, since Prometheus keeps each label for ever.
            route = first if first in _ROUTES else "other"
            self._metrics.requests.labels(route, status or 500).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - slot.arrival)

    def _admit(self, scope: Scope, slot: QueueSlot) -> None:
        """Raise `HTTPException` unless a request may go on. One that brings work takes a slot."""
        headers = Headers(scope=scope)
        token, length = self._rules.token, headers.get("content-length", "")
        if token is None and _from_a_web_page(headers):
            raise HTTPException(403, "Other hosts and web pages need a server that has a token.")
        if token is not None and scope["path"] not in self._rules.open_paths:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.encode(), token.encode()
            ):
                remedy = "Send the header `Authorization: Bearer TOKEN`."
                raise HTTPException(401, remedy, {"WWW-Authenticate": "Bearer"})
        changes = scope["method"] in ("POST", "DELETE") and scope["path"].startswith("/classes/")
        if changes and self._rules.read_only:
            remedy = "Change its file with `onesdaug enroll`, and restart it."
            raise HTTPException(405, f"This server is read-only. {remedy}", {"Allow": ""})
        size = int(length) if length.isdecimal() else 0
        if size > self._rules.upload_bytes:
            raise HTTPException(413, self._too_large)
        if scope["method"] not in ("GET", "HEAD"):
            slot.take()
            slot.record_size(size=size)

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
        size, uploading = 0, True

        async def counted() -> Message:
            nonlocal size, uploading
            if not uploading:
                return await receive()
            left = started + self._rules.upload_seconds - time.monotonic()
            try:
                message = await asyncio.wait_for(receive(), left)
            except asyncio.TimeoutError:
                raise HTTPException(408, "The upload took too long. Send it again.") from None
            size += len(message.get("body", b""))
            uploading = message.get("more_body", False)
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
