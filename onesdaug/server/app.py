"""The routes. They take uploaded images, and never a path or a URL."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json

from onesdaug import __version__
from onesdaug.bundle.caveats import caveat
from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.enrolment import EncodedExamples, NotEnrolledError
from onesdaug.classifier.example_encoder import ExampleEncoder
from onesdaug.classifier.images import InputImage
from onesdaug.errors import InputError, OnesdaugError, explain
from onesdaug.fewshot.heads.adapted import FixedClassesError
from onesdaug.fewshot.result import Result
from onesdaug.inputs.reader import Source
from onesdaug.server.admission import slot_of
from onesdaug.server.decoder import MeasuredUploads
from onesdaug.server.guard import Guard, RequestRules
from onesdaug.server.openapi import (
    ClassCounts,
    Classes,
    Classified,
    Health,
    Readiness,
    add_documentation,
)
from onesdaug.server.routing import StrictRoute, uploads_of
from onesdaug.server.service import NotReadyError, Service, class_counts
from onesdaug.text import class_name, storable

_STATUS = {NotEnrolledError: 404, NotReadyError: 409, FixedClassesError: 409, InputError: 400}
_Short = Annotated[bool, Query(description="Reply with only each class's number of examples.")]


def create_app(service: Service, rules: RequestRules) -> FastAPI:
    """Build the FastAPI application for a service, with every request checked against `rules`."""
    app = FastAPI(
        title="onesdaug",
        version=__version__,
        summary="Few-shot image classification among classes that you enrol.",
        description=caveat(service.classifier.bundle.manifest) or "",
        openapi_url=None,
    )
    app.router.route_class = StrictRoute
    app.add_middleware(Guard, rules=rules, metrics=service.metrics)
    explain_errors(app)
    # `Guard` checks the token. This only lets the OpenAPI page ask for it.
    token = [Depends(HTTPBearer(auto_error=False))] if rules.token else []

    async def measured(request: Request, regions: int = 0) -> MeasuredUploads:
        uploads, slot = uploads_of(request), slot_of(request.scope)
        region = service.classifier.enrolment.header.region_to_decode
        return await MeasuredUploads.of(service.decoding, uploads, rules, slot, region, regions)

    async def listed(classifier: FewShotClassifier, short: bool) -> Response:
        def listing() -> bytes:  # It can be megabytes long, so it is not validated again.
            own = dict.fromkeys(classifier.head.own_classes, ())
            return to_json({"classes": own | classifier.enrolment.listing()})

        if short:
            return JSONResponse({"counts": class_counts(classifier)})
        return Response(await asyncio.to_thread(listing), media_type="application/json")

    @app.post(
        "/classify",
        response_model=Classified,
        response_model_exclude_unset=True,
        dependencies=token,
    )
    async def classify(
        request: Request,
        threshold: Annotated[
            str | None, Query(description="When to answer `unknown`: auto, off or a distance.")
        ] = None,
        top: Annotated[
            int | None, Query(ge=1, description="Give only this many scores, the best first.")
        ] = None,
    ) -> Any:
        """Classify images among the enrolled classes."""
        classifier, found = service.ready(threshold), list[Result[str]]()
        images = await measured(request, len(classifier.regions))

        def read(upload: Source) -> Iterable[InputImage]:
            return classifier.read([upload], regions=classifier.regions)

        async for group in images.in_groups(service.batch_size, read):
            found += await asyncio.wrap_future(service.classify(images.by_count, classifier, group))
        fit, answers = classifier.predictor.fit.model_dump(), [one.document(top) for one in found]
        return service.about | {"fit": fit, "predictions": answers}

    @app.get("/classes", response_model=Classes | ClassCounts, dependencies=token)
    async def list_classes(short: _Short = False) -> Response:
        """Each enrolled class, with its examples."""
        return await listed(service.classifier, short)

    async def enrol(request: Request, label: str, short: _Short = False) -> Response:
        """Add examples to a class, which may be new. They are on disk before the reply."""
        classifier = service.classifier
        label = _class_of(label, classifier)
        service.check_changeable()
        classifier.check_can_add([label])

        def read(upload: Source) -> Iterable[InputImage]:
            return ExampleEncoder(classifier).read([upload._replace(label=label)])

        images = await measured(request)
        parts = list[EncodedExamples]()
        async for group in images.in_groups(service.batch_size, read):
            parts.append(await asyncio.wrap_future(service.encode(images.by_count, group, parts)))

        def joined(current: FewShotClassifier) -> FewShotClassifier:
            # Another request may have made the class meanwhile, in another spelling.
            name = current.classes_of([label])[label]
            return current.join([part.renamed(name) for part in parts])

        changed = service.change(joined)
        return await listed(await asyncio.wrap_future(changed), short)

    async def remove(
        label: str,
        example: Annotated[
            list[str] | None, Query(description="Remove only these, by name or id.")
        ] = None,
        short: _Short = False,
    ) -> Response:
        """Remove a class, or some of its examples."""
        label = _class_of(label, service.classifier)
        changed = service.change(
            lambda current: current.remove(label, example or ()),
            lambda one: (
                one.label == label and (not example or one.name in example or one.id in example)
            ),
        )
        return await listed(await asyncio.wrap_future(changed), short)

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
            "backend": service.about["backend"],
            "classes": len(service.classifier.classes),
        }

    @app.get("/metrics", response_class=Response, dependencies=token)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_documentation(app)
    return app


def explain_errors(app: FastAPI) -> None:
    """Have an application reply to each known kind of error with its cause and remedy."""
    for kind in (OnesdaugError, OSError, MemoryError):
        app.add_exception_handler(kind, _explained)
    app.add_exception_handler(RequestValidationError, _malformed)


def _class_of(path: str, classifier: FewShotClassifier) -> str:
    """Return the class that a URL names. Slashes at its ends count only if it exists with them."""
    if (path := class_name(path)) in classifier.enrolment.counts:
        return path
    if "\N{REPLACEMENT CHARACTER}" in path:
        raise HTTPException(422, "The class's name is not UTF-8. Percent-encode it as UTF-8.")
    return classifier.classes_of([name := path.strip("/")])[name]


async def _explained(request: Request, error: Exception) -> JSONResponse:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        logging.getLogger("uvicorn.error").error(explain(error))
    return JSONResponse({"detail": storable(explain(error))}, status)


async def _malformed(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    return JSONResponse({"detail": f"{fault['loc'][-1]}: {fault['msg']}."}, 422)
