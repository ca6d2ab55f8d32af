"""`onesdaug eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onesdaug.cli import adapt_options, options
from onesdaug.cli.display import (
    check_output,
    progress_display,
    show_caveat,
    show_json,
    show_page,
)
from onesdaug.cli.read_options import DATASETS, read_options
from onesdaug.cli.settings import Changes, grouped_options, settings_options
from onesdaug.errors import InputError
from onesdaug.inputs.options import ReadOptions

_TABLES = "Tables"


def _flag(name: str, help: str) -> object:
    return Option(name, help=help, rich_help_panel=_TABLES)


@settings_options(without=("views", "temperature"))
@grouped_options("training", adapt_options.OPTIONS, adapt_options.PANEL, "adapt_")
@read_options(*DATASETS)
def evaluate(
    dataset: Annotated[Path, Argument(help="A folder per class, or a CSV of filename,label.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    images: options.Images = None,
    per_class: options.PerClass = None,
    way: options.Way = 5,
    shot: options.Shot = 1,
    queries: options.Queries = 15,
    episodes: Annotated[
        int | None, Option(min=2, help="Default: as many as make 15,000 queries; 30 if adapting.")
    ] = None,
    views: Annotated[
        list[int] | None,
        Option(metavar="N ...", help="A row for each number of views.", rich_help_panel=_TABLES),
    ] = None,
    grid: Annotated[bool, _flag("--grid", "Support views against query views.")] = False,
    ablations: Annotated[
        bool, _flag("--ablations", "One change at a time, and the classical and oracle rows.")
    ] = False,
    gate_curve: Annotated[
        bool, _flag("--gate-curve", "Accuracy against the share of queries that get views.")
    ] = False,
    split_gain: Annotated[
        bool, _flag("--split-gain", "Split the gain into accuracy gap and diversity.")
    ] = False,
    views_from: Annotated[
        Literal["generator", "classical", "oracle"],
        _flag("--views-from", "Or a warp with colour jitter, or other real images of the class."),
    ] = "generator",
    cache: options.Cache = None,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    pool: adapt_options.Pool = None,
    adapt: Annotated[
        list[str] | None,
        Option(
            metavar="METHOD ...",
            help="hallucinate, features or finetune. With --pool alone: the first.",
            rich_help_panel=adapt_options.PANEL,
        ),
    ] = None,
    device: adapt_options.Device = "auto",
    *,
    training: Changes,
    changes: Changes,
    reading: Changes,
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Accuracy with and without views, on the same episodes of your labelled images."""
    from onesdaug.bundle import Bundle
    from onesdaug.evaluation.variants import TableRequest
    from onesdaug.inputs.datasets import load_dataset
    from onesdaug.inputs.sampling import EpisodeShape
    from onesdaug.reports import eval_page
    from onesdaug.workflows.evaluate import evaluate_views
    from onesdaug.workflows.evaluate_adaptation import EPISODES, evaluate_adaptation
    from onesdaug.workflows.running import RunOptions

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    opened, shape = Bundle.open(bundle), EpisodeShape(way, shot, queries)
    run, settings = (
        RunOptions(backend, batch_size, compile, ray, workers),
        opened.settings(**changes),
    )
    how = ReadOptions(**reading)
    table = TableRequest(views or (), grid, ablations, gate_curve, split_gain, views_from)
    for count in table.views:
        settings.replace(views=count)
    if pool or adapt or training:
        scoring = changes.keys() & {"gate", "head", "metric"}
        other_table = table != TableRequest(table.views) or len(set(table.views) - {0}) > 1
        if other_table or scoring or plot or ray or workers:
            raise InputError(
                "Adaptation has one table of its own, with one number of --views. Leave out the "
                "other tables' options, --gate, --head, --metric, --plot, --ray and --workers."
            )
        with progress_display() as progress:
            document = evaluate_adaptation(
                opened,
                opened.settings(changes, views=max(table.views, default=0)),
                load_dataset(dataset, images, how, progress).first(per_class),
                shape,
                episodes=episodes or EPISODES,
                pool=pool,
                methods=adapt or ["hallucinate"],
                training=training,
                device=device,
                cache=cache or opened.cache,
                how=how,
                run=run,
                progress=progress,
            )
        page = eval_page.adaptation_page(document)
    else:
        layout = table.layout()
        with progress_display() as progress:
            found = evaluate_views(
                opened,
                settings,
                load_dataset(dataset, images, how, progress).first(per_class),
                shape,
                table,
                episodes=episodes,
                cache=cache or opened.cache,
                run=run,
                progress=progress,
            )
        document, page = found.model_dump(), eval_page.page(found, layout)

    if as_json:
        show_json(document)
    else:
        show_page(page, as_markdown=as_markdown)
    if plot:
        from onesdaug.reports.plots import draw_accuracy, save

        save(draw_accuracy(found, layout), plot)
    show_caveat(opened)
