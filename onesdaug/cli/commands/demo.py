"""`onesdaug demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from onesdaug.cli import options
from onesdaug.cli.commands.infer import infer
from onesdaug.cli.display import show
from onesdaug.errors import require


def demo(
    out: Annotated[
        Path, Option(metavar="DIR", help="Where the episode, bundle and report go.")
    ] = Path("onesdaug-demo"),
    seed: Annotated[int, Option(min=0, help="Draws the episode and its views.")] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Classify a few Fashion-MNIST images with the built-in model, offline on the CPU."""
    from onesdaug.bundle.pocket import unpack_pocket_bundle
    from onesdaug.inputs.samples import write_episode

    require("cpu", "The demo")
    episode = write_episode(out, seed)
    unpack_pocket_bundle(out / "bundle")
    infer(episode, out / "bundle", report=out / "report.html", seed=seed, as_json=as_json)
    if not as_json:
        show(
            "One episode can go either way: --seed draws another, and docs/results.md has the "
            "mean gain over thousands."
        )
