"""Options that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from onesdaug.cli import panels
from onesdaug.engines.cards import RTX_CARDS
from onesdaug.engines.table import BACKENDS, PRECISIONS

DEFAULT_BUNDLE = Path("onesdaug-bundle")
_PATTERNS = ("--include", "--exclude")

if TYPE_CHECKING:
    from onesdaug.bundle.manifest import Precision as Precision
    from onesdaug.bundle.manifest import Target as Target

    Card = str
else:
    Card = Literal[tuple(RTX_CARDS)]
    Target = Literal[tuple(BACKENDS)]
    Precision = Literal[PRECISIONS]

BundleFolder = Annotated[
    Path, Option("--bundle", envvar="ONESDAUG_BUNDLE", metavar="DIR", help="The bundle's folder.")
]
Backend = Annotated[
    Target | None,
    Option(
        help="Default: the target that the bundle was exported for.", rich_help_panel=panels.DEVICE
    ),
]
Compile = Annotated[
    bool | None,
    Option(
        "--compile",
        help="On the torch backend, use torch.compile. It takes minutes.",
        rich_help_panel=panels.DEVICE,
    ),
]
TensorRT = Annotated[
    Literal["auto", "rtx", "classic"],
    Option(
        help="Which TensorRT builds the engines. `auto` takes RTX for the cards it lists.",
        rich_help_panel=panels.DEVICE,
    ),
]
Gpu = Annotated[
    Card | None,
    Option(
        help="Build engines for this kind of card, and not for this machine.",
        rich_help_panel=panels.DEVICE,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
AsMarkdown = Annotated[bool, Option("--markdown", help="Print Markdown.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Also draw it: .png, .svg or .pdf.")]
BatchSize = Annotated[
    int | None,
    Option(min=1, help="The most images to work on at once.", rich_help_panel=panels.DEVICE),
]

Images = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Where a CSV's images are, if not beside it.",
        rich_help_panel=panels.READING,
    ),
]
PerClass = Annotated[
    int | None, Option(min=1, metavar="N", help="Take the first N files of each class by name.")
]
Cache = Annotated[
    Path | None, Option(metavar="DIR", help="Where features are kept. Default: your cache folder.")
]
Way = Annotated[int, Option(min=2, help="Classes in an episode.", rich_help_panel=panels.EPISODES)]
Shot = Annotated[
    int,
    Option(
        min=1, help="Support images of each class in an episode.", rich_help_panel=panels.EPISODES
    ),
]
Queries = Annotated[
    int, Option(min=1, help="Queries of each class in an episode.", rich_help_panel=panels.EPISODES)
]
Tuned = Annotated[bool, Option(help="Start from what `onesdaug tune` saved, if it did.")]
THRESHOLDS = "auto|off|X"
THRESHOLD_HELP = "When to answer `unknown`. X is a distance from 0 to 2. Default: the file's."
Threshold = Annotated[str | None, Option(metavar=THRESHOLDS, help=THRESHOLD_HELP)]
Host = Annotated[str, Option(help="Any but loopback needs a token.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
Token = Annotated[
    str | None, Option(envvar="ONESDAUG_TOKEN", help="Prefer the variable: others can see a flag.")
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="`local`, `auto` or a cluster's.", rich_help_panel=panels.RAY),
]
Workers = Annotated[
    int | None, Option(min=1, help="Default: one for each GPU.", rich_help_panel=panels.RAY)
]


def _is_number(word: str) -> bool:
    return word.lstrip("-").replace(".", "", 1).isdigit()


class SpacedLists(panels.PanelledCommand):
    """Reads `--noise 0.25 0.5` as `--noise 0.25 --noise 0.5`, for options that are lists."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat a list option's flag before each of its values, then parse as usual."""
        named = {name: one for one in self.params for name in one.opts if name.startswith("--")}
        flags: dict[int, str] = {}  # For each word that goes on with a list, that list's flag.
        current, awaited, has_argument = None, False, False
        for place, word in enumerate(args):
            if awaited:
                awaited = False
            elif word.startswith("--"):
                name, equals, _ = word.partition("=")
                one = named.get(name)
                # A pattern is never spaced, so that a shell's expansion of one is an error.
                current = name if one and one.multiple and name not in _PATTERNS else None
                awaited = bool(one and not (equals or getattr(one, "is_flag", False)))
            elif current:
                flags[place] = current
            else:
                has_argument = True
        if not has_argument and any(one.param_type_name == "argument" for one in self.params):
            # In `--bundle A B DATASET`, the last word that can be a path is the argument.
            paths = [place for place in flags if not _is_number(args[place])]
            existing = [place for place in flags if os.path.exists(args[place])]
            for place in ([p for p in paths if p in existing] or paths or existing)[-1:]:
                del flags[place]
        spread = [[flags[n], word] if n in flags else [word] for n, word in enumerate(args)]
        return super().parse_args(ctx, [word for words in spread for word in words])
