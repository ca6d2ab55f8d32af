"""All that the user has said, as one value. A class is known by a key that outlasts its name."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.inputs.images.region import Region, Regions
from onesdaug.inputs.labels import class_key, classes_of
from onesdaug.schema import Schema


class TaughtClass(NamedTuple):
    """What a class is called, and any words that stand for that name."""

    name: str
    description: str = ""


class Example(NamedTuple):
    """The key of an example's class, and the name of its picture."""

    key: str
    name: str


class Check(NamedTuple):
    """The label of a picture that is kept for the random check."""

    key: str
    was_asked: bool
    """Whether the check asked for it. One that the user picked out counts only in its turn."""


class Layout(NamedTuple):
    """The one region that counts, or the named ones. With neither, the whole picture does."""

    region: Region | None = None
    regions: tuple[tuple[str, Region], ...] = ()

    @property
    def named(self) -> Regions:
        """The named regions."""
        return dict(self.regions)


class Labels(Schema):
    """The classes, the labels and the regions. Each change returns a copy."""

    classes: dict[str, TaughtClass] = {}
    examples: dict[str, tuple[Example, ...]] = {}
    """By a picture's id. An earlier enrolment may have one picture in several classes."""
    checks: dict[str, Check] = {}
    """By id. They teach nothing, so that they can measure."""
    skipped: dict[str, bool] = {}
    validation: dict[str, str] = {}
    """The class of each of the enrolment's validation images, by its id."""
    layout: Layout = Layout()

    def changed(self, **fields: Any) -> Labels:
        """Return a copy with these fields, which are not checked."""
        return Labels.model_construct(**{n: vars(self)[n] for n in Labels.model_fields} | fields)

    @cached_property
    def key_by_name(self) -> dict[str, str]:
        """Each class's key, by its name."""
        return {one.name: key for key, one in self.classes.items()}

    @property
    def taught(self) -> tuple[object, ...]:
        """The part that the enrolment holds."""
        return self.classes, self.examples, self.validation, self.layout

    @property
    def ids(self) -> set[str]:
        """The pictures that have a label or were skipped."""
        return {*self.examples, *self.checks, *self.skipped}

    def key_of(self, id: str) -> str | None:
        """Return the class that the user gave a picture, if any."""
        given = self.examples[id][0] if id in self.examples else self.checks.get(id)
        return given.key if given else None

    def name_of(self, key: str) -> str:
        """Return a class's name, or raise `InputError` if it is gone."""
        if key not in self.classes:
            raise InputError("That class has been removed or merged, perhaps in another tab.")
        return self.classes[key].name

    def namesake(self, name: str, without: str = "") -> tuple[str, str | None]:
        """Return how a name is spelt, and the key of any class that has it but for its case."""
        names = [one.name for key, one in self.classes.items() if key != without]
        name = classes_of([name], names)[name]
        if name in names:
            return name, self.key_by_name[name]
        if not 0 < len(name) <= limits.NAME_LENGTH:
            raise InputError(f"A class's name has 1 to {limits.NAME_LENGTH} characters.")
        if class_key(name) == UNKNOWN:
            raise InputError("`unknown` is the answer for a picture of no class. Choose another.")
        return name, None

    def with_class(self, name: str) -> tuple[Labels, str]:
        """Return a copy that has a class of this name, and its key."""
        name, key = self.namesake(name)
        if key:
            return self, key
        limits.check_size(len(self.classes) + 1, 0, "The enrolment")
        return self.with_text(key := secrets.token_hex(4), TaughtClass(name)), key

    def with_text(self, key: str, text: TaughtClass) -> Labels:
        """Return a copy in which a class has this name and description."""
        return self.changed(classes=self.classes | {key: text})

    def labelled(self, id: str, example: Example, check: Check | None = None) -> Labels:
        """Return a copy in which a picture is an example, or else a check.

        A check also teaches if its class has no other example.
        """
        rest = self.unlabelled([id])
        if check:
            rest = rest.changed(checks=rest.checks | {id: check})
            if any(one.key == check.key for own in rest.examples.values() for one in own):
                return rest
        return rest.changed(examples=rest.examples | {id: (example,)})

    def unlabelled(self, ids: Collection[str]) -> Labels:
        """Return a copy in which these pictures have no label, and are not skipped."""
        return self.changed(**{name: _less(vars(self)[name], ids) for name in _BY_PICTURE})

    def skipping(self, ids: Collection[str]) -> Labels:
        """Return a copy in which those that have no label are not asked about again."""
        return self.changed(skipped=self.skipped | {id: True for id in ids if not self.key_of(id)})

    def merged(self, key: str, into: str) -> Labels:
        """Return a copy in which one class has joined another, with its description."""
        texts = dict.fromkeys(self.classes[one].description for one in (into, key))
        both = self.classes[into]._replace(description="; ".join(filter(None, texts)))
        return self.with_text(into, both)._reclassed(key, into)

    def without(self, key: str) -> Labels:
        """Return a copy without a class and its labels."""
        return self._reclassed(key, None)

    def renamed(self, pictures: Mapping[str, tuple[str, Callable[[str], str]]]) -> Labels:
        """Return a copy in which some pictures have other ids, and their examples other names."""
        moved = {
            name: {
                pictures[id][0] if id in pictures else id: v for id, v in vars(self)[name].items()
            }
            for name in _BY_PICTURE
        }
        for id, rename in pictures.values():
            if own := moved["examples"].get(id):
                moved["examples"][id] = tuple(one._replace(name=rename(one.name)) for one in own)
        return self.changed(**moved)

    def is_like(self, other: Labels) -> bool:
        """Return whether both say the same."""
        return all(vars(self)[name] == vars(other)[name] for name in Labels.model_fields)

    def difference(self, other: Labels) -> Labels:
        """Return the entries that `other` lacks or has otherwise, with this layout."""
        return self.changed(
            **{
                name: {k: v for k, v in vars(self)[name].items() if vars(other)[name].get(k) != v}
                for name in _TABLES
            }
        )

    def replaced(self, old: Labels, new: Labels) -> Labels:
        """Return a copy with the entries of `new` in the place of those of `old`."""
        tables = {n: _less(vars(self)[n], vars(old)[n]) | vars(new)[n] for n in _TABLES}
        return self.changed(**tables, layout=new.layout)

    def _reclassed(self, old: str, new: str | None) -> Labels:
        def moved(*entries: Any) -> tuple[Any, ...]:
            kept = (one for one in entries if new or one.key != old)
            return tuple({one._replace(key=new) if one.key == old else one: 0 for one in kept})

        keys = {id: new if key == old else key for id, key in self.validation.items()}
        return self.changed(
            classes=_less(self.classes, [old]),
            examples={id: kept for id, own in self.examples.items() if (kept := moved(*own))},
            checks={id: kept[0] for id, one in self.checks.items() if (kept := moved(one))},
            validation={id: key for id, key in keys.items() if key},
        )


_BY_PICTURE = ("examples", "checks", "skipped")
_TABLES = ("classes", *_BY_PICTURE, "validation")


def _less(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
