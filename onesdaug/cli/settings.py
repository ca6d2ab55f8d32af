"""The settings of a run as options. Each is defined once, for all the commands that take it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Option

Changes = dict[str, Any]
"""The settings that were given."""
SCORING = ("original_weight", "gate", "head", "metric", "temperature")
"""As in `recipe`, which would slow the help to import."""
_Command = Callable[..., None]

_OPTIONS: dict[str, tuple[Any, str]] = {
    "views": (int, "Generated views of each image."),
    "noise": (float, "Noise level, from 0 to 1."),
    "noise_map": (Literal["variance", "strength"], "How a noise level selects the first step."),
    "schedule_steps": (int, "Steps in the whole schedule."),
    "sampler": (Literal["ddim", "dpm++", "lcm"], "`lcm` needs an LCM-LoRA."),
    "steps": (int, "The most steps from the start time; 0 for all."),
    "guidance": (float, "Guidance scale, 1 or more."),
    "guided_share": (float, "Guide only this first share of the steps."),
    "reuse_interval": (int, "Run the whole UNet only every N steps."),
    "gate": (float, "Give views only to queries with a smaller margin; 1 for all."),
    "adapter_scale": (float, "Strength of the image conditioning."),
    "shape_tweak": (bool, "Warp each view."),
    "original_weight": (float, "The original's share against its views."),
    "head": (
        Literal["prototype", "logistic", "adapted", "pool"],
        "The last two need a bundle from `adapt`.",
    ),
    "metric": (Literal["euclidean", "cosine"], "How a query is compared with a class."),
    "temperature": (float, "Divides the logits before the softmax."),
    "seed": (int, "Seeds all that is random."),
}


def settings_options(
    *names: str, without: Collection[str] = (), default: str = "the recipe's"
) -> Callable[[_Command], _Command]:
    """Put options in the place of a command's `changes`: the named ones, or else all."""
    chosen = {name: _OPTIONS[name] for name in names or _OPTIONS if name not in without}
    return grouped_options("changes", chosen, f"Settings (default: {default})")


def grouped_options(
    argument: str, options: Mapping[str, tuple[Any, str]], panel: str, prefix: str = ""
) -> Callable[[_Command], _Command]:
    """The command gets those of `options` that were given, as one dictionary."""

    def parameter(name: str) -> inspect.Parameter:
        kind, help = options[name]
        option = Option(help=help, rich_help_panel=panel)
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
