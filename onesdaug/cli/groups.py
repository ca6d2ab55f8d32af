"""Options that reach a command as one object: its settings, its reader and its device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from onesdaug.cli import options, panels
from onesdaug.settings import DEFINITIONS, HEADS, OF_GENERATOR

if TYPE_CHECKING:
    from onesdaug.inputs.reader import Reader as Reader
    from onesdaug.runtime.shared import DeviceOptions as DeviceOptions
else:  # They import NumPy, which would slow `--help`.
    Reader = DeviceOptions = Any

Changes = dict[str, Any]
"""The settings that were given."""
_Command = Callable[..., None]
_Decorator = Callable[[_Command], _Command]
_Specs = Mapping[str, Any]
"""By name, each option's annotation, or its type and its help."""


def _flag(name: str, help: str) -> object:
    """Return the annotation of a reading option that takes no value and has no `--no-` form."""
    spelt = f"--{name.replace('_', '-')}"
    return Annotated[bool | None, Option(spelt, help=help, rich_help_panel=panels.READING)]


_METAVARS = {int: "N", float: "X", str: "TEXT", list[str]: "PATTERN"}
SETTINGS = {
    name: (Literal[tuple(HEADS)] if name == "head" else one.kind, one.help)
    for name, one in DEFINITIONS.items()
}
_READING = {
    "bit_depth": (int, "How many bits of a 16- or 32-bit image's pixels the camera fills."),
    "include": (list[str], "Read only what matches this pattern, such as '*.jpg'. Repeatable."),
    "exclude": (list[str], "Leave out files and folders that match this pattern. Repeatable."),
    "label_from": (
        Literal["folder", "top", "path"],
        "Name each class by the folder that holds its images, by the top one, or by the path.",
    ),
    "label_column": (str, "The list's column of labels, by name or number."),
    "file_column": (str, "The list's column of file names, by name or number."),
    "exact_labels": _flag("exact_labels", "Take every label as a class, just as it is written."),
    "label": (str, "Give every image this class. The input may then be photos."),
    "skip_unreadable": _flag("skip_unreadable", "Go on past a bad image, and list it at the end."),
}
IMAGES = ("bit_depth", "include", "exclude")
DATASETS = (*IMAGES, "label_from", "label_column", "file_column", "exact_labels")
_DEVICE = {
    "backend": options.Backend,
    "compile": options.Compile,
    "batch_size": options.BatchSize,
    "ray": options.Ray,
    "workers": options.Workers,
}
LOCAL = ("backend", "compile", "batch_size")
CLUSTER = (*LOCAL, "ray", "workers")


def settings_options(
    *names: str, without: Collection[str] = (), default: str = "the recipe's"
) -> _Decorator:
    """Add an option for each named setting, or else for all, which a command gets as `changes`."""
    chosen = {name: SETTINGS[name] for name in names or SETTINGS if name not in without}

    def panel(name: str) -> str:
        of_head = panels.HEAD if name in ("head", "light_views") else panels.HEAD_TUNING
        return f"{panels.VIEWS if name in OF_GENERATOR else of_head} (default: {default})"

    return grouped_options("changes", chosen, panel)


def read_options(*names: str) -> _Decorator:
    """Add these options of a `Reader`, which a command gets as `reader`."""

    def build(skip_unreadable: bool = False, **given: Any) -> Reader:
        from onesdaug.inputs.reader import Reader, SkippedFiles

        remedy = "--skip-unreadable goes on past such files." * ("skip_unreadable" in names)
        skipped = SkippedFiles() if skip_unreadable else None
        return Reader(**given, checks_first=True, skipped=skipped, remedy=remedy)

    return grouped_options("reader", {n: _READING[n] for n in names}, panels.READING, build=build)


def device_options(*names: str) -> _Decorator:
    """Add these fields of `DeviceOptions`, which a command gets as `run`."""

    def build(**given: Any) -> DeviceOptions:
        from onesdaug.runtime.shared import DeviceOptions

        return DeviceOptions(**given)

    return grouped_options("run", {n: _DEVICE[n] for n in names}, panels.DEVICE, build=build)


def grouped_options(
    argument: str,
    specs: _Specs,
    panel: str | Callable[[str], str],
    prefix: str = "",
    build: Callable[..., object] = dict,
) -> _Decorator:
    """Return a decorator that adds options to a command, in the panel of its help that is given.

    The command's parameter `argument` gets what `build` makes of those that were given.
    """

    def parameter(name: str) -> inspect.Parameter:
        annotation = specs[name]
        if isinstance(annotation, tuple):
            kind, help = annotation
            title = panel if isinstance(panel, str) else panel(name)
            option = Option(metavar=_METAVARS.get(kind), help=help, rich_help_panel=title)
            annotation = Annotated[kind | None, option]
        return inspect.Parameter(
            prefix + name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(*arguments: object, **named: object) -> None:
            given = {name: named.pop(prefix + name, None) for name in specs}
            named[argument] = build(**{n: value for n, value in given.items() if value is not None})
            command(*arguments, **named)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [*(p for p in own.values() if p.name != argument), *map(parameter, specs)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate
