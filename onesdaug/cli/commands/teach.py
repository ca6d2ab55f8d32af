"""`onesdaug teach`."""

from __future__ import annotations

import os
import sys
import threading
import webbrowser
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, stop_progress
from onesdaug.cli.stopping import on_stop
from onesdaug.errors import require, without_secrets


@groups.read_options(*groups.IMAGES)
@groups.device_options("backend")
def teach(
    source: Annotated[
        str, Argument(help="A folder of unsorted images, a video, or a camera as for `watch`.")
    ],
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
    """Label a few pictures of a heap or a camera in the browser, and get a classifier."""
    require("serve", "Teaching")
    from onesdaug.inputs.folders.listing import images_under
    from onesdaug.inputs.reader import SkippedFiles
    from onesdaug.inputs.video import VideoSource
    from onesdaug.runtime.shared import SharedChain
    from onesdaug.server.listening import answering, check_address, listening
    from onesdaug.teach.camera.opening import open_camera
    from onesdaug.teach.contents import Page
    from onesdaug.teach.routes import create_teaching_app
    from onesdaug.teach.session import open_session

    check_address(host, token)
    with ExitStack() as stack:
        listener, url = stack.enter_context(listening(host, port))
        chain = stack.enter_context(SharedChain(bundle, replace(run, batch_size=1)))
        watcher, name = None, without_secrets(source)
        if VideoSource(source).is_camera_or_url:
            watcher, pages = stack.enter_context(open_camera(source, [out], chain))
            name = str(watcher.feed.source)
        else:
            images_under([Path(source)], replace(reader, videos=True, skipped=SkippedFiles()))
            pages = [Page(stack.enter_context(open_session(Path(source), out, chain, reader)))]
            pages[0].session.heap.start()
        stopped = stack.enter_context(on_stop(watcher.feed.stop if watcher else None))
        stack.enter_context(answering(listener, create_teaching_app(pages, token)))
        show_caveat(chain.bundle)
        stop_progress()
        show(f"Open {url} to label {name}. Each change is saved in {out}. Ctrl-C stops.")
        sys.stdout.flush()
        if browser and sys.stdout.isatty() and _has_desktop():
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        for _ in watcher or ():
            pass  # Its events are for the page.
        stopped()


def _has_desktop() -> bool:
    """Return whether a browser would open in a window, and not take over the terminal."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
