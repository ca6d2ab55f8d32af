"""`onesdaug watch`."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show_caveat, show_json, stop_progress
from onesdaug.cli.stopping import on_stop
from onesdaug.errors import InputError, require

if TYPE_CHECKING:
    from onesdaug.watch.watcher import Watcher

log = logging.getLogger(__name__)


@groups.device_options("backend")
def watch(
    source: Annotated[
        str,
        Argument(
            help="A video file, the URL of a stream or a snapshot, or a camera such as 0. In a "
            "URL, ${NAME} stands for that environment variable."
        ),
    ],
    files: Annotated[list[Path], Argument(help="Enrolments, each of which may have regions.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    regions: options.RegionsFile = None,
    hold: Annotated[float, Option(metavar="SECONDS", help="How long a new state must last.")] = 1.0,
    mqtt: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="ONESDAUG_MQTT",
            help="Publish states to mqtt://USER:PASSWORD@HOST:PORT/PREFIX, or mqtts:// for TLS.",
        ),
    ] = None,
    mqtt_pictures: Annotated[
        bool, Option("--mqtt-pictures", help="Publish the picture of each event there too.")
    ] = False,
    save_doubtful: Annotated[
        Path | None, Option(metavar="DIR", help="Keep unsure and unknown frames, up to 200 MiB.")
    ] = None,
    threshold: options.Threshold = None,
    page: Annotated[
        bool, Option("--page", help="Serve a page that shows the answers, and takes corrections.")
    ] = False,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8001,
    token: options.Token = None,
    *,
    run: groups.DeviceOptions,
    as_json: Annotated[
        bool, Option("--json", help="Print one document at the end, and not a line an event.")
    ] = False,
) -> None:
    """Follow a camera or a video, and print an event whenever the answer changes."""
    require("watch", "Watching")
    from onesdaug.classifier import FewShotClassifier, open_classifier
    from onesdaug.inputs.lists.regions import regions_of
    from onesdaug.runtime.shared import SharedChain
    from onesdaug.watch.mqtt import Broker, publishing
    from onesdaug.watch.watcher import Watcher

    if mqtt_pictures and not mqtt:
        raise InputError("--mqtt-pictures needs a broker. Give --mqtt too.")
    broker, named, events = Broker.at(mqtt) if mqtt else None, regions_of(regions), []
    with ExitStack() as stack:
        chain = stack.enter_context(SharedChain(bundle, run))

        def load(file: Path) -> FewShotClassifier:
            return open_classifier(chain, file, threshold=threshold, regions=named).check_ready()

        if page:
            given = source, files, chain, hold, save_doubtful, threshold, named
            watcher = stack.enter_context(_with_page(host, port, token, *given))
        else:
            watcher = Watcher(source, files, chain, load, hold, save_doubtful)
        stopped = stack.enter_context(on_stop(watcher.feed.stop))
        if broker:
            stack.enter_context(publishing(broker, watcher, pictures=mqtt_pictures))
        show_caveat(chain.bundle)
        stop_progress()
        try:
            for event in watcher:
                if as_json:
                    events.append(asdict(event))
                else:
                    print(json.dumps(asdict(event)), flush=True)
        finally:  # What came before the damage in a file is not lost.
            if as_json and (watcher.feed.frames or watcher.feed.stopping):
                counts = {"frames": watcher.feed.frames, "encoded": watcher.encoded}
                show_json({"events": events, **counts})
        if page and watcher.has_ended:
            log.info("The recording has ended. Its page stays open until Ctrl-C.")
            stopped()


@contextmanager
def _with_page(
    host: str, port: int, token: str | None, source: str, files: list[Path], *more: Any
) -> Iterator[Watcher]:
    """Yield a watcher whose page is being served. The last arguments are `open_camera`'s."""
    require("serve", "The page")
    from onesdaug.server.listening import answering, check_address, listening
    from onesdaug.teach.camera.opening import open_camera
    from onesdaug.teach.routes import create_teaching_app

    check_address(host, token)
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"There is no enrolment at {missing[0]}. Start one with `onesdaug teach`.")
    with (
        listening(host, port) as (listener, url),
        open_camera(source, files, *more) as (watcher, pages),
        answering(listener, create_teaching_app(pages, token)),
    ):
        log.info(f"Open {url} to see what it sees.")
        yield watcher
