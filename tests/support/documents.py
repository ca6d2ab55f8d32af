"""Holding every JSON document that a test reads to its example in the manual."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "json.md"
EXAMPLES = list(map(json.loads, re.findall(r"(?ms)^```json\n(.*?)^```", PAGE.read_text())))
NAMED = "scores classes distinct per_class stages systems upscale_seconds highest history".split()
"""The objects whose keys are names, of classes or the like."""
OPTIONAL = {"kept", "loss"}
"""The keys that the page says are only sometimes there."""


def differences(found, example, key=""):
    """The keys that only one of the two has."""
    if isinstance(found, list) and isinstance(example, list):
        return differences(found[0], example[0]) if found and example else set()
    if not (isinstance(found, dict) and isinstance(example, dict) and example):
        return set()
    if key in NAMED:
        return differences([*found.values()], [*example.values()])
    inner = (differences(found[name], example[name], name) for name in found.keys() & example)
    return (found.keys() ^ example.keys()).union(*inner)


def check_documented(document):
    nearest = min(EXAMPLES, key=lambda example: len(document.keys() ^ example.keys()))
    keys = differences(document, nearest) - OPTIONAL
    assert not keys, f"docs/json.md differs in {keys}"
