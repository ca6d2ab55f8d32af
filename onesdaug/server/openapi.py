"""The OpenAPI document: the schema of each reply, and the page that lists the routes."""

from html import escape
from typing import Any, Literal

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.result import ResultDocument
from onesdaug.server.uploads import FIELD, MOST_IMAGES

_FILES = {
    "type": "array",
    "items": {"type": "string", "format": "binary"},
    "maxItems": MOST_IMAGES,
    "description": "One or more image files.",
}


class Classified(BaseModel):
    """The reply of `/classify`: the predictions, and how they were made."""

    backend: str
    device: str
    precision: str
    weights: Literal["trained", "random"]
    random_graphs: list[str] = Field(description="No answer depends on these graphs.")
    noise: float | None
    steps: int | None
    seed: int | None
    settings: Settings
    fit: HeadFit
    predictions: list[ResultDocument] = Field(description="In the order of the uploads.")


class Example(BaseModel):
    """One enrolled image: its file name, and an id made from its pixels."""

    name: str
    id: str


class Classes(BaseModel):
    """The reply of the `/classes` routes: each class, with its examples."""

    classes: dict[str, list[Example]]


class ClassCounts(BaseModel):
    """The reply of the `/classes` routes with `short`: each class's number of examples."""

    counts: dict[str, int]


class Health(BaseModel):
    """The reply of `/health`: the device's state, the backend and the number of classes."""

    status: Literal["ok", "failing"]
    backend: str
    classes: int


class Readiness(BaseModel):
    """The reply of `/ready`."""

    ready: bool
    detail: str | None = Field(description="Why the server cannot classify, if it cannot.")


def add_documentation(app: FastAPI) -> None:
    """Serve `/openapi.json` and `/docs` for the routes so far, as strictly as those routes."""
    document = app.openapi()
    for operation in (path["post"] for path in document["paths"].values() if "post" in path):
        name = f"Body_{operation['operationId']}"
        form = {"type": "object", "title": name, "required": [FIELD], "properties": {FIELD: _FILES}}
        document["components"]["schemas"][name] = form
        content = {
            "multipart/form-data": {"schema": {"$ref": f"#/components/schemas/{name}"}},
            "image/*": {"schema": _FILES["items"]},
        }
        operation["requestBody"] = {"required": True, "content": content}

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    async def source() -> Any:
        return document

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(
            _page(document), headers={"Content-Security-Policy": "default-src 'none'"}
        )


def _page(document: dict[str, Any]) -> str:
    """Return a page that lists the routes. It has no script, and loads nothing."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>onesdaug</title>',
        f"<h1>onesdaug</h1><p>{escape(document['info']['summary'])} Send images as the body, or in "
        f'the form field <code>{FIELD}</code>. <a href="openapi.json">openapi.json</a> has the '
        "fields of each reply.</p>",
    ]
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            options = "".join(
                f"<li><code>{escape(one['name'])}</code> {escape(one.get('description', ''))}</li>"
                for one in route.get("parameters", ())
            )
            parts.append(
                f"<h2><code>{method.upper()} {escape(path)}</code></h2>"
                f"<p>{escape(route.get('description', ''))}</p><ul>{options}</ul>"
            )
    return "\n".join(parts)
