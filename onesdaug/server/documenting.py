"""The OpenAPI document and its page."""

from html import escape
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from onesdaug.server.uploads import FIELD, MOST_IMAGES

_FILES = {
    "type": "array",
    "items": {"type": "string", "format": "binary"},
    "maxItems": MOST_IMAGES,
    "description": "One or more image files.",
}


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
