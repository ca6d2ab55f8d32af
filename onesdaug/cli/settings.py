"""Turning the definitions in `onesdaug/settings.py` into options of the commands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any

from typer import Option

from onesdaug.cli import panels
from onesdaug.settings import DEFINITIONS, OF_GENERATOR

Changes = dict[str, Any]
"""The settings that were given."""
_Command = Callable[..., None]

_OPTIONS = {name: (one.kind, one.help) for name, one in DEFINITIONS.items()}


def settings_options(
    *names: str, without: Collection[str] = (), default: str = "the recipe's"
) -> Callable[[_Command], _Command]:
    """Return a decorator that adds an option for each named setting, or else for all of them.

    The command receives those that were given in its `changes` argument.
    """
    chosen = {name: _OPTIONS[name] for name in names or _OPTIONS if name not in without}

    def panel(name: str) -> str:
        return f"{panels.VIEWS if name in OF_GENERATOR else panels.HEAD} (default: {default})"

    return grouped_options("changes", chosen, panel)


def grouped_options(
    argument: str,
    options: Mapping[str, tuple[Any, str]],
    panel: str | Callable[[str], str],
    prefix: str = "",
) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `options` to a command, in the panel of its help that is given.

    The command receives those that were given as one dictionary, in its parameter `argument`.
    """

    def parameter(name: str) -> inspect.Parameter:
        kind, help = options[name]
        option = Option(help=help, rich_help_panel=panel if isinstance(panel, str) else panel(name))
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(
            prefix + name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(*arguments: object, **named: object) -> None:
            given = {name: named.pop(prefix + name, None) for name in options}
            named[argument] = {name: value for name, value in given.items() if value is not None}
            command(*arguments, **named)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [*(p for p in own.values() if p.name != argument), *map(parameter, options)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate
