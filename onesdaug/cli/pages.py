"""A result made of text and tables, for the terminal or as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onesdaug.cli.display import show, show_table
from onesdaug.errors import InputError, require


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]


def check_output(plot: Path | None, *, as_json: bool, as_markdown: bool) -> None:
    """Before the work, which may be long."""
    if as_json and as_markdown:
        raise InputError("--json and --markdown both print the result. Give one of them.")
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.is_dir():
            raise InputError(f"--plot needs a name that ends in .png, .svg or .pdf (got {plot}).")
        require("plot", "--plot")


def markdown(page: Iterable[str | Table]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("*", r"\*") for cell in cells) + " |"

    blocks = [
        block.replace("*", r"\*")
        if isinstance(block, str)
        else "\n".join(map(line, [block.headings, ["---"] * len(block.headings), *block.rows]))
        for block in page
    ]
    return "\n\n".join(blocks)


def show_page(page: Iterable[str | Table], *, as_markdown: bool) -> None:
    for block in [markdown(page)] if as_markdown else page:
        if isinstance(block, str):
            show(block)
        else:
            show("")
            show_table(block.headings, block.rows)
            show("")
