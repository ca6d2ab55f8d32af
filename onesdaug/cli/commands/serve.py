"""`onesdaug serve`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import stop_progress
from onesdaug.errors import require

_LIMITS = "Limits"


@groups.settings_options(default="the file's, else the recipe's")
@groups.read_options("bit_depth", "exact_labels")
@groups.device_options(*groups.LOCAL)
def serve(
    file: Annotated[
        Path, Argument(help="An enrolment, which need not exist yet, or the bundle from `adapt`.")
    ] = Path("classes.zip"),
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    read_only: Annotated[
        bool, Option("--read-only", help="Only classify: write no file, and change no class.")
    ] = False,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    token: options.Token = None,
    queue: Annotated[
        int, Option(min=1, help="Requests to hold before answering 503.", rich_help_panel=_LIMITS)
    ] = 64,
    max_upload_mib: Annotated[
        int, Option(min=1, max=1024, help="The largest request.", rich_help_panel=_LIMITS)
    ] = 32,
    max_megapixels: Annotated[
        int,
        Option(
            min=1,
            help="The largest image. A request may have 12 times as many.",
            rich_help_panel=_LIMITS,
        ),
    ] = 52,
    stop_seconds: Annotated[
        int,
        Option(
            min=1,
            help="How long requests may go on after SIGTERM or Ctrl-C.",
            rich_help_panel=_LIMITS,
        ),
    ] = 10,
    threshold: options.Threshold = None,
    regions: options.RegionsFile = None,
    tuned: options.Tuned = True,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
) -> None:
    """Keep a bundle loaded, and classify and enrol over HTTP."""
    require("serve", "Serving")
    from onesdaug.classifier import bundle_for
    from onesdaug.inputs.lists.regions import regions_of
    from onesdaug.runtime.shared import SharedChain
    from onesdaug.server.app import create_app
    from onesdaug.server.guard import RequestRules
    from onesdaug.server.listening import answer, check_address
    from onesdaug.server.starting import start_server

    check_address(host, token)
    size, pixels = max_upload_mib << 20, max_megapixels * 1_000_000
    rules = RequestRules(token, queue, size, image_pixels=pixels, read_only=read_only)
    reader = replace(reader, checks_first=False)  # Uploads are decoded one at a time.
    with (
        SharedChain(bundle_for(file, bundle), run) as chain,
        start_server(
            file,
            chain,
            (host, port),
            changes,
            threshold,
            reader,
            read_only=read_only,
            tuned=tuned,
            regions=regions_of(regions),
        ) as (listener, service),
    ):
        stop_progress()
        answer(listener, create_app(service, rules), stop_seconds)
