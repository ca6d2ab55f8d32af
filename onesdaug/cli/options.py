"""Options that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option
from typer.core import TyperCommand

DEFAULT_BUNDLE = Path("onesdaug-bundle")
_RUN = "Settings (default: the recipe's)"

Target = Literal["trt", "cuda", "cpu", "torch"]
BundleFolder = Annotated[
    Path, Option("--bundle", envvar="ONESDAUG_BUNDLE", metavar="DIR", help="The bundle's folder.")
]
Backend = Annotated[
    Target | None,
    Option(help="Run on this backend, and not on the one that the bundle was exported for."),
]
Compile = Annotated[
    bool, Option("--compile", help="On the torch backend, use torch.compile. It takes minutes.")
]
TensorRT = Annotated[
    Literal["auto", "rtx", "classic"],
    Option(help="Which TensorRT builds the engines. `auto` prefers TensorRT-RTX."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
AsMarkdown = Annotated[bool, Option("--markdown", help="Print Markdown.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Also draw it: .png, .svg or .pdf.")]
BatchSize = Annotated[int | None, Option(min=1, help="The most images to work on at once.")]

Images = Annotated[
    Path | None, Option(metavar="DIR", help="Where a CSV's images are, if not beside it.")
]
PerClass = Annotated[
    int | None, Option(min=1, metavar="N", help="Take the first N files of each class by name.")
]
Cache = Annotated[
    Path | None, Option(metavar="DIR", help="Where features are kept. Default: the bundle's.")
]
Way = Annotated[int, Option(min=2, help="Classes in an episode.")]
Shot = Annotated[int, Option(min=1, help="Support images of each class in an episode.")]
Queries = Annotated[int, Option(min=1, help="Queries of each class in an episode.")]

Views = Annotated[int | None, Option(help="Generated views of each image.", rich_help_panel=_RUN)]
Noise = Annotated[float | None, Option(help="Noise level, from 0 to 1.", rich_help_panel=_RUN)]
NoiseMap = Annotated[
    Literal["variance", "strength"] | None,
    Option(help="How a noise level selects the first step.", rich_help_panel=_RUN),
]
ScheduleSteps = Annotated[
    int | None, Option(help="Steps in the whole schedule.", rich_help_panel=_RUN)
]
Guidance = Annotated[float | None, Option(help="Guidance scale, 1 or more.", rich_help_panel=_RUN)]
Sampler = Annotated[
    Literal["ddim", "dpm++", "lcm"] | None,
    Option(help="`lcm` needs an LCM-LoRA.", rich_help_panel=_RUN),
]
Steps = Annotated[
    int | None, Option(help="The most steps from the start time; 0 for all.", rich_help_panel=_RUN)
]
GuidedShare = Annotated[
    float | None, Option(help="Guide only this first share of the steps.", rich_help_panel=_RUN)
]
ReuseInterval = Annotated[
    int | None, Option(help="Run the whole UNet only every N steps.", rich_help_panel=_RUN)
]
Gate = Annotated[
    float | None,
    Option(
        help="Give views only to queries with a smaller margin; 1 for all.", rich_help_panel=_RUN
    ),
]
AdapterScale = Annotated[
    float | None, Option(help="Strength of the image conditioning.", rich_help_panel=_RUN)
]
ShapeTweak = Annotated[
    bool | None,
    Option("--shape-tweak/--no-shape-tweak", help="Warp each view.", rich_help_panel=_RUN),
]
OriginalWeight = Annotated[
    float | None, Option(help="The original's share against its views.", rich_help_panel=_RUN)
]
Metric = Annotated[
    Literal["euclidean", "cosine"] | None,
    Option(help="How a query is compared with a class.", rich_help_panel=_RUN),
]
Temperature = Annotated[
    float | None, Option(help="Divides the logits before the softmax.", rich_help_panel=_RUN)
]
Seed = Annotated[int | None, Option(help="Seeds the warps and the noise.", rich_help_panel=_RUN)]


def _is_number(word: str) -> bool:
    return word.lstrip("-").replace(".", "", 1).isdigit()


class SpacedLists(TyperCommand):
    """Reads `--noise 0.25 0.5` as `--noise 0.25 --noise 0.5`, for every option that is a list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.multiple for name in option.opts}
        spread: list[str] = []
        current = None
        for word in args:
            if word.startswith("--"):
                name = word.partition("=")[0]
                current = name if name in lists else None
            elif current and spread[-1] != current:
                # In `--views 0 1 DATASET`, the last word is the command's argument.
                if _is_number(spread[-1]) and not _is_number(word) and os.path.exists(word):
                    current = None
                else:
                    spread.append(current)
            spread.append(word)
        return super().parse_args(ctx, spread)
