"""The routes. They take uploaded images, and never a path or a URL."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, File, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from onesdaug import __version__
from onesdaug.bundle.caveats import caveat
from onesdaug.errors import InputError, OnesdaugError, explain
from onesdaug.fewshot.enrolment import EnrolledExample, NotEnrolledError
from onesdaug.fewshot.heads.adapted import FixedClassesError
from onesdaug.inputs.decoding import decode
from onesdaug.runtime.chain import PreparedImage
from onesdaug.server.guard import Guard, RequestRules
from onesdaug.server.replies import Classes, Classified, Health
from onesdaug.server.service import NotReadyError, Service
from onesdaug.text import storable

T = TypeVar("T")
MOST_IMAGES = 256
"""The most images in one request."""
_STATUS = {NotEnrolledError: 404, NotReadyError: 409, FixedClassesError: 409, InputError: 400}
_Uploads = Annotated[
    list[UploadFile], File(max_length=MOST_IMAGES, description="One or more image files.")
]


def create_app(service: Service, rules: RequestRules) -> FastAPI:
    """Build the FastAPI application for a service, with every request checked against `rules`."""
    chain, bundle = service.chain, service.chain.bundle
    app = FastAPI(
        title="onesdaug",
        version=__version__,
        summary="Few-shot image classification among classes that you enrol.",
        description=caveat(bundle.manifest) or "",
        redoc_url=None,
    )
    app.add_middleware(Guard, rules=rules, metrics=service.metrics)
    for kind in (OnesdaugError, OSError, MemoryError):
        app.add_exception_handler(kind, _explained)
    app.add_exception_handler(RequestValidationError, _malformed)
    # `Guard` checks the token. This only lets the OpenAPI page ask for it.
    token = [Depends(HTTPBearer(auto_error=False))] if rules.token else []
    # Few threads, since each may hold a whole decoded photo.
    decoder = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "decoder")

    async def read(uploads: list[UploadFile], keep: Callable[[str, Image.Image], T]) -> list[T]:
        def work() -> list[T]:
            names = [storable(one.filename or "upload") for one in uploads]
            return [keep(n, decode(one.file, n)) for n, one in zip(names, uploads, strict=True)]

        return await asyncio.wrap_future(decoder.submit(work))

    @app.post("/classify", response_model=Classified, dependencies=token)
    async def classify(
        images: _Uploads,
        threshold: Annotated[
            float | None, Query(description="Answer `unknown` past this distance from every class.")
        ] = None,
    ) -> Any:
        """Classify images among the enrolled classes."""
        threshold = rules.threshold if threshold is None else threshold
        service.predictor().check_threshold(threshold)
        named = await read(images, lambda name, one: (name, chain.prepare(one, service.settings)))
        found = await asyncio.wrap_future(service.classify([image for _, image in named]))
        answers = [one.document(n, threshold) for (n, _), one in zip(named, found, strict=True)]
        return service.about | {"predictions": answers}

    @app.get("/classes", response_model=Classes, dependencies=token)
    async def list_classes() -> Any:
        """Each enrolled class, with its examples."""
        return {"classes": service.listing()}

    @app.post("/classes/{label:path}", response_model=Classes, dependencies=token)
    async def enrol(label: str, images: _Uploads) -> Any:
        """Add examples to a class, which may be new. They are on disk before the reply."""

        def example(name: str, image: Image.Image) -> tuple[EnrolledExample, PreparedImage]:
            settings = service.enrolment.header.settings
            return EnrolledExample.of(label, name, image), chain.prepare(image, settings)

        service.enrolment.check(bundle, "The enrolment", adding=True)
        examples = await read(images, example)
        changed = service.change(lambda enrolment: enrolment.adding(chain, examples))
        return {"classes": (await asyncio.wrap_future(changed)).listing()}

    @app.delete("/classes/{label:path}", response_model=Classes, dependencies=token)
    async def remove(
        label: str,
        example: Annotated[
            list[str] | None, Query(description="Remove only these, by name or id.")
        ] = None,
    ) -> Any:
        """Remove a class, or some of its examples."""
        changed = service.change(lambda enrolment: enrolment.without(label, example or ()))
        return {"classes": (await asyncio.wrap_future(changed)).listing()}

    @app.get("/health", response_model=Health)
    async def health(response: Response) -> Any:
        """503 from a failure of the device until its next success. It needs no token."""
        response.status_code = 503 if service.failure else 200
        return {
            "status": "failing" if service.failure else "ok",
            "backend": chain.run_info.backend,
            "classes": len(service.listing()),
        }

    @app.get("/metrics", response_class=Response, dependencies=token)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _explained(request: Request, error: Exception) -> JSONResponse:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        logging.getLogger("uvicorn.error").error(explain(error))
    return JSONResponse({"detail": storable(explain(error))}, status)


async def _malformed(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    detail = f"{fault['loc'][-1]}: {fault['msg']}."
    if "images" in fault["loc"]:
        detail = (
            f"Upload 1 to {MOST_IMAGES} files as multipart/form-data, in the field `images`: "
            "curl -F images=@photo.jpg. Paths and URLs are not read."
        )
    return JSONResponse({"detail": detail}, 422)
