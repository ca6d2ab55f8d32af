"""`onesdaug adapt`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, show_json, show_warning


@groups.settings_options("views", "noise", "guidance", "original_weight", default="no views")
@groups.grouped_options("training", options.ADAPTATION, "Training")
@groups.read_options(*groups.DATASETS)
@groups.device_options("backend")
def adapt(
    episode: Annotated[Path, Argument(help="An episode file, a folder per class, or a CSV.")],
    out: Annotated[Path, Option(metavar="DIR", help="The new bundle's folder.")],
    pool: options.Pool = None,
    encoder: Annotated[
        str | None, Option(metavar="SPEC", help="As for export. Default: that of --bundle.")
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    target: Annotated[
        options.Target | None, Option(help="Default: that of --bundle if it is used, else cpu.")
    ] = None,
    method: Annotated[
        options.AdaptMethod, Option(help="The last two are for comparison.")
    ] = "hallucinate",
    keep_pool: Annotated[
        bool, Option("--keep-pool", help="Also train a head for the pool's own classes.")
    ] = False,
    device: options.Device = "auto",
    seed: Annotated[int, Option(help="Seeds the head, the batches and the views.")] = 0,
    tensorrt: options.TensorRT = "auto",
    *,
    run: groups.DeviceOptions,
    training: groups.Changes,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune an encoder for one set of classes, and export it with its head."""
    from onesdaug.bundle.workspace import REPORT
    from onesdaug.train.adapt.job import adapt_and_export
    from onesdaug.train.adapt.plan import make_plan

    plan = make_plan(method=method, keep_pool=keep_pool, seed=seed, **training)
    found = adapt_and_export(
        episode,
        out,
        plan,
        pool=pool,
        encoder=encoder,
        bundle_folder=bundle,
        changes=changes,
        reader=reader,
        target=target,
        device=device,
        run=run,
        tensorrt=tensorrt,
    )
    if as_json:
        show_json(found.document())
    else:
        show("\n".join([*found.summary(), f"Report: {out / REPORT}"]))
        show(f"The {found.target} bundle is in {out}. Run it with: onesdaug classify {out} PATH")
    show_warning(found.verdict.warning(plan))
    if found.source:
        show_caveat(found.source)
