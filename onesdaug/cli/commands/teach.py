"""`onesdaug teach`."""

from __future__ import annotations

import os
import sys
import threading
import webbrowser
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, stop_progress
from onesdaug.errors import require, without_secrets

_PATIENCE = 5


@groups.read_options(*groups.IMAGES)
@groups.device_options("backend")
def teach(
    source: Annotated[Path, Argument(help="A folder of unsorted images, or a video.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="The enrolment. One that exists is resumed or improved.")
    ],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8001,
    token: options.Token = None,
    browser: Annotated[bool, Option(help="Open the page, when run in a terminal.")] = True,
    *,
    run: groups.DeviceOptions,
    reader: groups.Reader,
) -> None:
    """Label a few images of a heap in the browser, and get a classifier."""
    require("serve", "Teaching")
    from onesdaug.runtime.shared import SharedChain
    from onesdaug.server.listening import answer, check_address, listening
    from onesdaug.teach.routes import create_teaching_app
    from onesdaug.teach.session import open_session

    check_address(host, token)
    with (
        listening(host, port) as (listener, url),
        SharedChain(bundle, replace(run, batch_size=1)) as chain,
        open_session(source, out, chain, reader) as session,
    ):
        show_caveat(chain.bundle)
        stop_progress()
        name = without_secrets(str(source))
        show(f"Open {url} to label {name}. Each change is saved in {out}. Ctrl-C stops.")
        sys.stdout.flush()
        if browser and sys.stdout.isatty() and _has_desktop():
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        answer(listener, create_teaching_app(session, token), _PATIENCE)


def _has_desktop() -> bool:
    """Return whether a browser would open in a window, and not take over the terminal."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
