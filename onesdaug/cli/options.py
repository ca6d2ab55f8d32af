"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from onesdaug.cli import panels
from onesdaug.engines.cards import RTX_CARDS
from onesdaug.engines.table import BACKENDS, PRECISIONS

DEFAULT_BUNDLE = Path("onesdaug-bundle")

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
        rich_help_panel=panels.RESEARCH,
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
RegionsFile = Annotated[
    Path | None,
    Option(
        "--regions",
        metavar="FILE",
        help="A CSV of name,left,top,right,bottom. Each region gets its own answer.",
    ),
]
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

AdaptMethod = Literal["hallucinate", "features", "finetune"]
DeviceName = Literal["auto", "cpu", "cuda"]
POOL_HELP = "Other images, in any tree. They need no labels."
DEVICE_HELP = "Where torch trains. `auto` takes a GPU if it can."
Pool = Annotated[Path | None, Option(metavar="DIR", help=POOL_HELP)]
Device = Annotated[DeviceName, Option(help=DEVICE_HELP)]

ADAPTATION: dict[str, tuple[Any, str]] = {
    "quick": (bool, "50 steps, on at most 19,200 pool images."),
    "published": (bool, "Start from the paper's settings, which were made for ResNet-12."),
    "steps": (int, "Default: 200."),
    "rate": (float, "The encoder's learning rate. Default: 0.025."),
    "head_rate": (float, "Default: twice the encoder's."),
    "temperature": (float, "Of the distillation. Default: 4."),
    "batch_size": (int, "Support and pool images together. Default: 100."),
    "ratio": (float, "Pool images for each support image in a batch. Default: 3."),
    "pool_size": (int, "Use at most this many of the pool's images."),
    "augment": (Literal["full", "flip"], "`full` adds a padded crop and jitter. Default: flip."),
    "teacher_c": (float, "More makes the soft labels surer. Default: 125 / supports, at least 1."),
    "head_start": (Literal["random", "teacher"], "The head's first weights. Default: teacher."),
    "batch_norm": (Literal["train", "frozen"], "Its statistics. Default: train."),
}
"""The options of an adaptation, which `adapt` and `eval` share."""
