"""The `onesdaug` command. Subcommands import the library when they run, so help is quick."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated

import typer

from onesdaug import __version__
from onesdaug.cli.commands import (
    adapt,
    augment,
    bench,
    classify,
    demo,
    distill,
    doctor,
    enroll,
    evaluate,
    export,
    infer,
    pocket,
    serve,
    train,
    tune,
)
from onesdaug.cli.display import show_error, showing_warnings
from onesdaug.cli.options import SpacedLists
from onesdaug.errors import InputError, explain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command(cls=SpacedLists)(export.export)
app.command()(export.build)
app.command()(doctor.doctor)
app.command()(infer.infer)
app.command()(enroll.enroll)
app.command()(classify.classify)
app.command()(serve.serve)
app.command()(augment.augment)
app.command(cls=SpacedLists)(bench.bench)
app.command("eval", cls=SpacedLists)(evaluate.evaluate)
app.command(cls=SpacedLists)(tune.tune)
app.command()(train.train)
app.command()(adapt.adapt)
app.command()(distill.distill)
app.add_typer(pocket.app, name="pocket")


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Few-shot image classification with generated views, on TensorRT, ONNX Runtime or torch."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. An error is explained, with status 2 for bad input and otherwise 1."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_warnings():
            app(arguments, prog_name="onesdaug")
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            sys.exit(130)  # A compiled library that is interrupted as it loads raises ImportError.
        if os.environ.get("ONESDAUG_DEBUG"):
            raise
        show_error(explain(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
