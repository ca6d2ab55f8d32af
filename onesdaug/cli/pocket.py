"""`onesdaug pocket`: reproducing the miniature model and its figures."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from onesdaug.cli import options
from onesdaug.cli.display import (
    progress_display,
    quieten_model_libraries,
    show,
    show_json,
    show_warning,
)
from onesdaug.errors import require

app = Typer(no_args_is_help=True, help="Reproduce the built-in pocket model and its accuracy.")
_Data = Annotated[Path, Argument(help="The folder of Fashion-MNIST's four .gz files.")]


@app.command()
def train(
    data: _Data,
    out: Annotated[Path, Option(metavar="DIR", help="Where the models and their recipe go.")],
    effort: Annotated[float, Option(min=0, help="Scales the number of training steps.")] = 1.0,
) -> None:
    """Train the pocket model. A rerun keeps the networks that had finished."""
    from onesdaug.train import fashion

    require("export", "Training")
    images, labels = fashion.load(data, "train")
    with progress_display() as progress:
        quieten_model_libraries()
        from onesdaug.train.pocket import train_pocket

        recipe = train_pocket(images, labels, out, effort, progress)
    show(f"Export it with: onesdaug export --target cpu --recipe {recipe}")


@app.command()
def score(
    data: _Data,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    backend: options.Backend = None,
    split: Annotated[
        Literal["test", "validation"], Option(help="Choose settings on `validation` only.")
    ] = "test",
    per_class: Annotated[
        int, Option(min=2, max=1000, help="Use the first N images of each class.")
    ] = 400,
    views: options.Views = None,
    noise: options.Noise = None,
    guidance: options.Guidance = None,
    adapter_scale: options.AdapterScale = None,
    shape_tweak: options.ShapeTweak = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
) -> None:
    """5-way 1-shot accuracy on the five classes that the pocket's encoder has never seen."""
    import numpy as np

    from onesdaug.bench.accuracy import one_shot_gain
    from onesdaug.bundle import Bundle
    from onesdaug.cli.report import caveat
    from onesdaug.runtime.chain import Chain
    from onesdaug.train import fashion

    opened = Bundle.open(bundle)
    settings = opened.settings(
        views=views,
        noise=noise,
        guidance=guidance,
        adapter_scale=adapter_scale,
        shape_tweak=shape_tweak,
        seed=seed,
    )
    images, labels = fashion.load_unseen(data, split, per_class)
    with progress_display() as progress, Chain(opened, backend, progress=progress) as chain:
        features = []
        for embedding in chain.embed(images, settings):
            features.append(embedding.features)
            progress.update("augmenting", len(features), len(images))
        progress.update("resampling")
        found = one_shot_gain(np.stack(features), labels, settings)
    if as_json:
        show_json(asdict(found) | {"split": split, "settings": settings.model_dump()})
    else:
        low, high = found.gain_interval
        show(f"{found.images} {split} images: {found.plain_accuracy:.1f}% without views.")
        if settings.views:
            show(
                f"With views: {found.accuracy:.1f}%, a gain of {found.gain:+.1f} points "
                f"(95% interval {low:+.1f} to {high:+.1f})."
            )
    if warning := caveat(opened.manifest):
        show_warning(warning)
