"""Labelled examples as features: made once, changed without redoing the rest, kept in a file."""

from __future__ import annotations

import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from onesdaug import limits
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.enrolment_file import (
    REMEDY,
    EnrolledExample,
    EnrolmentHeader,
    read_enrolment,
    write_enrolment,
)
from onesdaug.classifier.light_views import EncodedViews, first_of_each_class, safe_light_views
from onesdaug.errors import InputError, option
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.examples import NamedExamples
from onesdaug.fewshot.unknown import checked_threshold
from onesdaug.files import open_limited, staged
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.labels import Classes, classes_of
from onesdaug.portable import bare, located, portable
from onesdaug.schema import validate
from onesdaug.settings import SCORING
from onesdaug.text import storable

log = logging.getLogger(__name__)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True, eq=False)
class EncodedExamples:
    """New examples with their features, ready to join an enrolment."""

    entries: list[EnrolledExample]
    features: np.ndarray
    precision: str | None
    names: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The vector of each class's name, where names are used."""
    references: np.ndarray | None = None
    """The features of the reference pictures, if the enrolment lacked them."""
    light_views: Mapping[str, EncodedViews] = field(default_factory=dict)
    """The light views of some of the examples, by id."""

    def renamed(self, label: str) -> EncodedExamples:
        """Return a copy in which these examples, which are of one class, have this label."""
        old = self.entries[0].label
        entries = [entry.model_copy(update={"label": label}) for entry in self.entries]
        names = {name: vector for name, vector in self.names.items() if name != old}
        return self if label == old else replace(self, entries=entries, names=names)


