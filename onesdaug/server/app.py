"""The routes. They take uploaded images, and never a path or a URL."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json

from onesdaug import __version__
from onesdaug.bundle.caveats import caveat
from onesdaug.errors import InputError, OnesdaugError, explain
from onesdaug.fewshot.enrolment import Enrolment, NotEnrolledError
from onesdaug.fewshot.enrolment_file import EnrolledExample
from onesdaug.fewshot.heads.adapted import FixedClassesError
from onesdaug.fewshot.knowledge import check_names
from onesdaug.fewshot.prediction import UNKNOWN, Prediction
from onesdaug.runtime.chain import PreparedImage
from onesdaug.server.decoder import MeasuredUploads
from onesdaug.server.documenting import add_documentation
from onesdaug.server.guard import Guard, RequestRules
from onesdaug.server.lanes import Lane, Rank
from onesdaug.server.places import place_of
from onesdaug.server.replies import ClassCounts, Classes, Classified, Health, Readiness
from onesdaug.server.routing import StrictRoute, uploads_of
from onesdaug.server.service import NotReadyError, Service
from onesdaug.text import class_name, storable

_STATUS = {NotEnrolledError: 404, NotReadyError: 409, FixedClassesError: 409, InputError: 400}
_Short = Annotated[bool, Query(description="Reply with only each class's number of examples.")]


def create_app(service: Service, rules: RequestRules) -> FastAPI:
    """Build the FastAPI application for a service, with every request checked against `rules`."""
    chain, bundle = service.chain, service.chain.bundle
    app = FastAPI(
        title="onesdaug",
        version=__version__,
        summary="Few-shot image classification among classes that you enrol.",
        description=caveat(bundle.manifest) or "",
        openapi_url=None,
    )
    app.router.route_class = StrictRoute
    app.add_middleware(Guard, rules=rules, metrics=service.metrics)
    for kind in (OnesdaugError, OSError, MemoryError):
        app.add_exception_handler(kind, _explained)
    app.add_exception_handler(RequestValidationError, _malformed)
    # `Guard` checks the token. This only lets the OpenAPI page ask for it.
    token = [Depends(HTTPBearer(auto_error=False))] if rules.token else []
    listings = Lane("listings")

    async def measured(request: Request) -> MeasuredUploads:
        uploads, place = uploads_of(request), place_of(request.scope)
        return await MeasuredUploads.of(service.decoding, uploads, rules, place)

    async def listed(enrolment: Enrolment, short: bool, notes: dict[str, list[str]]) -> Response:
        def listing() -> bytes:  # It can be megabytes long, so it is not validated again.
            return to_json({"classes": service.listing(enrolment)} | notes)

        if short:
            return JSONResponse({"counts": service.counts(enrolment)} | notes)
        body = await asyncio.wrap_future(listings.call(Rank(0, 0), listing))
        return Response(body, media_type="application/json")

    @app.post(
        "/classify",
        response_model=Classified,
        response_model_exclude_unset=True,
        dependencies=token,
    )
    async def classify(
        request: Request,
        threshold: Annotated[
            float | None, Query(description="Answer `unknown` past this distance from every class.")
        ] = None,
        top: Annotated[
            int | None, Query(ge=1, description="Give only this many scores, the best first.")
        ] = None,
    ) -> Any:
        """Classify images among the enrolled classes."""

        def prepared(name: str, image: Image.Image) -> PreparedImage:
            return chain.prepare(image, service.settings)

        threshold = rules.threshold if threshold is None else threshold
        predictor, found = service.predictor(), list[Prediction]()
        predictor.check_threshold(threshold)
        images = await measured(request)
        async for group in images.in_groups(chain.batch_size, prepared):
            found += await asyncio.wrap_future(service.classify(images.by_count, predictor, group))
        named = zip(images.uploads.images, found, strict=True)
        answers = [one.document(upload.name, threshold, top) for upload, one in named]
        return (
            service.about
            | {"fit": predictor.fit.model_dump(), "predictions": answers}
            | images.notes
        )

    @app.get("/classes", response_model=Classes | ClassCounts, dependencies=token)
    async def list_classes(short: _Short = False) -> Response:
        """Each enrolled class, with its examples."""
        return await listed(service.enrolment, short, {})

    async def enrol(request: Request, label: str, short: _Short = False) -> Response:
        """Add examples to a class, which may be new. They are on disk before the reply."""

        def example(name: str, image: Image.Image) -> tuple[EnrolledExample, PreparedImage]:
            settings = service.enrolment.header.settings
            return EnrolledExample.of(label, name, image), chain.prepare(image, settings)

        label = _class_of(label, service.enrolment)
        if label == UNKNOWN and (rules.threshold is not None or service.enrolment.header.accept):
            raise InputError(f"{UNKNOWN!r} is the threshold's answer. Give the class another name.")
        service.check_changeable()
        service.enrolment.check(bundle, "The enrolment", adding=True)
        check_names(service.enrolment, bundle, [class_name(label)])
        images = await measured(request)
        additions = [
            await asyncio.wrap_future(service.encode(images.by_count, group))
            async for group in images.in_groups(chain.batch_size, example)
        ]
        names = await asyncio.wrap_future(service.read_names(images.by_count, class_name(label)))
        changed = service.change(lambda enrolment: enrolment.joined(additions).with_names(names))
        return await listed(await asyncio.wrap_future(changed), short, images.notes)

    async def remove(
        label: str,
        example: Annotated[
            list[str] | None, Query(description="Remove only these, by name or id.")
        ] = None,
        short: _Short = False,
    ) -> Response:
        """Remove a class, or some of its examples."""
        label = _class_of(label, service.enrolment)
        changed = service.change(lambda enrolment: enrolment.without(label, example or ()))
        return await listed(await asyncio.wrap_future(changed), short, {})

    if not rules.read_only:
        for route, change in ((app.post, enrol), (app.delete, remove)):
            reply = Classes | ClassCounts
            route("/classes/{label:path}", response_model=reply, dependencies=token)(change)

    @app.get("/ready", response_model=Readiness)
    async def ready(response: Response) -> Any:
        """503 unless `/classify` can answer now. It needs no token."""
        obstacle = service.obstacle
        response.status_code = 503 if obstacle else 200
        return {"ready": not obstacle, "detail": obstacle}

    @app.get("/health", response_model=Health)
    async def health(response: Response) -> Any:
        """503 from a failure of the device until its next success. It needs no token."""
        response.status_code = 503 if service.failure else 200
        return {
            "status": "failing" if service.failure else "ok",
            "backend": chain.run_info.backend,
            "classes": len(service.counts(service.enrolment)),
        }

    @app.get("/metrics", response_class=Response, dependencies=token)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_documentation(app)
    return app


def _class_of(path: str, enrolment: Enrolment) -> str:
    """Return the class that a URL names. Slashes at its ends count only if it exists with them."""
    if class_name(path) in enrolment.counts:
        return path
    if "\N{REPLACEMENT CHARACTER}" in path:
        raise HTTPException(422, "The class's name is not UTF-8. Percent-encode it as UTF-8.")
    return path.strip("/")


async def _explained(request: Request, error: Exception) -> JSONResponse:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        logging.getLogger("uvicorn.error").error(explain(error))
    return JSONResponse({"detail": storable(explain(error))}, status)


async def _malformed(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    return JSONResponse({"detail": f"{fault['loc'][-1]}: {fault['msg']}."}, 422)
