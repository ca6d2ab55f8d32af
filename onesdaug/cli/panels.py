"""The panels of a command's `--help`. The everyday options come first, and research ones last."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

EPISODES = "Random episodes"
HEAD = "The head"
READING = "Reading images"
DEVICE = "Backend"
VIEWS = "Generated views, for a bundle with a generator"
GENERATOR = "The generator, for a recipe that has one"
RAY = "Several GPUs, on Ray"
TABLES = "Research: the paper's tables"
ADAPTATION = "Research: adaptation (default: as published)"
_LAST = (HEAD, READING, DEVICE, VIEWS, GENERATOR, RAY, TABLES, ADAPTATION)
"""The panels that follow a command's own, in this order."""


class PanelledCommand(TyperCommand):
    """A command whose help shows its own panels before those in `_LAST`."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters in the order of their panels. Arguments keep their order."""

        def place(parameter: object) -> int:
            title = getattr(parameter, "rich_help_panel", None) or ""
            return next((n for n, one in enumerate(_LAST) if title.startswith(one)), -1)

        return sorted(super().get_params(ctx), key=place)
