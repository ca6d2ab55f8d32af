"""Seeded damage to documents, for property tests."""

from copy import deepcopy

ODD = [
    *(None, True, 0, -1, 1.5, 10**30, float("nan"), float("inf"), [], {}, [[]], [None, None]),
    *("", " ", ".", "..", "/", "../..", "C:\\x", "a\0b", "\ud800", "\n", "猫", "x" * 5000),
    {"image": None},
    {"": ""},
]
_PIECES = [b'"', b"'", b",", b";", b"\t", b"\n", b"\r", b"\0", b"\\", b"[", b"{", b"\xff\xfe", b"="]


def _places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def mutated(document, random):
    """With one or two values replaced, dropped or given another key."""
    root = [deepcopy(document)]
    for _ in range(random.randint(1, 2)):
        places = list(_places(root))
        (node, key), (other, its) = random.choices(places, k=2)
        value = deepcopy(random.choice([other[its], *random.choices(ODD, k=2)]))
        kind = random.random()
        if kind < 0.15 and node is not root:
            del node[key]
        elif kind < 0.3 and isinstance(node, dict):
            node[str(value)] = node.pop(key)
        else:
            node[key] = value
    return root[0]


def garbled(data, random):
    """With a few stretches of bytes cut, repeated or replaced."""
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 1, 5, len(data)])
        piece = random.choice([b"", data[start:end] * 2, random.randbytes(2), *_PIECES])
        data = data[:start] + piece + data[end:]
    return data
