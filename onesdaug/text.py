"""Reading text as people save it, and making names safe to store and to show."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.files import key_of, open_limited

_ESCAPE = re.compile(r"\\.", re.DOTALL)
# Control codes, line separators, marks that reorder a line, and bytes that are not Unicode.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPED = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|[nrt])")
_FORMULA = re.compile(r"['\s]*[-=+@]")
_STRING = re.compile(r'"[^"]*"')


def read_text(path: Path, remedy: str, most: int = limits.TEXT_BYTES) -> str:
    """Read a UTF-8 or UTF-16 file of at most `most` bytes, and normalise its line ends.

    `remedy` ends the error message for a file that cannot be opened.
    """
    try:
        with open_limited(path, most) as file:
            data = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. {remedy}") from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is neither UTF-8 nor UTF-16. Save the file as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, origin: object, remedy: str) -> Any:
    """Parse JSON within the size limits. An error names `origin`, and suggests `remedy`.

    Unlike `json.loads`, it refuses a repeated key, which would drop the earlier value.
    """

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{origin}: the key {key!r} appears {count} times. Merge them.")
        return found

    # The limit on bytes cannot bound memory: 64 MiB of `[],` would parse into over 1 GB.
    outside_strings = _STRING.sub("", _ESCAPE.sub("", text))
    if sum(map(outside_strings.count, ",[{")) > limits.JSON_VALUES:
        raise InputError(f"{origin} has over {limits.JSON_VALUES:,} values. Split it.")
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except InputError:
        raise
    except RecursionError as error:  # Less deep nesting is refused by each file's schema.
        raise InputError(
            f"{origin} is nested over {limits.JSON_DEPTH} levels deep. {remedy}"
        ) from error
    except ValueError as error:
        raise InputError(f"{origin} is not valid JSON: {error}. {remedy}") from error


def read_json(path: Path, remedy: str) -> Any:
    """Read and parse a JSON file. `remedy` ends the message if it is unreadable or invalid."""
    return parse_json(read_text(path, remedy), path, remedy)


def storable(name: str) -> str:
    """Escape the bytes of a file name that are not Unicode, so that it can be saved as UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def class_name(name: str) -> str:
    """Normalise a class's name to Unicode NFC, so that it is the same on every system.

    macOS stores an accent apart from its letter, and other systems join them.
    """
    return unicodedata.normalize("NFC", storable(name))


def plain_name(name: str) -> str:
    """Return a name in letters that suit any topic or folder. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name else f"{plain[:100]}-{key_of(name)[:6]}"


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def unescaped(text: str) -> str:
    """Undo `printable` and `storable`. It would spoil a Windows path, so try the text first."""
    return _ESCAPED.sub(lambda found: found[0].encode().decode("unicode_escape"), text)


def csv_text(text: str) -> str:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    return "'" * bool(_FORMULA.match(text)) + text


def from_csv_text(cell: str) -> str:
    """Undo `csv_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
