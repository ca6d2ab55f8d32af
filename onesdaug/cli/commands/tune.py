"""`onesdaug tune`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import check_output, show, show_caveat, show_json, show_page
from onesdaug.errors import InputError
from onesdaug.files import is_writable
from onesdaug.installation import install_command


def _tried(help: str) -> object:
    return Option(metavar="X ...", help=help, rich_help_panel="Values to try")


@groups.settings_options("sampler", "head", "names", "metric", "seed")
@groups.read_options(*groups.DATASETS)
@groups.device_options(*groups.LOCAL)
def tune(
    dataset: Annotated[Path, Argument(help="Labelled validation images: a folder or a CSV.")],
    budget_ms: Annotated[float, Option(min=0, max=1e9, help="The most for a query, on average.")],
    bundles: Annotated[
        list[Path] | None,
        Option("--bundle", envvar="ONESDAUG_BUNDLE", metavar="DIR ...", help="One or several."),
    ] = None,
    images: options.Images = None,
    per_class: options.PerClass = None,
    way: options.Way = 5,
    shot: options.Shot = 1,
    noise: Annotated[list[float] | None, _tried("Default: 0.5 0.7 1, and the recipe's.")] = None,
    steps: Annotated[list[int] | None, _tried("Default: 2 4, and the recipe's.")] = None,
    guidance: Annotated[list[float] | None, _tried("Default: 1, and the recipe's.")] = None,
    views: Annotated[list[int] | None, _tried("Default: 1 2, and the recipe's.")] = None,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
    cache: options.Cache = None,
    save: Annotated[bool, Option(help="Save the recommendation, for `infer` to use.")] = True,
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the most accurate settings within a time budget, on your images and your hardware."""
    from onesdaug.bundle import Bundle, tuned
    from onesdaug.classifier.feature_cache import FeatureCache, cache_folder
    from onesdaug.evaluation import tuning
    from onesdaug.inputs.datasets import load_dataset
    from onesdaug.inputs.sampling import EpisodeShape
    from onesdaug.reports import tune_page
    from onesdaug.runtime.chain import Chain

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    if not budget_ms > 0:
        raise InputError(f"--budget-ms must be above 0 (got {budget_ms}).")
    opened = {str(folder): Bundle.open(folder) for folder in bundles or [options.DEFAULT_BUNDLE]}
    if save and (fixed := [name for name, one in opened.items() if not is_writable(one.folder)]):
        raise InputError(
            f"{fixed[0]} is read-only, so the recommendation could not be saved there. Add "
            "--no-save, or tune a copy."
        )
    seed = next(iter(opened.values())).settings(**changes).seed  # All get the same episodes.
    bases = [(one, one.settings(changes, seed=seed)) for one in opened.values()]
    grid = tuning.SearchGrid(noise or (), steps or (), guidance or (), views or ())
    with ExitStack() as stack:
        folders = {
            one.folder: stack.enter_context(cache_folder(one, cache)) for one in opened.values()
        }
        data = load_dataset(dataset, images, reader).first(per_class)

        @contextmanager
        def running(bundle: Bundle) -> Iterator[tuple[Chain, FeatureCache]]:
            with (
                run.open(bundle) as chain,
                FeatureCache(folders[bundle.folder]) as stored,
            ):
                yield chain, stored

        try:
            found = tuning.tune(bases, data, EpisodeShape(way, shot), budget_ms, grid, running)
        except tuning.NothingFitsError as error:
            if len(opened) > 1 and as_json:
                show_json({"encoders": [one.model_dump() for one in error.encoders]})
            elif len(opened) > 1:
                page = tune_page.encoders_page(error.encoders, budget_ms)
                show_page(page, as_markdown=as_markdown)
            raise

    winner = opened[found.recommended.bundle]
    saved = winner.folder / tuned.FILE if save else None
    if as_json:
        show_json(found.model_dump() | {"saved": saved and str(saved)})
    else:
        show_page(tune_page.page(found, several=len(opened) > 1), as_markdown=as_markdown)
    if saved:
        tuning.save_recommendation(found, winner)
        plot = plot or (saved.with_suffix(".png") if find_spec("matplotlib") else None)
    if plot:
        from onesdaug.reports import plots

        plots.save(plots.draw_tuning(found), plot)
    if not as_json:
        if saved:
            show(f"Saved in {saved}. `onesdaug infer --bundle {winner.folder}` now uses it.")
        show(f"Plot: {plot}" if plot else f"For a plot, add --plot FILE: {install_command('plot')}")
    show_caveat(winner)
