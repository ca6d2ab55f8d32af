"""`onesdaug eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onesdaug.cli import adapt_options, options
from onesdaug.cli.display import progress_display, show_json
from onesdaug.cli.pages import check_output, show_page
from onesdaug.cli.running import open_chain, open_workers, show_caveat
from onesdaug.cli.settings import Changes, grouped_options, settings_options
from onesdaug.errors import InputError

_TABLES = "Tables"


def _flag(name: str, help: str) -> object:
    return Option(name, help=help, rich_help_panel=_TABLES)


@settings_options(without=("views", "temperature"))
@grouped_options("training", adapt_options.OPTIONS, adapt_options.PANEL, "adapt_")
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
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Accuracy with and without views, on the same episodes of your labelled images."""
    from onesdaug.bench.accuracy import variants
    from onesdaug.bench.accuracy.cache import open_cache
    from onesdaug.bench.accuracy.evaluation import Study
    from onesdaug.bench.accuracy.evaluation import evaluate as run_study
    from onesdaug.bundle import Bundle
    from onesdaug.cli.eval_page import Layout, page
    from onesdaug.runtime.datasets import load_dataset
    from onesdaug.runtime.sampling import Shape

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    opened = Bundle.open(bundle)
    settings = opened.settings(**changes)
    for count in views or ():
        settings.replace(views=count)
    if pool or adapt or training:
        from onesdaug.cli import eval_adapted

        tables = grid or ablations or gate_curve or split_gain or views_from != "generator"
        scoring = changes.keys() & {"gate", "head", "metric"}
        if tables or scoring or plot or ray or workers or len(set(views or ()) - {0}) > 1:
            raise InputError(
                "Adaptation has one table of its own, with one number of --views. Leave out the "
                "other tables' options, --gate, --head, --metric, --plot, --ray and --workers."
            )
        with progress_display() as progress:
            compared = eval_adapted.compare(
                opened,
                opened.settings(changes, views=max(views or [0])),
                load_dataset(dataset, images).first(per_class),
                Shape(way, shot, queries),
                episodes=episodes or eval_adapted.EPISODES,
                pool=pool,
                methods=adapt or ["hallucinate"],
                training=training,
                device=device,
                cache=cache or opened.cache,
                open_chain=lambda: open_chain(opened, backend, batch_size, compile, progress),
                progress=progress,
            )
        if as_json:
            show_json(compared)
        else:
            show_page(eval_adapted.page(compared), as_markdown=as_markdown)
        show_caveat(opened)
        return
    generates = opened.manifest.recipe.generates
    asked: dict[Layout, bool] = {"grid": grid, "ablations": ablations, "gate": gate_curve}
    layouts = [name for name, wanted in asked.items() if wanted]
    layout: Layout = layouts[0] if layouts else "views"
    counts = set(views or [1 if ablations else settings.views or 1]) - {0}
    if len(layouts) > 1 or (layout in ("ablations", "gate") and len(counts) != 1):
        raise InputError(
            "--ablations and --gate-curve take one number of views above 0, and go with neither "
            "each other nor --grid. Run them apart: they share the cache."
        )
    if ablations and views_from != "generator":
        raise InputError("--ablations has rows for the other views. Leave out --views-from.")
    if ablations:
        rows = variants.ablations(settings, min(counts), generates=generates)
    elif gate_curve:
        rows = variants.by_gate(settings, min(counts), views_from)
    else:
        usual = max(settings.views, int(split_gain or views_from != "generator"))
        chosen = views or ([1, 2, 3] if grid else [usual])
        rows = variants.by_views(settings, chosen, views_from, grid=grid)
    study = Study(
        load_dataset(dataset, images).first(per_class),
        Shape(way, shot, queries),
        rows,
        episodes,
        views_from if split_gain else None,
    )
    if not generates and any(row.views and row.origin == "generator" for row in study.scored):
        raise InputError(
            f"The bundle at {bundle} has no generator, so it cannot make views. Add --views-from "
            "classical or oracle, or export without `--generator none`."
        )
    with (
        progress_display() as progress,
        open_workers(opened, backend, batch_size, compile, ray, workers, progress) as running,
        open_cache(cache or opened.cache) as stored,
    ):
        if ablations and not generates:
            progress.note("This bundle has no generator, so the rows that need one are left out.")
        found = run_study(study, running, stored, progress)

    if as_json:
        show_json(found.model_dump())
    else:
        show_page(page(found, layout), as_markdown=as_markdown)
    if plot:
        from onesdaug.cli.plots import draw_accuracy, save

        save(draw_accuracy(found, layout), plot)
    show_caveat(opened)
