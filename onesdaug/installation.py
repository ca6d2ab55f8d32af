"""The command that adds an extra to this installation, wherever it was installed from."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

_CHECKOUT = Path(__file__).parent.parent


def install_command(extra: str) -> str:
    """Return the pip command that installs an extra beside this onesdaug, for use in a message."""
    programs, pip = Path(sys.executable).parent, shutil.which("pip")
    source = requirement(extra)
    if source and pip and Path(pip).parent == programs:
        return f"pip install {source}"
    # With no source left, the name must go to this environment's pip, which has it already. Any
    # other would seek it in a package index, where onesdaug is not published.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install " + (source or f'"onesdaug[{extra}]"')


def requirement(extra: str = "") -> str | None:
    """Return pip's arguments for the clone, wheel or git commit that this onesdaug came from.

    It is None if pip recorded no source, or if that is a file or a folder that has gone.
    """
    # These are imported late, to keep `--help` quick.
    from importlib.metadata import distributions
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    extras = f"[{extra}]" if extra else ""
    if (_CHECKOUT / "pyproject.toml").is_file():
        return f'-e "{_CHECKOUT}{extras}"'
    installed = next(iter(distributions(name="onesdaug")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")  # PEP 610
    if not (url := origin.get("url")):
        return None
    path = Path(url2pathname(urlsplit(url).path)) if url.startswith("file:") else None
    if path and not path.exists():
        return None
    if vcs := origin.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a git URL that has no host.
        url = url.replace("file:///", "file://localhost/", 1)
        return f'"onesdaug{extras} @ {vcs["vcs"]}+{url}@{vcs["commit_id"]}"'
    return f'"{path}{extras}"' if path else f'"onesdaug{extras} @ {url}"'
