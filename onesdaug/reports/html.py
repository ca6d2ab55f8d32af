"""Writing HTML pages from the templates. A page needs no other file, and runs no script."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from onesdaug.files import clear_abandoned, write_atomically
from onesdaug.inputs.reader import Reader

_THUMBNAIL_SIDE = 256
_TEMPLATES = Environment(
    loader=PackageLoader("onesdaug.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Thumbnail:
    """A small copy of an image, to embed in a page."""

    uri: str
    tiny: bool
    """Whether it has so few pixels that they should be shown sharp."""

    @classmethod
    def of(cls, image: Image.Image, quality: int = 88) -> Thumbnail:
        """Shrink `image` in place, and compress it."""
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        tiny = max(image.size) <= 64
        kind, encoded = "png" if tiny else "jpeg", io.BytesIO()
        image.save(encoded, kind, quality=quality)
        return cls(
            f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}", tiny
        )


def write_page(path: Path, template: str, reader: Reader, **values: object) -> None:
    """Fill in a file of `templates/`, which can call `thumbnail(path)`, and write the result."""
    page = _TEMPLATES.get_template(template).render(
        values, thumbnail=lambda file: Thumbnail.of(reader.load(file))
    )
    clear_abandoned(path)
    write_atomically(path, page.encode(errors="backslashreplace"))
