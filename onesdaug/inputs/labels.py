"""Telling which labels are one class, which are none, and which are several."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from onesdaug.errors import InputError

Classes = dict[str, list[Path]]
AS_WRITTEN = "If each label is a class as it is written, give --exact-labels."
_SPELLING = re.compile(r"[\s\0_-]+(?!\d)|^0+(?=\d)|\.0*$")
_NO_CLASS = ("", "nolabel", "unlabeled", "unlabelled")
_BETWEEN_LABELS = re.compile(r"""[\s,;|+/\[\]'"]+""")


def plain_name(name: str) -> str:
    """Return a class's name without its case, its spacing or a number's padding."""
    return _SPELLING.sub("", unicodedata.normalize("NFKC", name).casefold()) or name


def is_no_label(name: str) -> bool:
    """Return whether a label is blank, or one that labelling tools give an image with none."""
    return plain_name(name) in _NO_CLASS


def several_in_one(labels: Collection[str]) -> set[str]:
    """Return the labels that hold two or more of the others, as `kiwi lime` does."""
    known = set(map(plain_name, labels))
    return {
        label
        for label in labels
        if len(known.intersection(map(plain_name, _BETWEEN_LABELS.split(label))) - {""}) > 1
    }


def merge_spellings(classes: Classes, origin: Path) -> tuple[Classes, list[str]]:
    """Join the classes whose names differ only in spelling, under the commonest, and say so."""
    spellings = defaultdict(list)
    for name in classes:
        spellings[plain_name(name)].append(name)
    merged, notes = {}, []
    for plain, names in spellings.items():
        chosen, listed = max(names, key=lambda n: len(classes[n])), " and ".join(map(repr, names))
        if len(names) > 1 and len(plain) == 1 and plain.isalpha():
            raise InputError(
                f"{origin} has the labels {listed}, which may be one class or two letters. Spell "
                f"them alike. {AS_WRITTEN}"
            )
        merged[chosen] = [path for name in names for path in classes[name]]
        notes += [f"{listed} are one class, {chosen!r}."] * (len(names) > 1)
    return merged, notes
