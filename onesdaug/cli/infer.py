"""`onesdaug infer`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json, show_table
from onesdaug.cli.running import open_chain, show_caveat
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.errors import InputError

if TYPE_CHECKING:
    from onesdaug.runtime.classify import Result


@settings_options()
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
    as_json: options.AsJson = False,
) -> None:
    """Classify the queries of an episode."""
    from onesdaug.bundle import Bundle
    from onesdaug.cli.report import Report, summary
    from onesdaug.runtime.caveats import caveat
    from onesdaug.runtime.classify import classify, episode_images
    from onesdaug.runtime.episodes import list_episode
    from onesdaug.runtime.predictor import describe
    from onesdaug.runtime.tuned import tuned_settings

    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise InputError(f"--report needs a file name that ends in .html (got {report}).")
    opened, page = Bundle.open(bundle), Report()
    with progress_display() as progress:
        settings = opened.settings(tuned_settings(opened, progress) if tuned else {}, **changes)
        loaded, on_views = list_episode(episode), page.add_views if report else None
        with (
            episode_images(opened, loaded, settings, progress) as images,
            open_chain(opened, backend, batch_size, compile, progress) as chain,
        ):
            result = classify(chain, loaded, images, settings, progress, on_views)
            about = describe(chain, settings)

    if as_json:
        predictions = [p.document(q.name) | {"true_label": q.label} for q, p in result.answers]
        accuracies = {"accuracy": result.accuracy, "plain_accuracy": result.plain_accuracy}
        show_json(about | accuracies | {"predictions": predictions})
    else:
        _show_predictions(result)
        show("\n" + "\n".join(summary(result)))
    if report:
        page.write(report, loaded, result, caveat(opened.manifest))
        if not as_json:
            show(f"Report: {report}")
    show_caveat(opened)


def _show_predictions(result: Result) -> None:
    def marked(answer: str, truth: str | None) -> str:
        return answer if truth in (None, answer) else f"{answer} (wrong)"

    found = result.answers
    columns = {"image": [query.name for query, _ in found]}
    if result.accuracy is not None:
        columns["true label"] = [query.label or "" for query, _ in found]
    if result.settings.views:
        columns["without views"] = [marked(p.plain_label, query.label) for query, p in found]
    heading = "with views" if result.settings.views else "prediction"
    columns[heading] = [marked(p.label, query.label) for query, p in found]
    columns["score"] = [f"{p.scores[p.label]:.2f}" for _, p in found]
    if result.settings.views and result.settings.gate < 1:
        columns["views"] = [str(p.views) for _, p in found]
    show_table(list(columns), zip(*columns.values(), strict=True))
