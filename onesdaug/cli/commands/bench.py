"""`onesdaug bench`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import check_output, show_json, show_page
from onesdaug.errors import OnesdaugError

log = logging.getLogger(__name__)
_PEERS = "Peers"


@groups.settings_options(
    "noise_map", "schedule_steps", "sampler", "steps", "guidance", "guided_share", "reuse_interval"
)
def bench(
    noise: Annotated[
        list[float] | None,
        Option(metavar="LEVEL ...", help="Noise levels. Default: 0.25 0.5 0.75 1.0."),
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    backend: options.Backend = None,
    compile: options.Compile = False,
    repeats: Annotated[
        int | None, Option(min=1, help="Timed runs a level. Default: 3 to 30, as fit in 10 s.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(min=1, help="For images a second. Default: 8 with no generator, else 4 or none."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads for each system. Default: one a core.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="PEER ...",
            help="diffusers-sliced, diffusers, diffusers-compiled, diffusers-levers, optimum or "
            "openvino. With no generator: transformers or openvino.",
            rich_help_panel=_PEERS,
        ),
    ] = None,
    rounds: Annotated[
        int | None,
        Option(min=1, help="Turns that share the runs. Default: 3.", rich_help_panel=_PEERS),
    ] = None,
    optimum_python: Annotated[
        Path | None,
        Option(
            envvar="ONESDAUG_OPTIMUM_PYTHON",
            metavar="FILE",
            help="The Python of Optimum's own environment.",
            rich_help_panel=_PEERS,
        ),
    ] = None,
    *,
    changes: groups.Changes,
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Time one generated image at each noise level, or the encoder if there is no generator."""
    from onesdaug.bench.latency import PUBLISHED_SECONDS, measure_latency
    from onesdaug.bundle import Bundle
    from onesdaug.reports import bench_page

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    opened = Bundle.open(bundle)
    if not opened.manifest.recipe.generates and (noise or changes):
        log.info("This bundle has no generator, so only its encoder is timed, at no noise level.")
        changes = {}
    found = measure_latency(
        opened,
        opened.settings(**changes),
        noise or list(PUBLISHED_SECONDS),
        target=backend,
        compile=bool(compile),
        against=against or (),
        optimum_python=optimum_python,
        repeats=repeats,
        rounds=rounds,
        batch_size=batch_size,
        threads=threads,
    )
    if as_json:
        show_json(found.model_dump(mode="json"))
    else:
        show_page(bench_page.page(found), as_markdown=as_markdown)
    if plot:
        from onesdaug.reports.plots import draw_latency, save

        save(draw_latency(found), plot)
    if found.failures:
        raise OnesdaugError("\n".join(f"{name}: {why}" for name, why in found.failures.items()))
