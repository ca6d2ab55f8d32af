"""The OpenAPI document and its page."""

from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html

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
        return get_swagger_ui_html(openapi_url="openapi.json", title=app.title)
