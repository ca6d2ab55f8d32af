"""`onesdaug infer`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import (
    check_report,
    progress_display,
    show,
    show_caveat,
    show_json,
    show_table,
)
from onesdaug.cli.read_options import IMAGES, read_options
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.inputs.options import ReadOptions


@settings_options()
@read_options(*IMAGES)
def infer(
    episode: Annotated[Path, Argument(help="A JSON file of support images and queries.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page of each image and its views.")
    ] = None,
    tuned: options.Tuned = True,
    *,
    changes: Changes,
    reading: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Classify the queries of an episode."""
    from onesdaug.bundle import Bundle
    from onesdaug.bundle.caveats import caveat
    from onesdaug.bundle.tuned import tuned_settings
    from onesdaug.reports.episode_report import EpisodeReport, prediction_table, summary
    from onesdaug.workflows.infer import infer as classify_episode
    from onesdaug.workflows.running import RunOptions

    check_report(report)
    opened, run, page = (
        Bundle.open(bundle),
        RunOptions(backend, batch_size, compile),
        EpisodeReport(),
    )
    with progress_display() as progress:
        settings = opened.settings(tuned_settings(opened, progress) if tuned else {}, **changes)
        on_views = page.add_views if report else None
        how = ReadOptions(**reading)
        result = classify_episode(episode, opened, settings, run, progress, on_views, how)

    if as_json:
        show_json(result.document())
    else:
        show_table(**vars(prediction_table(result)))
        show("\n" + "\n".join(summary(result)))
    if report:
        page.write(report, result, caveat(opened.manifest))
        if not as_json:
            show(f"Report: {report}")
    show_caveat(opened)
