"""What the user can do. One action is one change, which is undone and redone whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from onesdaug import limits
from onesdaug.classifier import class_names
from onesdaug.errors import InputError
from onesdaug.inputs.images.region import (
    Region,
    Regions,
    checked_region,
    part_name,
    split_part,
    with_region,
)
from onesdaug.teach.labels import Check, Example, Labels, Layout, TaughtClass
from onesdaug.teach.notes import Notes
from onesdaug.teach.session import Session, lost_pictures
from onesdaug.teach.sorted_heap import SortedHeap
from onesdaug.text import storable

Shots = Callable[[str], tuple[bytes, str]]
"""Gives the JPEG and the name of a frame that the page has shown, by its token."""
NOT_SAVED = "The last change did not arrive, and was not saved."
_Text = Annotated[str, Field(max_length=limits.DESCRIPTION_LENGTH)]
_Word = Annotated[str, Field(min_length=1, max_length=64, pattern=r"^[\w-]+$")]
_SMALLEST = 0.01
"""The least width and height of a region that is drawn, as a share of the picture's."""


class QuestionError(InputError):
    """An action needs the user's consent. The page sends it again with the fields of `consent`."""

    def __init__(self, question: str, **consent: object) -> None:
        super().__init__(question)
        self.consent = consent


class Target(BaseModel):
    """A picture that was on the screen: one that has an id, or a region of a shown frame."""

    id: str = ""
    shot: str = ""
    edges: Region | None = None
    guess: str = ""
    """The class that was shown as its guess, if that is what the user accepts."""


class Box(BaseModel):
    """A region as it was drawn. `was` is its edges before, if it is not new."""

    name: _Text
    edges: Region
    was: Region | None = None


class Action(BaseModel):
    """One request of the page. Each kind of action reads the fields that it needs."""

    id: _Word
    """It names the request, so that one whose reply is lost can be asked about."""
    tab: _Word
    kind: Literal[
        "label", "skip", "unlabel", "add", "edit", "remove", "regions", "undo", "redo", "settle"
    ]
    targets: list[Target] = Field([], max_length=limits.REGIONS)
    is_check: bool = False
    """Whether the label answers a question of the random check."""
    key: str = ""
    name: _Text | None = None
    description: _Text | None = None
    was: TaughtClass | None = None
    """The class as the page showed it when the user began to edit it."""
    merge: bool = False
    boxes: list[Box] = Field([], max_length=limits.REGIONS)
    recut: bool = True
    step: str = ""
    """For undo and redo, another tab's step that the user has agreed to."""


@dataclass
class Reply:
    """What was done, in words, and the pictures that it was done to."""

    words: str
    ids: list[str] = field(default_factory=list)


def act(session: Session, shots: Shots, action: Action) -> Reply:
    """Do an action once, however often it is sent. `settle` asks what became of a request."""
    with session.changing:
        now = session.now()
        if action.id in now.notes.replies:
            return Reply(now.notes.replies[action.id])
        change = _Change(session, now, shots, action)
        notes, reply = change.outcome()
        session.commit(notes.telling(action.id, reply.words, change.pictures))
        return reply


class _Change:
    """Works out the notes after one action. The methods that are named for a kind give labels."""

    def __init__(self, session: Session, now: SortedHeap, shots: Shots, action: Action) -> None:
        self._session, self._now, self._shots, self._action = session, now, shots, action
        self._labels = now.notes.labels
        self.pictures: dict[str, str] = {}
        """The path of each picture that has been met, by id."""

    def outcome(self) -> tuple[Notes, Reply]:
        action, notes = self._action, self._now.notes
        if action.kind == "settle":
            return notes, Reply(NOT_SAVED)
        if action.kind in ("undo", "redo"):
            return self._travelled(is_back=action.kind == "undo")
        labels, words = getattr(self, f"_{action.kind}")()
        if labels.is_like(self._labels):
            return notes, Reply("Nothing has changed.")
        notes = notes.with_step(action.id, action.tab, words, labels)
        return notes, Reply(f"Saved: {words}.", [*notes.done[-1].after.ids])

    def _travelled(self, *, is_back: bool) -> tuple[Notes, Reply]:
        action, notes = self._action, self._now.notes
        if not (steps := notes.done if is_back else notes.undone):
            return notes, Reply(f"There is nothing to {action.kind}.")
        step = steps[-1]
        if step.id != action.step and (action.step or step.tab != action.tab):
            question = f"{action.kind.title()} a change from another tab: {step.words}?"
            raise QuestionError(question, step=step.id)
        ids = [*{**step.after.examples, **step.after.checks, **step.after.skipped}]
        if is_back:
            return notes.undoing(), Reply(f"Undid: {step.words}.", ids)
        return notes.redoing(), Reply(f"Redid: {step.words}.")

    def _label(self) -> tuple[Labels, str]:
        action, labels, now, given = self._action, self._labels, self._now, list[str]()
        chosen = action.key
        if action.name is not None:
            labels, chosen = labels.with_class(action.name)
        for target in action.targets:
            labels.name_of(key := chosen or target.guess)
            id, name = self._met(target)
            if labels.key_of(id) == key or (labels.key_of(id) and not chosen):
                continue  # A guess never replaces a label.
            check = None
            if id in labels.checks or (id in now.drawn and not target.shot):
                earlier = labels.checks.get(id)
                check = Check(key, earlier.was_asked if earlier else action.is_check)
            labels = labels.labelled(id, Example(key, name), check)
            given.append(key)
        if not given:
            return self._labels, ""
        words = f"{len(given):,} label{'s' * (len(given) > 1)}"
        if len(set(given)) == 1:
            new = "" if given[0] in self._labels.classes else "the new class "
            words += f" of {new}“{labels.name_of(given[0])}”"
        return labels, words

    def _met(self, target: Target) -> tuple[str, str]:
        """Return a target's id and name, and see to it that its picture lasts."""
        pictures, labels = self._session.pictures, self._labels
        if target.shot:
            edges = target.edges if self._now.classifier.regions else None
            jpeg, name = self._shots(target.shot)
            path = part_name(pictures.save_frame(jpeg, name), edges)
            self.pictures[id := pictures.id_of(path)] = path
            return id, part_name(name, edges)
        if (row := self._now.row_of(target.id)) is not None:
            self.pictures[target.id] = pictures.keep(image := self._now.images[row])
            return target.id, image.name
        if target.id in labels.examples:
            return target.id, labels.examples[target.id][0].name
        if target.id in labels.checks:
            return target.id, Path(self._now.notes.pictures.get(target.id, target.id)).name
        raise InputError("That picture is no longer in the heap.")

    def _skip(self) -> tuple[Labels, str]:
        labels = self._labels.skipping([one.id for one in self._action.targets if one.id])
        count = len(labels.skipped) - len(self._labels.skipped)
        return labels, f"{count:,} skip{'s' * (count > 1)}"

    def _unlabel(self) -> tuple[Labels, str]:
        ids = [one.id for one in self._action.targets if self._labels.key_of(one.id)]
        return self._labels.unlabelled(
            ids
        ), f"the removal of {len(ids):,} label{'s' * (len(ids) > 1)}"

    def _add(self) -> tuple[Labels, str]:
        labels, key = self._labels.with_class(self._action.name or "")
        return labels, f"the new class “{labels.name_of(key)}”"

    def _remove(self) -> tuple[Labels, str]:
        name = self._labels.name_of(self._action.key)
        return self._labels.without(self._action.key), f"the removal of the class “{name}”"

    def _edit(self) -> tuple[Labels, str]:
        """Change just what the user changed, so that what another tab has done is not lost."""
        action, labels, key = self._action, self._labels, self._action.key
        labels.name_of(key)
        old = labels.classes[key]
        was, text, words = action.was or old, old, f"the description of “{old.name}”"
        if action.description is not None and action.description.strip() != was.description:
            if old.description != was.description:
                raise InputError(f"Another tab has just described it as “{old.description}”.")
            classifier = self._now.classifier
            if not class_names.are_used(classifier.enrolment, classifier.bundle):
                raise InputError("This enrolment does not read names, so it takes no description.")
            text = text._replace(description=storable(action.description.strip()))
        if action.name is None or action.name == was.name:
            return labels.with_text(key, text), words
        name, other = labels.namesake(action.name, without=key)
        if not other:
            text = text._replace(name=name)
            return labels.with_text(key, text), f"the renaming of “{old.name}” to “{name}”"
        if not action.merge:
            raise QuestionError(
                f"There is a class “{name}”. Merge “{old.name}” into it?", merge=True
            )
        merged = labels.with_text(key, text).merged(key, other)
        return merged, f"the merging of “{old.name}” into “{name}”"

    def _regions(self) -> tuple[Labels, str]:
        if self._session.has_fixed_regions:
            raise InputError(
                "The regions come from the file given as --regions. Change them there."
            )
        boxes, before = self._action.boxes, self._labels.layout
        for left, top, right, bottom in (box.edges for box in boxes):
            if min(right - left, bottom - top) < _SMALLEST:
                raise InputError("A region must be at least 1% of the picture each way.")
        if len(boxes) > 1 or (boxes and boxes[0].name.strip()):
            named: Regions = {}
            for box in boxes:
                named = with_region(named, box.name, [round(edge, 6) for edge in box.edges])
            moves: dict[Region | None, Region] = {
                b.was: b.edges for b in boxes if b.was and self._action.recut
            }
            if before.region:  # Each example is from now on a region of its picture.
                moves = {None: moves.get(before.region, before.region)}
            elif len(boxes) == 1 and not before.regions and self._action.recut:
                moves = {None: boxes[0].edges}
            layout = Layout(None, tuple(named.items()))
            return self._recut(moves).changed(layout=layout), "the change of regions"
        if any(split_part(one.name)[1] for own in self._labels.examples.values() for one in own):
            raise InputError("The examples are of named regions, so keep at least one with a name.")
        layout = Layout(checked_region(boxes[0].edges if boxes else None))
        return self._labels.changed(layout=layout), "the change of region"

    def _recut(self, moves: dict[Region | None, Region]) -> Labels:
        """Return the labels with each picture that was cut at some edges now cut at others."""
        labels, notes, renamed = self._labels, self._now.notes, {}
        for id in labels.ids:
            name = (
                labels.examples[id][0].name if id in labels.examples else notes.pictures.get(id, "")
            )
            old = split_part(name)[1]
            if (edges := moves.get(old, old)) == old:
                continue
            if path := self._lasting_path(id):
                path = part_name(split_part(path)[0], edges)
                self.pictures[new := self._session.pictures.id_of(path)] = path
                renamed[id] = new, partial(_cut_name, edges)
            elif id in labels.examples:
                raise lost_pictures([id], labels)
        return labels.renamed(renamed)

    def _lasting_path(self, id: str) -> str | None:
        if (row := self._now.row_of(id)) is not None:
            return self._session.pictures.keep(self._now.images[row])
        return self._session.picture_of(id)


def _cut_name(edges: Region | None, name: str) -> str:
    return part_name(split_part(name)[0], edges)
