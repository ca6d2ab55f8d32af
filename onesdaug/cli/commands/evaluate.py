"""`onesdaug eval`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from onesdaug.cli import groups, options, panels
from onesdaug.cli.display import (
    check_output,
    check_report,
    show,
    show_caveat,
    show_json,
    show_page,
    show_warning,
)
from onesdaug.errors import InputError, option
from onesdaug.settings import SCORING

_FOR_CLASSES = ("report", "examples", "threshold", "skip_unreadable", "light_views")
_FOR_EPISODES = (
    *("way", "shot", "queries", "episodes", "grid", "ablations", "gate_curve", "split_gain"),
    *("views_from", "unlabelled", "cache", "ray", "workers", "pool", "adapt", "device", "plot"),
)


def _test(metavar: str, help: str, **bounds: Any) -> object:
    return Option(metavar=metavar, help=help, rich_help_panel="Testing an enrolment", **bounds)


def _flag(name: str, help: str) -> object:
    return Option(name, help=help, rich_help_panel=panels.TABLES)


@groups.settings_options(without=("views", "temperature"))
@groups.grouped_options("training", options.ADAPTATION, panels.ADAPTATION, "adapt_")
@groups.read_options(*groups.DATASETS, "skip_unreadable")
@groups.device_options(*groups.CLUSTER)
def evaluate(
    context: Context,
    dataset: Annotated[Path, Argument(help="A folder per class, or a CSV of filename,label.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    classes: Annotated[
        Path | None, _test("FILE", "Test this enrolment on the whole dataset, with no episodes.")
    ] = None,
    report: Annotated[Path | None, _test("FILE.html", "Write a page of its mistakes.")] = None,
    examples: Annotated[
        Path | None, _test("DATA", "Where its examples are now, for the page.")
    ] = None,
    threshold: Annotated[str | None, _test(options.THRESHOLDS, options.THRESHOLD_HELP)] = None,
    images: options.Images = None,
    per_class: options.PerClass = None,
    way: options.Way = 5,
    shot: options.Shot = 1,
    queries: options.Queries = 15,
    episodes: Annotated[
        int | None,
        Option(
            min=2,
            help="Default: as many as make 15,000 queries; 30 if adapting.",
            rich_help_panel=panels.EPISODES,
        ),
    ] = None,
    views: Annotated[
        list[int] | None,
        Option(
            metavar="N ...", help="A row for each number of views.", rich_help_panel=panels.TABLES
        ),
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
        Literal["generator", "light", "classical", "oracle"],
        Option(
            help="Measure the gain from these views. `light` is the examples in other light, "
            "`classical` a warp with colour jitter, and `oracle` other images of the class.",
            rich_help_panel=panels.EPISODES,
        ),
    ] = "generator",
    unlabelled: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Add rows that use these images.", rich_help_panel=panels.EPISODES
        ),
    ] = None,
    cache: options.Cache = None,
    pool: Annotated[
        Path | None,
        Option(metavar="DIR", help=options.POOL_HELP, rich_help_panel=panels.ADAPTATION),
    ] = None,
    adapt: Annotated[
        list[str] | None,
        Option(
            metavar="METHOD ...",
            help="hallucinate, features or finetune. With --pool alone: the first.",
            rich_help_panel=panels.ADAPTATION,
        ),
    ] = None,
    device: Annotated[
        options.DeviceName,
        Option(help=options.DEVICE_HELP, rich_help_panel=panels.ADAPTATION),
    ] = "auto",
    *,
    run: groups.DeviceOptions,
    training: groups.Changes,
    changes: groups.Changes,
    reader: groups.Reader,
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure accuracy on labelled images: of an enrolment, or of a bundle on random episodes."""
    from onesdaug.bundle import Bundle
    from onesdaug.classifier.feature_cache import cache_folder
    from onesdaug.evaluation.accuracy import evaluate_views
    from onesdaug.evaluation.variants import TableRequest
    from onesdaug.inputs.datasets import load_dataset
    from onesdaug.inputs.sampling import EpisodeShape, list_unlabelled
    from onesdaug.reports import eval_page
    from onesdaug.train.adapt.comparison_job import EPISODES, evaluate_adaptation

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    check_report(report)
    _check_mode(context)
    if classes:
        from onesdaug.classifier import bundle_for, open_classifier
        from onesdaug.classifier.enrolling import stored_regions
        from onesdaug.classifier.feature_cache import user_cache
        from onesdaug.evaluation.per_class import evaluate_classes
        from onesdaug.reports import classes_page
        from onesdaug.reports.mistakes import MistakesReport
        from onesdaug.runtime.shared import SharedChain

        reader = replace(reader, regions=stored_regions(classes))
        data = load_dataset(dataset, images, reader).first(per_class)
        moved = load_dataset(examples) if examples else None
        changes |= {"views": views[0]} if views else {}
        with (
            SharedChain(bundle_for(classes, bundle), run) as chain,
            user_cache(chain.folder) as stored,
        ):
            classifier = open_classifier(
                chain, classes, changes, threshold=threshold, reader=reader, cache=stored
            ).check_ready()
            mistakes = MistakesReport(classifier.enrolment.header, moved)
            tested = evaluate_classes(classifier, data, mistakes.add if report else None)
        if reader.skipped and (warning := reader.skipped.warning()):
            tested.warnings.append(warning)
        if report:
            tested.warnings.extend(mistakes.write(report, tested, classifier.bundle))
        if as_json:
            show_json(tested.document())
        else:
            show_page(
                classes_page.page(tested.figures, tested.about, tested.fit), as_markdown=as_markdown
            )
            if report:
                show(f"Report: {report}")
        for warning in tested.warnings:
            show_warning(warning)
        show_caveat(classifier.bundle)
        return

    opened, shape = Bundle.open(bundle), EpisodeShape(way, shot, queries)
    settings = opened.settings(**changes)
    table = TableRequest(
        views or (), grid, ablations, gate_curve, split_gain, views_from, bool(unlabelled)
    )
    for count in table.views:
        settings.replace(views=count)
    if pool or adapt or training:
        scoring = changes.keys() & set(SCORING) - {"original_weight"}
        other_table = table != TableRequest(table.views) or len(set(table.views) - {0}) > 1
        if other_table or scoring or plot or run.ray or run.workers:
            raise InputError(
                "Adaptation has one table of its own, with one number of --views. Leave out the "
                "other tables' options, those of the head, --gate, --plot, --ray and --workers."
            )
        with cache_folder(opened, cache) as folder:
            document = evaluate_adaptation(
                opened,
                opened.settings(changes, views=max(table.views, default=0)),
                load_dataset(dataset, images, reader).first(per_class),
                shape,
                episodes=episodes or EPISODES,
                pool=pool,
                methods=adapt or ["hallucinate"],
                training=training,
                device=device,
                cache=folder,
                reader=reader,
                run=run,
            )
        page = eval_page.adaptation_page(document)
    else:
        layout = table.layout()
        with cache_folder(opened, cache) as folder:
            found = evaluate_views(
                opened,
                settings,
                load_dataset(dataset, images, reader).first(per_class),
                shape,
                table,
                episodes=episodes,
                unlabelled=list_unlabelled(unlabelled, reader) if unlabelled else (),
                cache=folder,
                run=run,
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


def _check_mode(context: Context) -> None:
    """Refuse an option of episodes with --classes, and one of --classes without it."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    if "classes" not in given:
        if odd := [name for name in given if name in _FOR_CLASSES]:
            raise InputError(f"{option(odd[0])} is for testing an enrolment. Add --classes FILE.")
    elif odd := [name for name in given if name in _FOR_EPISODES or name.startswith("adapt_")]:
        raise InputError(
            f"{option(odd[0])} is for episodes, and --classes tests one enrolment on the whole "
            "dataset. Leave one of them out."
        )
    elif len(context.params["views"] or ()) > 1:
        raise InputError("--classes takes one number of --views. Run it once for each.")
