"""Telling which labels are one class, which are none, and which are several."""

from __future__ import annotations

import ast
import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from onesdaug.errors import InputError, for_caller
from onesdaug.text import class_name

log = logging.getLogger(__name__)
Classes = dict[str, list[Path]]
_NO_CLASS = re.compile(r"|\[ ?\]|\{ ?\}|no[ _-]?label|unlabell?ed")
_MISSING = re.compile(r"NaN|nan|NULL|<NA>|#?N/A|n/a|#(DIV/0|REF|VALUE|NUM|NULL)!|#NAME\?")
_OTHER_WIDTH = re.compile("[\uff01-\uffee]+")
_BETWEEN_LABELS = re.compile(r"[,;|+/]")
_EASILY_MISTYPED = re.compile(r"(?<=\w)[ _-](?=[^\W\d])|^0+(?=\d)|(?<=\d)\.0$|[.,;]$")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LIST_KEY = re.compile(r"""["'](choices|labels?|tags)["']\s*:""")


def tidy(name: str) -> str:
    """Return a name with one ordinary space between its words, and none at its ends."""
    return " ".join(class_name(name).replace("\0", " ").split())


def class_key(name: str) -> str:
    """Return what two names share if they are one class: all but their case and spacing.

    The width of a character, which East Asian keyboards let one choose, counts as spacing.
    """
    return _OTHER_WIDTH.sub(
        lambda found: unicodedata.normalize("NFKC", found[0]), tidy(name)
    ).lower()


def classes_of(
    labels: Iterable[str], known: Collection[str] = (), *, exact: bool | None = None
) -> dict[str, str]:
    """Return the class that each label means. Every way of giving a label goes through here.

    A `known` class keeps its spelling, and a new one gets the commonest. With `exact`, each label
    is a class as it is written. It is None where the user has no such option.
    """
    counts = Counter(labels)
    found = {one: class_name(one) for one in counts if exact or class_name(one) in known}
    others = _by_key(one for one in counts if one not in found)
    enrolled = _by_key(known) if others else {}
    for key, given in others.items():
        names = enrolled.get(key) or [
            tidy(max(given, key=lambda one: (counts[one], one.isascii())))
        ]
        spellings = list(dict.fromkeys(map(tidy, [*names, *given])))
        listed = " and ".join(map(repr, spellings))
        if len(names) > 1:
            raise InputError(
                f"{given[0]!r} could be the class {names[0]!r} or {names[1]!r}. Spell it as one."
            )
        if len(spellings) > 1 and len(key) == 1 and key.isalpha():
            raise InputError(
                f"The labels {listed} may be one class or two letters. Spell them alike, or give "
                f"one a longer name.{'' if exact is None else f' {as_written()}'}"
            )
        if len(spellings) > 1:
            log.info(f"{listed} are one class, {names[0]!r}.")
        found |= dict.fromkeys(given, names[0])
    return found


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[class_key(name)].append(name)
    return found


def as_written() -> str:
    """Return the sentence that ends a refusal of labels which may be meant as they stand."""
    option = for_caller("--exact-labels", "exact_labels=True")
    return f"If each label is a class as it is written, give {option}."


def lookalikes(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of classes that a typist may have meant as one, as `a_b` and `a b`."""
    groups = defaultdict(list)
    for name in names:
        groups[_EASILY_MISTYPED.sub("", class_key(name))].append(name)
    return [group for group in groups.values() if len(group) > 1]


def is_no_label(name: str) -> bool:
    """Return whether a label is blank, or one that labelling tools give an image with none."""
    return bool(_NO_CLASS.fullmatch(class_key(name)))


def may_be_missing(cell: str) -> bool:
    """Return whether a cell is what spreadsheets and databases write where they have no value."""
    return bool(_MISSING.fullmatch(cell))


def is_bracketed(cell: str) -> bool:
    """Return whether a cell may be a list that a program has printed."""
    return cell[:1] + cell[-1:] in ("[]", "{}", "()")


def labels_in(cell: str, *, all_bracketed: bool) -> list[str]:
    """Return the labels in a cell, which a tool may have written as a list such as `['cat']`.

    A list without quotation marks is one only if the whole column is `all_bracketed`. Any other
    structure raises `ValueError`.
    """
    if not is_bracketed(cell):
        return [cell]
    listed = _LIST_KEY.sub("", cell)
    quoted, rest = _QUOTED.findall(listed), _QUOTED.sub("", listed).strip("[]{}(), ")
    if not rest and (quoted or listed != cell):
        items = [json.loads(one) if one[0] == '"' else ast.literal_eval(one) for one in quoted]
    elif quoted and ":" in rest:
        raise ValueError(cell)
    elif all_bracketed and cell[0] != "(":
        items = re.split(r",|(?<=\d) (?=\d)", listed.strip("[]{} "))
    else:
        return [cell]
    return list({class_key(one): tidy(one) for one in items if tidy(one)}.values())


def several_in_one(labels: Collection[str]) -> set[str]:
    """Return the labels that hold two or more of the others, as `kiwi|lime` and `kiwi lime` do.

    Words between spaces must be spelt just as those others are, so `Orange juice` is a name.
    """
    keys = set(map(class_key, labels)) - {""}
    return {
        label
        for label in labels
        if len(keys.intersection(map(class_key, _BETWEEN_LABELS.split(label)))) > 1
        or len({word for word in label.split() if word in labels}) > 1
    }