@dataclass(frozen=True, eq=False)
class Enrolment:
    """Labelled examples with their features. It is immutable: each change returns a new one."""

    header: EnrolmentHeader
    features: np.ndarray
    """(examples, 1 + views, width), in the order of the header's examples."""
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The other arrays that `EnrolmentHeader.shapes` names."""

    @classmethod
    def empty(cls, bundle: Bundle, settings: Settings) -> Enrolment:
        """Make an enrolment with no examples, for this bundle and these settings."""
        header = EnrolmentHeader(
            encoder=bundle.encoder_key,
            generator=bundle.generator_key if settings.views else None,
            encoder_name=storable(bare(bundle.manifest.recipe.encoder.model)),
            settings=settings,
            width=bundle.width,
            examples=[],
        )
        return cls(header, np.zeros((0, 1 + settings.views, bundle.width), np.float32))

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of examples of each class, in order of name. A described class may have 0."""
        counts = Counter(entry.label for entry in self.header.examples)
        return {name: counts[name] for name in sorted({*counts, *self.header.descriptions})}

    @cached_property
    def rows(self) -> dict[str, int]:
        """The row of `features` for each example's id."""
        return {entry.id: row for row, entry in enumerate(self.header.examples)}

    @property
    def name_vectors(self) -> dict[str, np.ndarray]:
        """The vector of each class's name or description, for the classes that have one."""
        return dict(zip(self.header.named, self.arrays.get("names", ()), strict=False))

    def with_names(self, vectors: Mapping[str, np.ndarray]) -> Enrolment:
        """Return a copy with these vectors of names too, and with none for a class that is gone."""
        known = {**self.name_vectors, **vectors}
        if not known:
            return self
        named = [name for name in self.counts if name in known]
        return self.with_array("names", np.array([known[name] for name in named]), named=named)

    @property
    def light_views(self) -> dict[str, EncodedViews]:
        """The stored light views, by the example's id."""
        arrays = (self.arrays.get(name, ()) for name in ("light_views", "fingerprints"))
        return dict(zip(self.header.light_views, map(EncodedViews, *arrays), strict=False))

    def with_light_views(self, more: Mapping[str, EncodedViews]) -> Enrolment:
        """Return a copy that keeps, of its own and these, the views of each class's first few."""
        known = {**more, **self.light_views}
        having = (entry for entry in self.header.examples if entry.id in known) if known else ()
        ids = list(dict.fromkeys(entry.id for entry in first_of_each_class(having)))
        if ids == self.header.light_views:
            return self
        lit = self.with_array("light_views", np.array([known[id].features for id in ids]))
        fingerprints = np.array([known[id].fingerprint for id in ids])
        return lit.with_array("fingerprints", fingerprints, light_views=ids)

    def lacking_light_views(self, among: Collection[str]) -> list[str]:
        """Return those of these ids that should get light views, for every class to have enough."""
        if not self.header.settings.has_light_views:
            return []
        examples, stored = self.header.examples, set(self.header.light_views)
        having = [entry for entry in examples if entry.id in stored]
        others = [entry for entry in examples if entry.id in among and entry.id not in stored]
        return [one.id for one in first_of_each_class(having + others) if one.id not in stored]

    def with_array(self, name: str, array: np.ndarray, **fields: object) -> Enrolment:
        """Return a copy with one of `arrays` replaced, and the header fields that size it."""
        return replace(self.with_header(**fields), arrays={**self.arrays, name: array})

    def check(self, bundle: Bundle, origin: object, *, adding: bool = False) -> None:
        """Refuse a bundle with another encoder or, if `adding`, another generator.

        Features of two encoders cannot be compared, nor views of two generators mixed.
        """
        if (self.header.encoder, self.header.width) != (bundle.encoder_key, bundle.width):
            raise InputError(
                f"{origin} was made with another encoder ({self.header.encoder_name}) than that of "
                f"{bundle.folder} ({bundle.manifest.recipe.encoder.model}): the weights or the "
                f"preprocessing differ. Give the {option('bundle')} that made it, or enrol "
                "again."
            )
        if adding and self.header.generator not in (None, bundle.generator_key):
            raise InputError(
                f"The views in {origin} came from another generator than that of {bundle.folder}. "
                f"Add to it with the {option('bundle')} that made it, or enrol all its images "
                "again."
            )

    def settings_for(
        self, bundle: Bundle, origin: object, changes: Mapping[str, object]
    ) -> Settings:
        """Check the bundle, and return the settings for queries: the file's, with `changes`."""
        self.check(bundle, origin)
        stored = self.header.query_settings or self.header.settings
        settings = bundle.settings(stored.model_dump(), **changes)
        if settings.views and self.header.generator not in (None, bundle.generator_key):
            log.warning(
                f"The views in {origin} came from another generator than that of {bundle.folder}, "
                f"which can cost accuracy. Enrol again, or give {option('views', 0)}."
            )
        if settings.names and not stored.names and self.counts.keys() - set(self.header.named):
            log.warning(f"{origin} was enrolled without names. Enrol with {option('names')}.")
        return settings

    def rescored(self, changes: Mapping[str, object], origin: object) -> Enrolment:
        """Return a copy with other scoring settings. Those that shaped the features are fixed."""
        before, after = self.header.settings, self.header.settings.replace(**changes)
        for name in changes.keys() - SCORING:
            if getattr(before, name) != getattr(after, name):
                raise InputError(
                    f"{origin} was made with {name.replace('_', '-')} {getattr(before, name)}, and "
                    "all its examples must be alike. Leave that option out, or enrol them all "
                    "again with --replace."
                )
        return self.queried_with((self.header.query_settings or before).replace(**changes))

    def queried_with(self, settings: Settings) -> Enrolment:
        """Return a copy that stores `settings` as those for its queries."""
        own = self.header.settings.replace(**settings.model_dump(include=set(SCORING)))
        return self.with_header(settings=own, query_settings=None if own == settings else settings)

    def with_defaults(
        self, *, threshold: object, bit_depth: int | None, accept: float | None = None
    ) -> Enrolment:
        """Return a copy that stores these defaults for a run, or raise if one is invalid."""
        changed = self if accept == self.header.accept else self.with_header()
        threshold = checked_threshold("auto" if threshold is None else threshold)
        return changed.validated(threshold=threshold, accept=accept, bit_depth=bit_depth)

    def with_region(self, region: Region | None, origin: object) -> Enrolment:
        """Return a copy with this region, unless it has features that were made with another."""
        header = self.header
        if region != header.region and (header.examples or header.unlabelled or header.validation):
            raise InputError(
                f"{origin} was made with another region, and all its examples must be alike. "
                "Leave --region out, or enrol them all again with --replace."
            )
        if region == header.region:
            return self
        return self.with_header(region=region, shrinks_first=False)

    def with_folders(self, classes: Classes) -> Enrolment:
        """Return a copy that records the folders of these examples, so a report can show them."""
        folders = dict(self.header.folders)
        for label, paths in classes.items():
            new = {storable(str(folder.absolute())) for folder in {path.parent for path in paths}}
            folders[label] = sorted({*folders.get(label, ()), *new})
        return self.with_header(folders=folders)

    def with_references(self, features: np.ndarray) -> Enrolment:
        """Return a copy with these features of the reference pictures, unless it has some."""
        if self.header.references:
            return self
        return self.with_array("references", features, references=len(features))

    def with_unlabelled(self, features: Sequence[np.ndarray]) -> Enrolment:
        """Return a copy whose unlabelled images are those with these features."""
        # Copies of one image would be each other's only neighbours.
        pool = np.unique(np.reshape(features, (-1, self.header.width)), axis=0)
        return self.with_array("unlabelled", pool.astype(np.float32), unlabelled=len(pool))

    def with_validation(self, found: EncodedExamples) -> Enrolment:
        """Return a copy whose validation images are these."""
        entries, examples = found.entries, {entry.id for entry in self.header.examples}
        others = [entry for entry in entries if not self.counts.get(entry.label)]
        copies = [entry for entry in entries if entry.id in examples]
        if len({*others, *copies}) == len(set(entries)):
            raise InputError(
                "No validation image can be used: each is an example too, or is of a class that "
                "has no examples. Give other photos, with the examples' class names."
            )
        if others:
            log.warning(
                f"{len(others):,} validation images are of classes that have no examples, such as "
                f"{others[0].label!r}. They are not used while that is so."
            )
        if copies:
            log.warning(
                f"{len(copies):,} validation images are examples too, such as {copies[0].label}/"
                f"{copies[0].name}. They are not used for validation."
            )
        return self.with_array("validation", found.features, validation=entries)

    def validated(self, **fields: object) -> Enrolment:
        """Return a copy with these fields of the header replaced, or raise if one is invalid."""
        # Descriptions are left out, since a new one has no vector until its class is encoded.
        given = dict(self.header) | fields | {"descriptions": {}}
        checked = validate(EnrolmentHeader, given, "Invalid setting")
        update = {name: getattr(checked, name) for name in fields}
        return replace(self, header=self.header.model_copy(update=update))

    def listing(self) -> dict[str, list[dict[str, str]]]:
        """Return the name and id of each example, by class."""
        classes: dict[str, list[dict[str, str]]] = {label: [] for label in self.counts}
        for entry in self.header.examples:
            classes[entry.label].append({"name": entry.name, "id": entry.id})
        return classes

    def with_header(self, **fields: object) -> Enrolment:
        """Return a copy with no fit, and with these fields of the header, which are not checked."""
        return replace(self, header=self.header.model_copy(update={"fit": None} | fields))

    def joined(self, additions: Sequence[EncodedExamples]) -> Enrolment:
        """Return a copy with these examples too, less any that are here already.

        An image that is here under another label moves to its new one.
        """
        views = {id: features for one in additions for id, features in one.light_views.items()}
        grown = self._joined(additions)
        return grown.with_light_views(views) if views else grown

    def _joined(self, additions: Sequence[EncodedExamples]) -> Enrolment:
        new = {
            entry: features
            for one in additions
            for entry, features in zip(one.entries, one.features, strict=True)
        }
        if shared := {entry.id for entry in new if entry.id in self.rows}:
            given = {(entry.id, entry.label) for entry in new}
            old = [
                e for e in self.header.examples if e.id in shared and (e.id, e.label) not in given
            ]
            if old:
                now = next(entry.label for entry in new if entry.id == old[0].id)
                log.info(
                    f"Moved to another class, as now labelled: {len(old):,} of the earlier "
                    f"examples, such as {old[0].label}/{old[0].name} to {now}."
                )
                gone = set(old)
                return self._where(lambda entry: entry not in gone)._joined(additions)
            for entry in (entry for entry in self.header.examples if entry.id in shared):
                new.pop(entry, None)
        if not new:
            return self
        first, counts = len(self.features), Counter(self.counts)
        counts.update(entry.label for entry in new)
        limits.check_size(len(counts), first + len(new), "The enrolment")
        header = self.with_header(
            examples=[*self.header.examples, *new],
            integer_labels=self.header.integer_labels and all(map(_INTEGER.fullmatch, counts)),
            precision=_all_precisions(self.header, additions),
        ).header
        features = np.concatenate([self.features, np.array(list(new.values()))])
        grown = Enrolment(header, features, self.arrays)
        # Fill in the cached properties, which would otherwise visit every example again.
        vars(grown)["counts"] = dict(sorted(counts.items()))
        vars(grown)["rows"] = self.rows | {e.id: row for row, e in enumerate(new, first)}
        return grown

    def without(self, label: str, examples: Collection[str] = ()) -> Enrolment:
        """Return a copy without a class, or without only its `examples`, given by name or id."""
        label = classes_of([label], self.counts)[label]
        _expect(label, list(self.counts), "class")
        members = [entry for entry in self.header.examples if entry.label == label]
        for example in examples:
            _expect(example, [n for e in members for n in (e.name, e.id)], f"example of {label!r}")
            if len(ids := sorted({e.id for e in members if e.name == example})) > 1:
                raise InputError(
                    f"{len(ids):,} examples of {label!r} are named {example!r}, so none was "
                    f"removed. Give the id of one in the place of its name: {', '.join(ids[:20])}."
                )
        described = {n: t for n, t in self.header.descriptions.items() if examples or n != label}
        rest = self.with_header(descriptions=described)._where(
            lambda e: e.label != label or bool(examples and {e.name, e.id}.isdisjoint(examples))
        )
        folders = {name: one for name, one in self.header.folders.items() if rest.counts.get(name)}
        return rest.with_names({}).with_header(folders=folders)

    def without_examples(self) -> Enrolment:
        """Return a copy with no examples, and all else that it has."""
        return self._where(lambda entry: False)

    def is_made_like(self, other: Enrolment) -> bool:
        """Return whether both give an image the same features."""
        ours, theirs = (
            (
                *(header.encoder, header.precision, header.region, header.shrinks_first),
                *(header.generator, header.settings.views, header.settings.of_views),
            )
            for header in (self.header, other.header)
        )
        return ours == theirs

    def features_of(self, id: str) -> np.ndarray | None:
        """Return the stored features of the image with this id, if it is an example."""
        return self.features[self.rows[id]] if id in self.rows else None

    def named_examples(self, settings: Settings) -> NamedExamples:
        """Return what a head learns from. The fit is left out if `settings` score differently."""
        header, arrays = self.header, self.arrays
        fit = header.fit if settings.scores_like(header.settings) else None
        unseen = [row for row, entry in enumerate(header.validation) if entry.id not in self.rows]
        checks = [header.validation[row].label for row in unseen]
        return NamedExamples(
            self.features,
            [entry.label for entry in header.examples],
            [entry.name for entry in header.examples],
            self.counts,
            self.name_vectors,
            arrays["unlabelled"] if header.unlabelled else None,
            NamedExamples(arrays["validation"][unseen], checks) if checks else None,
            header.accept,
            fit,
            arrays["shifts"] if fit and fit.unlabelled else None,
            arrays.get("references"),
            self._safe_light_views() if settings.has_light_views and header.light_views else None,
        )

    def _safe_light_views(self) -> LightViews:
        owners = np.array([self.rows[id] for id in self.header.light_views])
        labels = np.array([self.header.examples[row].label for row in owners])
        stored = self.arrays["light_views"], self.arrays["fingerprints"]
        return safe_light_views(owners, labels, self.features[owners, 0], *stored)

    def to_bytes(self) -> bytes:
        """Return the content of its file: a zip of the header and the arrays."""
        file = io.BytesIO()
        self._write(file, bare)
        return file.getvalue()

    def save(self, path: Path) -> None:
        """Write its file, whole or not at all. A user's file is saved by `LockedEnrolment`."""
        with staged(path) as scratch, scratch.open("wb") as file:
            self._write(file, lambda folder: portable(folder, path.parent))

    @classmethod
    def load(cls, path: Path) -> Enrolment:
        """Read a file that `save` wrote."""
        try:
            with open_limited(path, limits.ENROLMENT_BYTES) as file:
                data = file.read()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}. {REMEDY}") from error
        stored = cls.from_bytes(data, path)
        return replace(stored, header=stored._placed(lambda one: located(one, path.parent)))

    @classmethod
    def from_bytes(cls, data: bytes, origin: object) -> Enrolment:
        """Parse what `to_bytes` returned. `origin` names the data in an error."""
        header, arrays = read_enrolment(data, origin)
        return cls(header, arrays.pop("features"), arrays)

    def _placed(self, change: Callable[[str], str]) -> EnrolmentHeader:
        """Return the header with the examples' folders changed, and no other path."""
        header = self.header
        folders = {
            n: list(map(change, own)) for n, own in header.folders.items() if n in self.counts
        }
        return header.model_copy(
            update={"folders": folders, "encoder_name": bare(header.encoder_name)}
        )

    def _write(self, file: IO[bytes], change: Callable[[str], str]) -> None:
        write_enrolment(file, self._placed(change), {**self.arrays, "features": self.features})

    def _where(self, keep: Callable[[EnrolledExample], bool]) -> Enrolment:
        rows = [row for row, entry in enumerate(self.header.examples) if keep(entry)]
        kept = self.with_header(examples=[self.header.examples[row] for row in rows])
        return replace(kept, features=self.features[rows]).with_light_views({})


class NotEnrolledError(InputError):
    """A class or an example that is to be removed is not there."""


def _all_precisions(header: EnrolmentHeader, additions: Sequence[EncodedExamples]) -> str | None:
    """Return the precisions of all these examples, or None if that of some was not recorded."""
    recorded = [one.precision or "" for one in additions if one.entries]
    recorded += [header.precision or ""] * bool(header.examples)
    names = {name for precision in recorded for name in precision.split(", ")}
    return ", ".join(sorted(names)) if all(recorded) else None


def _expect(name: str, names: Sequence[str], kind: str) -> None:
    if name not in names:
        close = get_close_matches(name, names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "List them, and check the name."
        raise NotEnrolledError(f"There is no {kind} named {name!r}. {hint}")
