"""Reading text as people save it, and making names safe to store and to show."""

from __future__ import annotations

import codecs
import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.files import open_limited

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_STRING = re.compile(r'"[^"]*"')


def read_text(path: Path, remedy: str, most: int = limits.TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with any line ends. `remedy` is for a file that cannot be opened."""
    try:
        with open_limited(path, most) as file:
            data = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. {remedy}") from error
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, origin: object, remedy: str) -> Any:
    """Unlike `json.loads`, it refuses a repeated key, which would drop the earlier value."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
            spelt = "|".join(re.escape(json.dumps(key, ensure_ascii=a)) for a in (True, False))
            places = re.search(f"(?s)({spelt})\\s*:.*?({spelt})\\s*:", text)
            line = f", line {text.count(chr(10), 0, places.end()) + 1}" if places else ""
            raise InputError(f"{origin}{line}: the key {key!r} appears {count} times. Merge them.")
        return found

    bare = _STRING.sub("", _ESCAPE.sub("", text)).encode(errors="replace")
    if sum(map(bare.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        raise InputError(f"{origin} has over {limits.JSON_VALUES:,} values. Split it.")
    if _depth(bare) > limits.JSON_DEPTH:
        raise InputError(f"{origin} is nested over {limits.JSON_DEPTH} levels deep. {remedy}")
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}. {remedy}") from error


def read_json(path: Path, remedy: str) -> Any:
    return parse_json(read_text(path, remedy), path, remedy)


def _depth(bare: bytes) -> int:
    steps = bare.translate(
        bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)) - set(b"[]{}"))
    )
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))


def storable(name: str) -> str:
    """A file's name can hold bytes that are not Unicode. Those are spelt out."""
    return name.encode(errors="backslashreplace").decode()


def class_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems join them."""
    return unicodedata.normalize("NFC", storable(name))


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot command a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
