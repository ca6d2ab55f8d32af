"""Pages that need no other file and run no script."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable
from html import escape
from pathlib import Path

from PIL import Image

from onesdaug.files import write_atomically

_THUMBNAIL = 256
_STYLE = """
:root { color-scheme: light dark; --soft: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; }
html { padding: 0 1rem; }
p { margin: .3rem 0; }
.caveat { border-left: 4px solid #d90; margin: 1rem 0; padding: .2rem .8rem; }
.cards { display: flex; flex-wrap: wrap; gap: .8rem; }
article { border: 1px solid var(--soft); border-radius: 6px; padding: .7rem; }
h3, article p { contain: inline-size; font-size: .9rem; margin: .2rem 0; overflow-wrap: anywhere; }
.pictures { display: flex; flex-wrap: wrap; gap: .3rem; min-width: 11rem; }
figure { margin: 0; }
figcaption, small { font-size: .75rem; opacity: .7; }
img { background: var(--soft); display: block; height: 108px; object-fit: contain; width: 108px; }
img.tiny { image-rendering: pixelated; }
.right { color: light-dark(#17753a, #6d9); }
.wrong { color: light-dark(#c22, #f88); }
"""


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        *body,
        "</html>",
    ]
    write_atomically(path, "\n".join(page).encode(errors="backslashreplace"))


def figure(image: Image.Image, caption: str, title: str = "") -> str:
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    tiny = max(image.size) <= 64
    kind = "png" if tiny else "jpeg"
    encoded = io.BytesIO()
    image.save(encoded, kind, quality=88)
    source = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return (
        f'<figure title="{escape(title)}">'
        f'<img class="{"tiny" * tiny}" alt="{caption}" src="{source}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )
