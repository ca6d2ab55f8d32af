"""Reading what users say that their classes look like."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.lists.rows import LABEL_HEADINGS, rows_of
from onesdaug.text import class_name, read_text

_CLASS_HEADINGS = {*LABEL_HEADINGS, "name"}
_FORM = "Give a CSV whose first row names the columns `class` and `description`."


def parse_descriptions(options: Iterable[str]) -> dict[str, str]:
    """Read `CLASS=TEXT` pairs. A class with no text is described by its name."""
    pairs = (option.partition("=") for option in options)
    return {class_name(label.strip()): text.strip() for label, _, text in pairs}


def read_descriptions(path: Path) -> dict[str, str]:
    """Read a CSV with the columns `class` and `description`, in any order and among any others."""
    text = read_text(path, _FORM)
    for mark in ",;\t|":
        rows = rows_of(text, mark, path)
        header = next((row for _, row in rows if "description" in map(str.lower, row)), [])
        header = [cell.lower() for cell in header]
        if columns := [header.index(name) for name in sorted(_CLASS_HEADINGS) if name in header]:
            break
    else:
        raise InputError(f"{path} has no such header. {_FORM}")
    found: dict[str, str] = {}
    for line, row in rows:
        if len(row) > len(header):
            raise InputError(
                f"{path}, line {line}: there are more cells than headings. Put a description "
                f"that has {mark!r} in double quotes."
            )
        cells = row + [""] * len(header)
        label, words = class_name(cells[columns[0]]), cells[header.index("description")]
        if [cell.lower() for cell in row] == header:  # Two files were joined.
            continue
        if label and not any(map(str.isalnum, words or label)):
            raise InputError(f"{path}, line {line}: {label!r} has no words. Describe or remove it.")
        if not label or found.setdefault(label, words) != words:
            fault = f"{label!r} has two descriptions" if label else "the class is empty"
            raise InputError(f"{path}, line {line}: {fault}. Correct that row.")
        limits.check_size(len(found), 0, path)
    if not found:
        raise InputError(f"{path} describes no class. Add a row for each below its header.")
    return found
