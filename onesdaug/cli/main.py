"""The `onesdaug` command. Subcommands import the library when they run, so help is quick."""

from __future__ import annotations

import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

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
    pack,
    pocket,
    serve,
    teach,
    train,
    tune,
    watch,
)
from onesdaug.cli.display import show_error, showing_messages
from onesdaug.cli.panels import PanelledCommand, SpacedLists
from onesdaug.errors import InputError, explain, without_secrets

_GROUPS: dict[str, dict[str, Any]] = {
    "Get started": {"demo": demo.demo, "export": export.export, "doctor": doctor.doctor},
    "Classify your images": {
        "teach": teach.teach,
        "enroll": enroll.enroll,
        "classify": classify.classify,
        "eval": evaluate.evaluate,
        "infer": infer.infer,
    },
    "Deploy": {
        "watch": watch.watch,
        "serve": serve.serve,
        "pack": pack.pack,
        "build": export.build,
    },
    "Make it faster": {"bench": bench.bench, "tune": tune.tune, "distill": distill.distill},
    "Train and research": {"adapt": adapt.adapt, "train": train.train, "augment": augment.augment},
}
"""The commands, by the panel of `--help` that lists them."""
_WITH_SPACED_LISTS = ("export", "bench", "eval", "tune")


@contextmanager
def _hiding_secrets() -> Iterator[None]:
    """Take credentials out of Typer's usage errors, which repeat the argument that they refuse."""
    try:
        yield
    except Exception as error:  # Its class is Click's or Typer's own, by the version of Typer.
        if hasattr(error, "format_message"):
            message = without_secrets(error.format_message())
            vars(error)["format_message"] = lambda: message
        raise


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _hiding_secrets():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _hiding_secrets():
            return super().invoke(ctx)


app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False)
for _panel, _commands in _GROUPS.items():
    for _name, _command in _commands.items():
        _kind = SpacedLists if _name in _WITH_SPACED_LISTS else PanelledCommand
        app.command(_name, cls=_kind, rich_help_panel=_panel)(_command)
app.add_typer(pocket.app, name="pocket", rich_help_panel="Train and research")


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
    """Classify images from a few labelled examples of each class.

    Export a model once, enrol your examples, and then classify, serve or pack them.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. An error is explained, with status 2 for bad input and otherwise 1."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_messages():
            app(arguments, prog_name="onesdaug")
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            sys.exit(130)  # A compiled library that is interrupted as it loads raises ImportError.
        if os.environ.get("ONESDAUG_DEBUG"):
            sys.exit(without_secrets(traceback.format_exc()))
        show_error(explain(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
