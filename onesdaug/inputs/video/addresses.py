"""URLs that may hold a password: filling it in from the environment, and hiding it."""

from __future__ import annotations

import os
import re
from urllib.parse import quote

from onesdaug.errors import InputError

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(address: str) -> bool:
    """Return whether an address starts with a scheme, such as `rtsp://`."""
    return bool(_SCHEME.match(address))


def filled_in(url: str) -> str:
    """Replace each `${NAME}` by that environment variable, percent-encoded."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(f"A URL asks for the environment variable {found[1]}. Set it.")
        return quote(os.environ[found[1]], safe="")

    return re.sub(r"\$\{(\w+)\}", value, url)


def shown(address: str) -> str:
    """Return a URL's scheme, host and port. Some cameras take a password in the path or query."""
    scheme = found[0] if (found := _SCHEME.match(address)) else ""
    host, *rest = re.split(r"[/?#]", address.removeprefix(scheme), maxsplit=1)
    return scheme + ("..." if "@" in "".join(rest) else host.rpartition("@")[2])
