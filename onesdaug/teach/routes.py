"""The routes of the teaching page. They give pictures by id, and never take a path."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from onesdaug.errors import InputError
from onesdaug.inputs.images.region import checked_region
from onesdaug.server.app import explain_errors
from onesdaug.server.guard import Guard, RequestRules
from onesdaug.server.metrics import Metrics
from onesdaug.teach.actions import Action, QuestionError, act
from onesdaug.teach.contents import Page
from onesdaug.teach.sorted_heap import View
from onesdaug.text import storable

_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {f"/{f.name}": f for f in _PAGE.iterdir() if f.suffix in _TYPES} | {
    "/": _PAGE / "index.html"
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_PAGE_SIZE, _SMALL, _LARGE = 120, 320, 1024


def create_teaching_app(pages: Sequence[Page], token: str | None) -> FastAPI:
    """Build the application. Its requests pass the same guard as those of `onesdaug serve`.

    The first enrolment's page is at `/`, the second's at `/2/`, and so on.
    """
    app, prefixes = FastAPI(openapi_url=None), ["", *(f"/{n + 1}" for n in range(1, len(pages)))]
    files = {prefix + path: file for prefix in prefixes for path, file in _FILES.items()}
    explain_errors(app)

    @app.exception_handler(QuestionError)
    def ask(request: Request, question: QuestionError) -> Response:
        return JSONResponse({"detail": str(question), "consent": question.consent}, 409)

    @app.middleware("http")
    async def headed(request: Request, go: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await go(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    rules = RequestRules(token, upload_bytes=1 << 20, open_paths=tuple(files))
    app.add_middleware(Guard, rules=rules, metrics=Metrics(dict))

    def serve_file(request: Request) -> Response:
        file = files[request.url.path]
        return FileResponse(file, media_type=_TYPES[file.suffix])

    for path in files:
        app.get(path)(serve_file)
    links = [
        {"name": storable(page.session.path.stem), "path": f"{prefix}/"}
        for prefix, page in zip(prefixes, pages, strict=True)
    ]
    for prefix, page in zip(prefixes, pages, strict=True):
        app.include_router(_routes(page, links), prefix=prefix)
    return app


def _routes(page: Page, links: list[dict[str, str]]) -> APIRouter:
    router, session, camera = APIRouter(), page.session, page.camera
    # Each thread that sorted the heap would keep tens of megabytes from the allocator.
    sorting = ThreadPoolExecutor(1, "sorting")

    @router.get("/state")
    def state(sorts: bool = True) -> Any:
        if camera and sorts:
            camera.note_attention()
        return sorting.submit(page.state).result() | {"pages": links}

    @router.get("/images")
    def images(
        view: View,
        key: str = "",
        number: Annotated[int, Query(ge=0, alias="page")] = 0,
        id: Annotated[list[str] | None, Query()] = None,
    ) -> Any:
        ids = id or sorting.submit(session.now().ids_in, view, key).result()
        last = max(len(ids) - 1, 0) // _PAGE_SIZE
        shown = ids[min(number, last) * _PAGE_SIZE :][:_PAGE_SIZE]
        return {"total": len(ids), "pages": last + 1, "images": page.cards(shown)}

    @router.get("/events")
    def events() -> Any:
        return {"pages": 1, "images": page.events()}

    @router.get("/timeline")
    def timeline(video: int = 0) -> Any:
        return sorting.submit(page.timeline, video).result()

    @router.get("/live")
    def live() -> Any:
        if not camera:
            raise InputError("This page has no camera.")
        return camera.now()

    @router.get("/thumbnails/{id}")
    def thumbnail(id: str, large: bool = False, whole: bool = False) -> Response:
        region = None if whole else session.classifier.region
        return _jpeg(page.thumbnail(id, region, _LARGE if large else _SMALL, whole))

    @router.get("/shots/{token}")
    def shot(
        token: str, large: bool = False, edge: Annotated[list[float] | None, Query()] = None
    ) -> Response:
        return _jpeg(page.picture_of_shot(token, checked_region(edge), _LARGE if large else _SMALL))

    @router.get("/labels.csv")
    def labels() -> Response:
        return Response(page.labels_as_csv(), media_type="text/csv")

    @router.post("/change")
    def change(action: Action) -> Any:
        return asdict(act(session, page.shot, action))

    return router


def _jpeg(data: bytes) -> Response:
    return Response(data, media_type="image/jpeg")
