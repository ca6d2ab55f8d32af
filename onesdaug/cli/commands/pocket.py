"""`onesdaug pocket`: reproducing the miniature model and its figures."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from onesdaug.cli.display import show
from onesdaug.cli.panels import PanelledCommand
from onesdaug.errors import require
from onesdaug.models.torch_setup import start_torch

app = Typer(no_args_is_help=True, help="Reproduce the built-in pocket model and its accuracy.")
_Data = Annotated[Path, Argument(help="The folder of Fashion-MNIST's four .gz files.")]


@app.command(cls=PanelledCommand)
def train(
    data: _Data,
    out: Annotated[Path, Option(metavar="DIR", help="Where the models and their recipe go.")],
    effort: Annotated[float, Option(min=0, help="Scales the number of training steps.")] = 1.0,
) -> None:
    """Train the pocket model. A rerun keeps the networks that had finished."""
    from onesdaug.train import fashion

    require("export", "Training")
    images, labels = fashion.load(data, "train")
    start_torch()
    from onesdaug.train.pocket import train_pocket

    recipe = train_pocket(images, labels, out, effort)
    show(f"Export it with: onesdaug export --target cpu --recipe {recipe}")


@app.command(cls=PanelledCommand)
def images(
    data: _Data,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    split: Annotated[
        Literal["test", "validation", "train"],
        Option(help="Choose settings on `validation`. `train` has the seen classes, as a pool."),
    ] = "test",
) -> None:
    """Write the five classes that the pocket's encoder has never seen, for `onesdaug eval`."""
    from onesdaug.train import fashion

    show(f"Wrote {fashion.write_classes(data, split, out):,} images to {out}.")
