"""The routes of the teaching page. They serve the page, and thumbnails of the heap by id."""

import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from onesdaug import limits
from onesdaug.bundle.caveats import caveat
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.inputs.images.region import Region, checked_region
from onesdaug.server.app import explain_errors
from onesdaug.server.guard import Guard, RequestRules
from onesdaug.server.metrics import Metrics
from onesdaug.teach.session import Session
from onesdaug.teach.sorted_heap import SortedHeap, View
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
_PAGE_SIZE, _MOST_LISTED = 120, 100
_Text = Annotated[str, Body(embed=True, max_length=limits.DESCRIPTION_LENGTH)]


class _Images(BaseModel):
    ids: list[str] = Field(min_length=1, max_length=_PAGE_SIZE)
    label: str = ""
    check: bool = False
    """Whether the label answers the random check."""


def create_teaching_app(session: Session, token: str | None) -> FastAPI:
    """Build the application. Its requests pass the same guard as those of `onesdaug serve`."""
    app, heap = FastAPI(openapi_url=None), session.heap
    rules = RequestRules(token, upload_bytes=1 << 20, open_paths=tuple(_FILES))
    explain_errors(app)
    thumbnail = lru_cache(1000)(heap.thumbnail)
    # Each thread that sorted the heap would keep tens of megabytes from the allocator.
    sorting = ThreadPoolExecutor(1, "sorting")

    @app.middleware("http")
    async def headed(request: Request, go: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await go(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    app.add_middleware(Guard, rules=rules, metrics=Metrics(dict))

    def page(request: Request) -> Response:
        file = _FILES[request.url.path]
        return FileResponse(file, media_type=_TYPES[file.suffix])

    for path in _FILES:
        app.get(path)(page)

    @app.get("/state")
    def state() -> Any:
        return sorting.submit(_state, session, session.now()).result()

    @app.get("/images")
    def images(
        view: View,
        name: str = "",
        page: Annotated[int, Query(ge=0)] = 0,
        id: Annotated[list[str] | None, Query()] = None,
    ) -> Any:
        now = session.now()
        rows = now.rows_of(id) if id else sorting.submit(now.rows_in, view, name).result()
        last = max(len(rows) - 1, 0) // _PAGE_SIZE
        shown = rows[min(page, last) * _PAGE_SIZE :][:_PAGE_SIZE]
        return {"total": len(rows), "pages": last + 1, "images": [_image(now, r) for r in shown]}

    @app.get("/thumbnails/{id}")
    def picture(id: str, large: bool = False, whole: bool = False) -> Response:
        region = None if whole else session.region
        data = heap.thumbnail(id, region, 1024) if large else thumbnail(id, region, 320)
        kept = {"Cache-Control": "private, max-age=3600"}
        return Response(data, media_type="image/jpeg", headers=kept)

    @app.get("/labels.csv")
    def labels() -> Response:
        return Response(session.now().labels_as_csv(), media_type="text/csv")

    @app.post("/label")
    def label(given: _Images) -> Any:
        names = {id: heap.image(id).name for id in given.ids}
        return session.change(lambda now: now.labelled(names, given.label, as_check=given.check))

    @app.post("/skip")
    def skip(given: _Images) -> Any:
        ids = [heap.image(id).id for id in given.ids]
        return session.change(lambda now: now.skipping(ids))

    @app.post("/add")
    def add(name: _Text) -> Any:
        return session.change(lambda now: now.with_class(name)[0])

    @app.post("/edit")
    def edit(name: _Text, new_name: _Text, description: _Text) -> Any:
        return session.change(lambda now: now.edited(name, new_name, storable(description)))

    @app.post("/remove")
    def remove(name: _Text) -> Any:
        return session.change(lambda now: now.without(name))

    @app.post("/undo")
    def undo(token: _Text) -> None:
        session.undo(token)

    @app.post("/region")
    def region(edges: Annotated[Region, Body(embed=True)]) -> None:
        session.set_region(checked_region(edges))

    return app


def _image(now: SortedHeap, row: int) -> dict[str, object]:
    image = now.images[row]
    return {
        "id": image.id,
        "name": image.name,
        "label": now.labels.label_of(image.id),
        "skipped": image.id in now.labels.skipped,
        "guess": now.guesses[row],
        "confidence": float(now.answers.confidences[row]) if now.answers else None,
    }


def _state(session: Session, now: SortedHeap) -> dict[str, object]:
    heap, classifier, answers = session.heap, now.classifier, Counter(now.guesses)
    examples = classifier.enrolment.counts
    unreadable = list(dict.fromkeys(storable(one["reason"]) for one in heap.unreadable.files))
    return {
        "run": os.getpid(),
        "version": now.version,
        "source": storable(heap.source.absolute().name),
        "file": storable(str(session.path)),
        "images": now.count,
        "first": now.images[0].id if now.count else None,
        "reading": {"done": heap.done, "total": heap.total, "finished": now.is_finished},
        "sampled_from": heap.sampled_from,
        "has_video": heap.has_video,
        "failure": heap.failure,
        "caveat": caveat(classifier.bundle.manifest),
        "unreadable": {"count": len(unreadable), "reasons": unreadable[:_MOST_LISTED]},
        "region": session.region,
        "ready": now.can_sort,
        "reads_names": session.reads_names(classifier),
        "classes": [
            {"name": n, "description": words, "examples": examples.get(n, 0), "answers": answers[n]}
            for n, words in now.labels.classes.items()
        ],
        "unknown": answers[UNKNOWN],
        "skipped": len(now.labels.skipped),
        "doubts": [doubt.message for doubt in now.doubts[:_MOST_LISTED]],
        "accuracy": asdict(now.accuracy),
        "commands": _commands(session, now),
    }


def _commands(session: Session, now: SortedHeap) -> dict[str, str]:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    file, source, folder = (
        os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
        for path in (session.path, session.heap.source, now.classifier.bundle.folder)
    )
    bundle = [] if folder == "onesdaug-bundle" else ["--bundle", folder]
    is_clip = session.heap.source.is_file()
    words = {
        "classify": [file, source, *["--sort-into", "sorted"] * (not is_clip)],
        "watch": [source if is_clip else "rtsp://CAMERA/STREAM", file],
        "pack": [file, "--out", "classifier.onnx"],
    }
    return {
        name: storable(join(["onesdaug", name, *rest, *bundle])) for name, rest in words.items()
    }
