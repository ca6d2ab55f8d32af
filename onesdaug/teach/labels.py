"""All that the user has said about a heap, as values that can be compared and undone."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from onesdaug import limits
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.files import write_atomically
from onesdaug.inputs.labels import class_key, classes_of
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import read_json


class _Notes(Schema):
    """What an enrolment has no place for, which is kept in a file beside it."""

    version: Literal[1] = 1
    classes: list[str]
    checks: dict[str, str]
    skipped: list[str]


def notes_path(enrolment: Path) -> Path:
    """Return the file of an enrolment's notes."""
    return enrolment.with_name(f"{enrolment.name}.teach.json")


@dataclass(frozen=True)
class Labels:
    """The classes and the labels. Each change returns a copy."""

    classes: dict[str, str]
    """Each class's description, or "", in the order in which they were made."""
    examples: dict[str, tuple[EnrolledExample, ...]]
    """By an image's id. An earlier enrolment may have one image in several classes."""
    validation: dict[int, EnrolledExample]
    """An earlier enrolment's validation images, by their rows."""
    checks: dict[str, str]
    """By id, the labels of the random check. They teach nothing, so that they can measure."""
    skipped: dict[str, bool]

    @classmethod
    def of(cls, enrolment: Enrolment, path: Path) -> Labels:
        """Read them from an enrolment, and from its notes if it has any."""
        header, notes = enrolment.header, _Notes(classes=[], checks={}, skipped=[])
        if path.exists() and (file := notes_path(path)).exists():
            data = read_json(file, "Delete it, which loses only the random check and the skips.")
            refuse_newer(file, data, 1)
            notes = validate(_Notes, data, f"{file} is damaged; delete it")
        examples: dict[str, tuple[EnrolledExample, ...]] = {}
        for entry in header.examples:
            examples[entry.id] = (*examples.get(entry.id, ()), entry)
        # Since the notes were saved, `enroll` may have added one of their classes in another case.
        enrolled = {class_key(name): name for name in enrolment.counts}
        spelt = {
            n: enrolled.get(class_key(n), n) for n in notes.classes if n not in enrolment.counts
        }
        names = [spelt.get(name, name) for name in (*notes.classes, *enrolment.counts)]
        return cls(
            {name: header.descriptions.get(name, "") for name in names},
            examples,
            dict(enumerate(header.validation)),
            {id: spelt.get(label, label) for id, label in notes.checks.items()},
            dict.fromkeys(notes.skipped, True),
        )

    def save_notes(self, path: Path) -> None:
        """Write the notes that go with the enrolment at `path`."""
        notes = _Notes(classes=[*self.classes], checks=self.checks, skipped=[*self.skipped])
        write_atomically(notes_path(path), notes.model_dump_json())

    def label_of(self, id: str) -> str | None:
        """Return the label that the user gave an image, if any."""
        return self.examples[id][0].label if id in self.examples else self.checks.get(id)

    def with_class(self, name: str) -> tuple[Labels, str]:
        """Return a copy that has this class, and its name. Case and spacing do not count."""
        if (name := classes_of([name], self.classes)[name]) not in self.classes:
            _check(name)
        limits.check_size(len({*self.classes, name}), 0, "The enrolment")
        return replace(self, classes=self.classes | {name: self.classes.get(name, "")}), name

    def labelled(self, images: dict[str, str], label: str, *, as_check: bool) -> Labels:
        """Return a copy in which these images, given as file names by id, have this label.

        An image of the random check stays in it. It also teaches if it is its class's first.
        """
        grown, label = self.with_class(label)
        examples, checks = dict(self.examples), dict(self.checks)
        is_taught = any(one.label == label for own in examples.values() for one in own)
        for id, name in images.items():
            if id in checks or (as_check and id not in examples):
                checks[id] = label
            if id not in checks or id in examples or not is_taught:
                examples[id], is_taught = (EnrolledExample.of(label, name, id),), True
        return replace(grown, examples=examples, checks=checks, skipped=_less(self.skipped, images))

    def skipping(self, ids: Collection[str]) -> Labels:
        """Return a copy in which these images have no label, and are not asked about again."""
        return replace(
            self,
            examples=_less(self.examples, ids),
            checks=_less(self.checks, ids),
            skipped=self.skipped | dict.fromkeys(ids, True),
        )

    def edited(self, name: str, new_name: str, description: str) -> Labels:
        """Return a copy with a class renamed and described. Another class's name merges the two."""
        others = replace(self, classes=_less(self.classes, [self._known(name)]))
        _, new_name = (self if new_name == name else others).with_class(new_name)
        if new_name in others.classes:
            classes = others.classes
        else:
            classes = {
                new_name if one == name else one: description.strip() if one == name else words
                for one, words in self.classes.items()
            }
        return self._relabelled(classes, lambda label: new_name if label == name else label)

    def without(self, name: str) -> Labels:
        """Return a copy without a class and its labels."""
        classes = _less(self.classes, [self._known(name)])
        return self._relabelled(classes, lambda label: None if label == name else label)

    def undoing(self, before: Labels, after: Labels) -> Labels:
        """Return a copy without one earlier change, keeping all that was changed since."""
        parts = {}
        for name in (one.name for one in fields(self)):
            now, old, new = (getattr(labels, name) for labels in (self, before, after))
            parts[name] = {
                key: value
                for key in {**old, **now}
                if (value := (old if now.get(key) == new.get(key) else now).get(key)) is not None
            }
        undone = Labels(**parts)
        used = [one.label for own in undone.examples.values() for one in own]
        kept = {n: self.classes.get(n, "") for n in (*used, *undone.checks.values())}
        return replace(undone, classes=undone.classes | _less(kept, undone.classes))

    def _known(self, name: str) -> str:
        if name not in self.classes:
            raise InputError(
                f"There is no class {name!r} any more. Another tab may have changed it."
            )
        return name

    def _relabelled(self, classes: dict[str, str], change: Callable[[str], str | None]) -> Labels:
        def moved(*entries: EnrolledExample) -> tuple[EnrolledExample, ...]:
            found = [(one, change(one.label)) for one in entries]
            return tuple({one.model_copy(update={"label": to}): 0 for one, to in found if to})

        return Labels(
            classes,
            {id: kept for id, own in self.examples.items() if (kept := moved(*own))},
            {row: kept[0] for row, one in self.validation.items() if (kept := moved(one))},
            {id: to for id, label in self.checks.items() if (to := change(label))},
            self.skipped,
        )


def _less(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _check(name: str) -> None:
    if not 0 < len(name) <= limits.NAME_LENGTH:
        raise InputError(f"A class's name has 1 to {limits.NAME_LENGTH} characters.")
    if class_key(name) == UNKNOWN:
        raise InputError("`unknown` is the answer for an image of no class. Choose another name.")
