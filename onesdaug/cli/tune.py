"""`onesdaug tune`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json
from onesdaug.cli.pages import Table, check_output, show_page
from onesdaug.cli.running import show_caveat
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.errors import InputError, install_command

if TYPE_CHECKING:
    from onesdaug.bench.tuning import Candidate, Tuning


def _tried(help: str) -> object:
    return Option(metavar="X ...", help=help, rich_help_panel="Values to try")


@settings_options("sampler", "head", "metric", "seed")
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
    changes: Changes,
    cache: options.Cache = None,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    save: Annotated[bool, Option(help="Save the recommendation, for `infer` to use.")] = True,
    plot: options.Plot = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the most accurate settings within a time budget, on your images and your hardware."""
    from onesdaug.bench import tuning
    from onesdaug.bench.accuracy.cache import FeatureCache, open_cache
    from onesdaug.bundle import Bundle
    from onesdaug.runtime import tuned
    from onesdaug.runtime.chain import Chain
    from onesdaug.runtime.datasets import load_dataset
    from onesdaug.runtime.sampling import Shape

    check_output(plot, as_json=as_json, as_markdown=as_markdown)
    if not budget_ms > 0:
        raise InputError(f"--budget-ms must be above 0 (got {budget_ms}).")
    opened = {str(folder): Bundle.open(folder) for folder in bundles or [options.DEFAULT_BUNDLE]}
    seed = next(iter(opened.values())).settings(**changes).seed  # All get the same episodes.
    bases = [(one, one.settings(changes, seed=seed)) for one in opened.values()]
    data = load_dataset(dataset, images).first(per_class)
    grid = tuning.Grid(noise or (), steps or (), guidance or (), views or ())
    with progress_display() as progress:

        @contextmanager
        def running(bundle: Bundle) -> Iterator[tuple[Chain, FeatureCache]]:
            with (
                Chain(bundle, backend, batch_size, progress, compile=compile) as chain,
                open_cache(cache or bundle.cache) as stored,
            ):
                yield chain, stored

        found = tuning.tune(bases, data, Shape(way, shot), budget_ms, grid, running, progress)

    winner = opened[found.recommended.bundle]
    saved = winner.folder / tuned.FILE if save else None
    if as_json:
        show_json(found.model_dump() | {"saved": saved and str(saved)})
    else:
        show_page(_page(found, len(opened) > 1), as_markdown=as_markdown)
    if saved:
        origin = found.model_dump(include={"dataset", "device", "budget_ms"})
        settings = found.recommended.settings
        tuned.save_tuned(
            winner, tuned.Tuned(models=tuned.models_key(winner), settings=settings, **origin)
        )
        plot = plot or (saved.with_suffix(".png") if find_spec("matplotlib") else None)
    if plot:
        from onesdaug.cli import plots

        plots.save(plots.draw_tuning(found), plot)
    if not as_json:
        if saved:
            show(f"Saved in {saved}. `onesdaug infer --bundle {winner.folder}` now uses it.")
        show(f"Plot: {plot}" if plot else f"For a plot, add --plot FILE: {install_command('plot')}")
    show_caveat(winner)


def _page(found: Tuning, several: bool) -> Iterator[str | Table]:
    from onesdaug.bench.tuning import frontier

    def table(rows: list[tuple[str, Candidate]]) -> Table:
        return Table(
            ["", "ms a query", "accuracy", "augmented", "drift", "settings"],
            [[name, *figures(one), flags(one)] for name, one in rows],
        )

    def figures(one: Candidate) -> list[str]:
        drift = "" if one.drift is None else f"{one.drift:.3f}"
        return [f"{one.ms:.3g}", f"{one.accuracy:.2f}", f"{one.augmented:.0f}%", drift]

    def flags(one: Candidate) -> str:
        names = ["views", "noise", "steps", "guidance", "original_weight", "gate"]
        shown = names if one.settings.views else names[:1]
        words = [f"--{name.replace('_', '-')} {getattr(one.settings, name):g}" for name in shown]
        return " ".join([f"--bundle {one.bundle}"] * several + words)

    yield (
        f"{len(found.searched)} settings on {found.search_images} images of {found.dataset}, timed "
        f"on {found.device}. The best at each cost, with figures that the search has flattered:"
    )
    over = f"over {found.budget_ms:g} ms"
    yield table([(over * (one.ms > found.budget_ms), one) for one in frontier(found.searched)])
    yield f"On {found.held_out_images} images that the search did not see:"
    yield table([("plain", found.plain), ("default", found.default), ("best", found.best)])
    gain = f"{found.gain:+.2f} ± {found.gain_ci95:.2f} points"
    if found.helps:
        yield (
            f"The best gains {gain} on no views, and {found.gain_on_default:+.2f} ± "
            f"{found.gain_on_default_ci95:.2f} on the default. The 95% intervals cover the choice "
            "of images."
        )
    else:
        yield (
            f"Augmentation does not measurably help on this data ({gain}), so none is recommended. "
            "More images narrow that 95% interval, and a larger budget allows more."
        )
