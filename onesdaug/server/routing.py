"""What every route does: refuse all that it does not declare, and stop if its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from typing_extensions import override

from onesdaug.server.admission import slot_of
from onesdaug.server.uploads import Uploads

_REPEATABLE = ("example",)
_CLIENT_LEFT = 499
"""The status in the metrics of a request that nobody waited for, as nginx logs it."""


class StrictRoute(APIRoute):
    """A route that takes only its own parameters, and a body only if it is a POST of files."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def strictly(request: Request) -> Response:
            self._check_parameters(request)
            with closing(Uploads()) as uploads:
                request.state.uploads = uploads
                try:
                    if request.method == "POST":
                        await uploads.receive(request, slot_of(request.scope))
                    else:
                        await _refuse_a_body(request)
                    return await _while_connected(request, handle(request))
                except ClientDisconnect:
                    return Response(status_code=_CLIENT_LEFT)

        return strictly

    def _check_parameters(self, request: Request) -> None:
        known = [parameter.alias for parameter in self.dependant.query_params]
        for name in request.query_params:
            values = request.query_params.getlist(name)
            if name not in known:
                takes = " and ".join(f"`{one}`" for one in known) or "none"
                fault = f"There is no parameter {name[:80]!r}. This route takes {takes}."
            elif not all(values):
                fault = f"The parameter `{name}` is empty. Give it a value."
            elif len(values) > 1 and name not in _REPEATABLE:
                fault = f"The parameter `{name}` is given {len(values)} times. Give it once."
            else:
                continue
            raise HTTPException(422, fault)


def uploads_of(request: Request) -> Uploads:
    """Return the files that `StrictRoute` received for a POST."""
    uploads: Uploads = request.state.uploads
    return uploads


async def _refuse_a_body(request: Request) -> None:
    async for chunk in request.stream():
        if chunk:
            raise HTTPException(
                422, f"{request.method} takes no body. Put parameters in the URL, after a `?`."
            )


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Await the work of a request whose body has been read, and cancel it if the client leaves."""
    # After the body, the only message that can come is that of the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        working.cancel()
        leaving.cancel()
