"""The `onesdaug` command. Subcommands import the library when they run, so help is quick."""

from __future__ import annotations

import errno
import os
import sys
from typing import Annotated

import typer

from onesdaug import __version__
from onesdaug.cli import bench, demo, evaluate, export, infer, pocket, train, tune
from onesdaug.cli.display import show_error
from onesdaug.cli.options import SpacedLists
from onesdaug.errors import InputError, OnesdaugError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command(cls=SpacedLists)(export.export)
app.command()(export.build)
app.command()(infer.infer)
app.command(cls=SpacedLists)(bench.bench)
app.command("eval", cls=SpacedLists)(evaluate.evaluate)
app.command(cls=SpacedLists)(tune.tune)
app.command()(train.train)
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


def _explain(error: Exception) -> str:
    if isinstance(error, OnesdaugError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or lower --batch-size or --size."
    if isinstance(error, OSError) and error.errno is not None:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return f"{error}. {'Free some space' if full else 'Check that path'}, then run it again."
    return (
        f"Unexpected {type(error).__name__}: {error}\nRun it again with ONESDAUG_DEBUG=1 for a "
        "traceback, and report that as a bug."
    )


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="onesdaug")
    except Exception as error:
        if os.environ.get("ONESDAUG_DEBUG"):
            raise
        show_error(_explain(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
