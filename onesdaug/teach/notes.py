"""The file beside an enrolment that holds what it has no place for: checks, history and paths."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.files import key_of, write_atomically
from onesdaug.inputs.labels import class_key
from onesdaug.portable import located, portable
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.teach.labels import Check, Example, Labels, Layout, TaughtClass
from onesdaug.text import printable, read_json, unescaped

FORMAT_VERSION = 2
_MOST_STEPS, _MOST_REPLIES = 200, 100
_REMEDY = "Delete it, which loses the random check, the skips and the history, and no example."


class Step(Schema):
    """One action of the user's, as the entries that it changed."""

    id: str
    tab: str
    words: str
    """What to call it, such as `7 labels`."""
    before: Labels
    after: Labels


class Notes(Schema):
    """The labels, with how they came about and where their pictures are."""

    version: Literal[2] = 2
    labels: Labels = Labels()
    done: list[Step] = []
    undone: list[Step] = []
    pictures: dict[str, str] = {}
    """By id, the path of each picture that the labels or the history name, if it is known."""
    replies: dict[str, str] = {}
    """What the latest requests were told, by their ids, in case a reply is lost."""

    @classmethod
    def of(cls, enrolment: Enrolment, path: Path) -> Notes:
        """Read the notes of the enrolment at `path`. Where they differ, the enrolment wins."""
        notes = cls()
        if path.exists() and (file := notes_path(path)).exists():
            refuse_newer(file, data := read_json(file, _REMEDY), FORMAT_VERSION)
            is_first = isinstance(data, dict) and data.get("version") == 1
            origin = f"{file} is damaged. {_REMEDY} The fault"
            notes = (
                validate(_First, data, origin).upgraded()
                if is_first
                else validate(cls, data, origin)
            )
            notes = notes._with_paths(lambda stored: located(_as_path(stored), path.parent))
        labels = _reconciled(notes.labels, enrolment)
        if labels.taught == notes.labels.taught:
            return notes
        return notes.model_copy(update={"labels": labels, "done": [], "undone": []})

    def save(self, path: Path) -> None:
        """Write the notes of the enrolment at `path`, with no path that names this machine."""
        stored = self._with_paths(lambda picture: printable(portable(picture, path.parent)))
        write_atomically(notes_path(path), stored.model_dump_json())

    def with_step(self, id: str, tab: str, words: str, labels: Labels) -> Notes:
        """Return a copy in which a new action has led to these labels."""
        before, after = self.labels.difference(labels), labels.difference(self.labels)
        step = Step.model_construct(id=id, tab=tab, words=words, before=before, after=after)
        done = [*self.done, step][-_MOST_STEPS:]
        return self.model_copy(update={"labels": labels, "done": done, "undone": []})

    def undoing(self) -> Notes:
        """Return a copy without the last step."""
        *done, step = self.done
        labels = self.labels.replaced(step.after, step.before)
        return self.model_copy(
            update={"labels": labels, "done": done, "undone": [*self.undone, step]}
        )

    def redoing(self) -> Notes:
        """Return a copy with the last step that was undone."""
        *undone, step = self.undone
        labels = self.labels.replaced(step.before, step.after)
        return self.model_copy(
            update={"labels": labels, "done": [*self.done, step], "undone": undone}
        )

    def telling(self, request: str, words: str, pictures: dict[str, str]) -> Notes:
        """Return a copy that has this reply, and the paths of just the pictures that it names."""
        steps = (*self.done, *self.undone)
        ids = self.labels.ids.union(*(step.before.ids | step.after.ids for step in steps))
        known = {id: path for id, path in (self.pictures | pictures).items() if id in ids}
        replies = dict([*self.replies.items(), (request, words)][-_MOST_REPLIES:])
        return self.model_copy(update={"pictures": known, "replies": replies})

    def _with_paths(self, change: Callable[[str], str]) -> Notes:
        pictures = {id: change(path) for id, path in self.pictures.items()}
        return self.model_copy(update={"pictures": pictures})


class _First(Schema):
    """Version 1, which knew classes by their names."""

    version: Literal[1]
    classes: list[str]
    checks: dict[str, str]
    skipped: list[str]

    def upgraded(self) -> Notes:
        labels = Labels(
            classes={key_of(n): TaughtClass(n) for n in (*self.classes, *self.checks.values())},
            checks={id: Check(key_of(name), was_asked=True) for id, name in self.checks.items()},
            skipped=dict.fromkeys(self.skipped, True),
        )
        return Notes(labels=labels)


def notes_path(enrolment: Path) -> Path:
    """Return the file of an enrolment's notes."""
    return enrolment.with_name(f"{enrolment.name}.teach.json")


def given_labels(enrolment: Enrolment, path: Path) -> dict[str, str]:
    """Return the class that the user gave each picture in `teach`, by id, if it was ever used."""
    if not notes_path(path).exists():
        return {}
    labels = Notes.of(enrolment, path).labels
    names = {id: labels.name_of(key) for id in labels.ids if (key := labels.key_of(id))}
    return {id: name for id, name in names.items() if name in enrolment.counts}


def _as_path(stored: str) -> str:
    return unescaped(stored) if "\\" in stored else stored


def _reconciled(labels: Labels, enrolment: Enrolment) -> Labels:
    """Return the labels as the enrolment has them, since `enroll` may have changed that."""
    header, known = enrolment.header, {class_key(n): key for n, key in labels.key_by_name.items()}
    keys: dict[str, str] = {}
    for name in enrolment.counts:  # `enroll` may have added a class of ours in another case.
        same = labels.key_by_name.get(name) or known.get(class_key(name))
        is_taken = (
            same and labels.name_of(same) != name and labels.name_of(same) in enrolment.counts
        )
        keys[name] = key_of(name, *labels.classes) if is_taken or not same else same
    examples: dict[str, Any] = {}
    for one in header.examples:
        examples[one.id] = (*examples.get(one.id, ()), Example(keys[one.label], one.name))
    taught = {one.key for own in labels.examples.values() for one in own}
    waiting = {k: one for k, one in labels.classes.items() if not (k in taught or one.description)}
    classes = waiting | {k: TaughtClass(n, header.descriptions.get(n, "")) for n, k in keys.items()}
    keys = {one.name: key for key, one in classes.items()}
    # A picture that `enroll` has made an example can measure nothing.
    enrolled = examples.keys() - labels.examples.keys() if labels.examples else ()
    checks = {id: c for id, c in labels.checks.items() if c.key in classes and id not in enrolled}
    return labels.changed(
        classes=classes,
        examples=examples,
        checks=checks,
        skipped={id: True for id in labels.skipped if id not in examples},
        validation={one.id: keys[one.label] for one in header.validation if one.label in keys},
        layout=Layout(header.region, tuple(header.regions.items())),
    )
