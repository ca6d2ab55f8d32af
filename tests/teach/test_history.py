"""Random changes from two tabs, against a model that knows only what the user was told."""

import random
from pathlib import Path

import pytest

from onesdaug.classifier.enrolment import Enrolment
from tests.support.teaching import keys, send

NAMES = ["12 pack", "coat", "dress", "Rh+", "Rh-"]


class Model:
    """Each picture's class, with the states that undo and redo lead to."""

    def __init__(self):
        self.labels, self.done, self.undone = {}, [], []

    def take(self, words, effect):
        """`effect` is what the action would do, by the names that its classes have now."""
        if words.startswith("Saved"):
            self.done, self.undone = [*self.done, self.labels], []
            self.labels = effect(self.labels)
        elif words.startswith("Undid"):
            self.undone.append(self.labels)
            self.labels = self.done.pop()
        elif words.startswith("Redid"):
            self.done.append(self.labels)
            self.labels = self.undone.pop()


def random_action(chance, shown, now, ids):
    """Return an action of a tab that shows these classes, and its effect on the labels."""
    some, new = chance.sample(ids, chance.randint(1, 4)), chance.choice(NAMES)
    key = chance.choice(shown) if shown else "gone"
    old = now.get(key)
    return chance.choice(
        [
            (
                {"kind": "label", "name": new, "targets": some},
                lambda d: d | dict.fromkeys(some, new),
            ),
            (
                {"kind": "label", "key": key, "targets": some},
                lambda d: d | dict.fromkeys(some, old),
            ),
            (
                {"kind": "label", "targets": [{"id": id, "guess": key} for id in some]},
                lambda d: dict.fromkeys(some, old) | d,
            ),
            ({"kind": "skip", "targets": some}, dict),
            ({"kind": "unlabel", "targets": some}, lambda d: {i: d[i] for i in d if i not in some}),
            (
                {"kind": "edit", "key": key, "name": new},
                lambda d: {i: new if d[i] == old else d[i] for i in d},
            ),
            ({"kind": "remove", "key": key}, lambda d: {i: d[i] for i in d if d[i] != old}),
            *[({"kind": "undo"}, None)] * 3,
            *[({"kind": "redo"}, None)] * 2,
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_the_file_is_always_what_the_user_was_told(teach, seed):
    chance, client, model, heard = random.Random(seed), teach(), Model(), set()
    ids, shown = sorted(client.ids.values())[:12], {"a": [], "b": []}
    for number in range(120):
        tab, now = chance.choice("ab"), {key: name for name, key in keys(client).items()}
        if chance.random() < 0.4:  # Otherwise the tab is out of date.
            shown[tab] = list(now)
        action, effect = random_action(chance, shown[tab], now, ids)
        action |= {"id": f"n{number}", "tab": tab}
        fate = chance.choice(["answered"] * 4 + ["never arrives", "reply is lost"])
        reply = None if fate == "never arrives" else send(client, **action)
        if reply and reply.status_code == 409 and chance.random() < 0.7:
            reply = send(client, **action | reply.json()["consent"])
        if chance.random() < 0.08:
            client = teach()
        if fate != "answered":
            reply = send(client, "settle", id=action["id"], tab=tab)
            assert send(client, **action).json()["words"] == reply.json()["words"]  # A late copy.
        assert reply.status_code in (200, 400, 409), reply.text
        model.take(words := reply.json().get("words", "Refused"), effect)
        heard.add(words.split()[0])
        file = Path("classes.zip")
        entries = Enrolment.load(file).header.examples if file.exists() else []
        assert sorted((one.id, one.label) for one in entries) == sorted(model.labels.items())
    assert heard >= {"Saved:", "Undid:", "Redid:", "Refused", "The"}
