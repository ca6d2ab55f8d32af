"""The options that say which images a command reads, and how."""

from __future__ import annotations

from collections.abc import Callable

from onesdaug.cli import panels
from onesdaug.cli.options import BIT_DEPTH_HELP
from onesdaug.cli.settings import grouped_options
from onesdaug.inputs.options import LabelFrom

_OPTIONS = {
    "bit_depth": (int, BIT_DEPTH_HELP),
    "include": (list[str], "Read only what matches this pattern, such as '*.jpg'. Repeatable."),
    "exclude": (list[str], "Leave out files and folders that match this pattern. Repeatable."),
    "label_from": (
        LabelFrom,
        "Name each class by the folder that holds its images, by the top one, or by the path.",
    ),
    "label_column": (str, "The CSV's column of labels, by name or number."),
    "file_column": (str, "The CSV's column of file names, by name or number."),
    "label": (str, "Give every image this class. The input may then be a single photo."),
}
IMAGES = ("bit_depth", "include", "exclude")
DATASETS = (*IMAGES, "label_from", "label_column", "file_column")


def read_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds these fields of `ReadOptions` to a command, as `reading`."""
    return grouped_options("reading", {name: _OPTIONS[name] for name in names}, panels.READING)
