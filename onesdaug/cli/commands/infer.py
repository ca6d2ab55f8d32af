"""`onesdaug infer`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import check_report, show, show_caveat, show_json, show_table


@groups.settings_options()
@groups.read_options(*groups.IMAGES, "exact_labels")
@groups.device_options(*groups.LOCAL)
def infer(
    episode: Annotated[Path, Argument(help="A JSON file of support images and queries.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page of each image and its views.")
    ] = None,
    tuned: options.Tuned = True,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Classify the queries of an episode."""
    from onesdaug.bundle.caveats import caveat
    from onesdaug.classifier import episodes, open_classifier
    from onesdaug.inputs.episodes import list_episode
    from onesdaug.reports.episode_report import EpisodeReport, prediction_table, summary
    from onesdaug.runtime.shared import SharedChain

    check_report(report)
    page = EpisodeReport()
    with SharedChain(bundle, run) as chain:
        empty = open_classifier(chain, changes=changes, reader=reader, tuned=tuned)
        on_views = page.add_views if report else None
        result = episodes.infer(list_episode(episode, reader), empty, on_views)

    if as_json:
        show_json(result.document())
    else:
        show_table(**vars(prediction_table(result)))
        show("\n" + "\n".join(summary(result)))
    if report:
        page.write(report, result, caveat(chain.bundle.manifest))
        if not as_json:
            show(f"Report: {report}")
    show_caveat(chain.bundle)
