"""The panels of a command's help.

`--help` shows the everyday options first. The generator's and the research options are shown only
by `--help-all`, unless they are what the command is about.
"""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand, TyperOption

EPISODES = "Random episodes"
HEAD = "The head"
READING = "Reading images"
DEVICE = "Backend"
VIEWS = "Generated views, for a bundle with a generator"
GENERATOR = "The generator, for a recipe that has one"
RAY = "Several GPUs, on Ray"
HEAD_TUNING = "Research: the head's hyperparameters"
RESEARCH = "Research: other options"
TABLES = "Research: the paper's tables"
ADAPTATION = "Research: adaptation (default: as published)"
OUTPUT = "Output"
_ADVANCED = (VIEWS, GENERATOR, RAY, HEAD_TUNING, RESEARCH, TABLES, ADAPTATION)
"""The panels that `--help` leaves out."""
_LAST = (OUTPUT, HEAD, READING, DEVICE, *_ADVANCED)
"""The panels that follow a command's own, in this order."""
_ABOUT_THE_GENERATOR = ("augment", "bench", "export", "tune")
"""The commands whose `--help` shows every option."""
_MORE = "--help-all also shows the generator's and the research options."
EVERYDAY = {
    "demo": ("--out --seed", "--seed 1"),
    "export": ("--target --recipe --bundle --precision", "--recipe edge"),
    "doctor": ("--bundle --trial", "--bundle onesdaug-bundle"),
    "teach": ("--out --bundle --port --host --token --browser", "photos --out classes.zip"),
    "enroll": ("--out --bundle --replace --threshold --describe", "examples --out classes.zip"),
    "classify": ("--bundle --format --top --threshold --sort-into", "classes.zip new --top 2"),
    "eval": ("--bundle --classes --report", "photos --classes classes.zip --report mistakes.html"),
    "infer": ("--bundle --report", "episode.json --report report.html"),
    "watch": ("--bundle --regions --page --hold --mqtt", "camera.mp4 classes.zip"),
    "serve": ("--bundle --port --host --token --read-only --threshold", "classes.zip --read-only"),
    "pack": ("--out --bundle --samples --fixed-size --threshold", "classes.zip --out model.onnx"),
    "build": ("--bundle --gpu", "--bundle onesdaug-bundle"),
    "bench": ("--bundle --noise --repeats", "--noise 0.25 0.5 0.75 1.0"),
    "tune": ("--budget-ms --bundle", "validation-photos --budget-ms 60"),
    "distill": ("--out --bundle --encoder --validation", "photos --out student"),
    "adapt": ("--out --pool --bundle --encoder", "examples --pool photos --out adapted"),
    "train": ("--out --arch --head --validation", "base-classes --out run"),
    "augment": ("--out --bundle --views --contact-sheet", "new --out views --views 2"),
    "pocket train": ("--out --effort", "fashion-mnist --out pocket"),
    "pocket images": ("--out --split", "fashion-mnist --out fashion"),
}
"""For each command, the options that its help shows first, and the arguments of its example."""
_PANELS = {
    OUTPUT: "--json --markdown --plot --format --warps --overwrite --save --save-doubtful "
    "--mqtt-pictures",
    RESEARCH: "--per-class --tuned",
    READING: "--regions",
    HEAD: "--threshold",
    DEVICE: "--batch-size --threads --max-batch",
    EPISODES: "--episodes",
    GENERATOR: "--random-weights",
    "Changing an enrolment": "--remove --remove-example",
    "The page": "--host --port --token",
    "Stored work": "--cache",
    "The new bundle": "--target --precision --samples",
    "Training": "--method --keep-pool --device --seed --size --init --optimizer",
}
"""Where an option goes that is not an everyday one, and that names no panel."""


class PanelledCommand(TyperCommand):
    """A command whose help has its everyday options, then named groups, and then an example."""

    _shows_all = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Take `--help-all` as a `--help` that hides nothing."""
        self._shows_all = "--help-all" in args or self.name in _ABOUT_THE_GENERATOR
        return super().parse_args(ctx, ["--help" if one == "--help-all" else one for one in args])

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Put each option in its panel, and then show the help as usual."""
        name = ctx.command_path.partition(" ")[2]
        everyday, example = EVERYDAY[name]
        options = [one for one in super().get_params(ctx) if isinstance(one, TyperOption)]
        for option in options:
            flag = option.opts[0]
            if flag in everyday.split():
                option.rich_help_panel = None
            elif not option.rich_help_panel:
                titles = (title for title, flags in _PANELS.items() if flag in flags.split())
                option.rich_help_panel = next(titles, None)
            if option.is_flag:
                option.metavar = " "  # In the place of `<bool>`.
        advanced = [one for one in options if (one.rich_help_panel or "").startswith(_ADVANCED)]
        for option in advanced:
            option.hidden = not self._shows_all
        self.epilog = f"Example: onesdaug {name} {example}"
        if advanced and not self._shows_all:
            self.epilog = f"{_MORE}\n\n{self.epilog}"
        super().format_help(ctx, formatter)

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters in the order of their panels. Arguments keep their order."""

        def place(parameter: object) -> int:
            title = getattr(parameter, "rich_help_panel", None) or ""
            return next((n for n, one in enumerate(_LAST) if title.startswith(one)), -1)

        return sorted(super().get_params(ctx), key=place)


class SpacedLists(PanelledCommand):
    """Reads `--noise 0.25 0.5` as `--noise 0.25 --noise 0.5`, for options that are lists.

    A list ends at the next option, and one of numbers also at a word that is no number.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat a list option's flag before each of its values, then parse as usual."""
        lists = {name for one in self.params if one.multiple for name in one.opts}
        lists -= {"--include", "--exclude"}  # So that a pattern which the shell expands is refused.
        words, flag = list[str](), None
        for word in args:
            if word.startswith("--"):
                flag = word.partition("=")[0]
            elif flag in lists and words[-1] != flag:
                if _is_number(words[-1].rpartition("=")[2]) and not _is_number(word):
                    flag = None
                else:
                    words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
