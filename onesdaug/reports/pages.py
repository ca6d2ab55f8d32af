"""A result made of text and tables, for the terminal or as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """A table whose cells are already formatted as text."""

    headings: list[str]
    rows: list[list[str]]


def markdown(page: Iterable[str | Table]) -> str:
    """Render a page's text and tables as Markdown."""

    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("*", r"\*") for cell in cells) + " |"

    blocks = [
        block.replace("*", r"\*")
        if isinstance(block, str)
        else "\n".join(map(line, [block.headings, ["---"] * len(block.headings), *block.rows]))
        for block in page
    ]
    return "\n\n".join(blocks)
