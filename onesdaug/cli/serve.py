"""`onesdaug serve`."""

from __future__ import annotations

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display
from onesdaug.cli.running import open_chain, open_classes, show_caveat
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.errors import InputError, require


@settings_options(default="the file's, else the recipe's")
def serve(
    file: Annotated[
        Path, Argument(help="An enrolment, which need not exist yet, or the bundle from `adapt`.")
    ] = Path("classes.zip"),
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    host: Annotated[str, Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(envvar="ONESDAUG_TOKEN", help="Prefer the variable: others can see a flag."),
    ] = None,
    queue: Annotated[int, Option(min=1, help="Requests to hold before answering 503.")] = 64,
    max_upload_mib: Annotated[int, Option(min=1, max=1024, help="The largest request.")] = 32,
    threshold: options.Threshold = None,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    tuned: options.Tuned = True,
    *,
    changes: Changes,
) -> None:
    """Keep a bundle loaded, and classify and enrol over HTTP."""
    require("serve", "Serving")
    from onesdaug.bundle import Bundle
    from onesdaug.runtime.enrolment import Enrolment, holding
    from onesdaug.runtime.tuned import tuned_settings
    from onesdaug.server.guard import Rules
    from onesdaug.server.listening import answer, check_address, listening
    from onesdaug.server.service import Service

    check_address(host, token)
    with ExitStack() as stack:
        if not file.is_dir():
            stack.enter_context(holding(file))
        listener, url = stack.enter_context(listening(host, port))
        with progress_display() as progress:
            if file.exists():
                opened, enrolment = open_classes(file, bundle)
                settings = enrolment.settings_for(opened, file, changes, progress)
            else:
                opened = Bundle.open(bundle)
                start = tuned_settings(opened, progress) if tuned else {}
                settings = opened.settings(start, **changes)
                enrolment = Enrolment.empty(opened, settings)
            if file.is_dir() and not opened.fixed_classes(settings):
                raise InputError(
                    f"--head {settings.head} needs examples. Give an enrolment's file."
                )
            chain = stack.enter_context(open_chain(opened, backend, batch_size, compile, progress))
            enrolment.note_precision(chain, file, progress)
            service = stack.enter_context(closing(Service(chain, settings, enrolment, file)))
            show_caveat(opened)
            progress.note(
                f"Serving {len(service.listing())} classes on {chain.facts.backend}, in "
                f"{chain.facts.precision(views=settings.views > 0)}, at {url} "
                f"(the routes are at {url}/docs)."
            )
        rules = Rules(token, queue, max_upload_mib << 20, threshold=threshold)
        answer(listener, service, rules)
