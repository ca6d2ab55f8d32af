"""`onesdaug adapt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import adapt_options, options
from onesdaug.cli.display import (
    progress_display,
    show,
    show_caveat,
    show_json,
    show_warning,
)
from onesdaug.cli.read_options import DATASETS, read_options
from onesdaug.cli.settings import Changes, grouped_options, settings_options
from onesdaug.inputs.options import ReadOptions


@settings_options("views", "noise", "guidance", "original_weight", default="no views")
@grouped_options("training", adapt_options.OPTIONS, "Training (default: as published)")
@read_options(*DATASETS)
def adapt(
    episode: Annotated[Path, Argument(help="An episode file, a folder per class, or a CSV.")],
    out: Annotated[Path, Option(metavar="DIR", help="The new bundle's folder.")],
    pool: adapt_options.Pool = None,
    encoder: Annotated[
        str | None, Option(metavar="SPEC", help="As for export. Default: that of --bundle.")
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    target: Annotated[
        options.Target | None, Option(help="Default: that of --bundle if it is used, else cpu.")
    ] = None,
    method: Annotated[
        adapt_options.Method, Option(help="The last two are for comparison.")
    ] = "hallucinate",
    keep_pool: Annotated[
        bool, Option("--keep-pool", help="Also train a head for the pool's own classes.")
    ] = False,
    device: adapt_options.Device = "auto",
    seed: Annotated[int, Option(help="Seeds the head, the batches and the views.")] = 0,
    backend: options.Backend = None,
    tensorrt: options.TensorRT = "auto",
    *,
    training: Changes,
    changes: Changes,
    reading: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune an encoder for one set of classes, and export it with its head."""
    from onesdaug.bundle.workspace import REPORT
    from onesdaug.train.adapt.plan import make_plan
    from onesdaug.workflows.adapt import adapt_and_export

    plan = make_plan(method=method, keep_pool=keep_pool, seed=seed, **training)
    with progress_display() as progress:
        found = adapt_and_export(
            episode,
            out,
            plan,
            pool=pool,
            encoder=encoder,
            bundle_folder=bundle,
            changes=changes,
            how=ReadOptions(**reading),
            target=target,
            device=device,
            backend=backend,
            tensorrt=tensorrt,
            progress=progress,
        )
    if as_json:
        show_json(found.document())
    else:
        show("\n".join([*found.summary(), f"Report: {out / REPORT}"]))
        show(f"The {found.target} bundle is in {out}. Run it with: onesdaug classify {out} PATH")
    show_warning(found.verdict.warning(plan))
    if found.source:
        show_caveat(found.source)
