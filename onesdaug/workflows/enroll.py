"""Making an enrolment file, and adding to it or removing from it."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from onesdaug import limits
from onesdaug.bundle import Bundle
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.errors import InputError
from onesdaug.fewshot import knowledge
from onesdaug.fewshot.checks import Doubt, check_examples
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import lock_enrolment
from onesdaug.fewshot.heads import SELF_CONTAINED, head_of
from onesdaug.fewshot.predictor import Predictor
from onesdaug.files import open_limited
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.folders import SUFFIXES
from onesdaug.inputs.skipping import SkippedFiles
from onesdaug.progress import SILENT, Progress
from onesdaug.text import storable
from onesdaug.workflows.enroll_reading import read_examples, read_unlabelled
from onesdaug.workflows.running import RunOptions


@dataclass(frozen=True)
class EnrolmentRequest:
    """What `enroll` is to change. The fields are its options."""

    data: Dataset | None = None
    changes: Mapping[str, object] = field(default_factory=dict)
    remove: Sequence[str] = ()
    remove_examples: Sequence[str] = ()
    replace: bool = False
    descriptions: Mapping[str, str] = field(default_factory=dict)
    unlabelled: Sequence[Path] = ()
    validation: Dataset | None = None
    forget: Sequence[str] = ()
    """Which of `unlabelled`, `validation` and `threshold` to drop."""
    threshold: float | str | None = None
    accept: float | None = None
    bit_depth: int | None = None

    @property
    def encodes(self) -> bool:
        """Whether the bundle has to run."""
        new = self.data or self.descriptions or self.unlabelled or self.validation
        return bool(new or self.changes.get("names"))


@dataclass(frozen=True)
class EnrolmentUpdate:
    """What an enrolment file holds after `update_enrolment`."""

    enrolment: Enrolment
    bundle: Bundle | None
    """The bundle that encoded what is new, if anything is."""
    skipped: SkippedFiles
    doubts: list[Doubt]


def update_enrolment(
    path: Path,
    asked: EnrolmentRequest,
    bundle_folder: Path,
    run: RunOptions,
    *,
    tuned: bool = True,
    skip_unreadable: bool = False,
    progress: Progress = SILENT,
) -> EnrolmentUpdate:
    """Apply the removals, add what is new, fit the head, and save the file at `path`.

    With nothing to change, the file is only read. The bundle is opened only if it is needed.
    """
    skipped, adds_classes = SkippedFiles(), bool(asked.data or asked.descriptions)
    if asked.replace and not adds_classes:
        raise InputError("--replace needs the examples to enrol. Give a folder per class.")
    if asked == EnrolmentRequest():
        enrolment = Enrolment.load(path)
        return EnrolmentUpdate(enrolment, None, skipped, check_examples(enrolment))
    bundle = Bundle.open(bundle_folder) if asked.encodes else None
    with lock_enrolment(path):
        earlier = (
            _earlier(path, progress, replace=asked.replace)
            if adds_classes
            else Enrolment.load(path)
        )
        if earlier and not asked.replace:
            enrolment = _removed(earlier, asked).rescored(asked.changes, path)
        else:
            assert bundle is not None
            start = tuned_settings(bundle, progress) if tuned else {}
            empty = Enrolment.empty(bundle, bundle.settings(start, **asked.changes))
            enrolment = _removed(empty, asked)
        enrolment = _with_defaults(enrolment, asked)
        if bundle:
            enrolment.check(bundle, path, adding=bool(asked.data or asked.validation))
            skipping = skipped if skip_unreadable else None
            enrolment = _encoded(enrolment, earlier, asked, bundle, run, skipping, progress)
        elif asked.threshold == "auto" and enrolment.header.settings.head not in SELF_CONTAINED:
            enrolment.check(bundle := Bundle.open(bundle_folder), path)
        enrolment = _fitted(enrolment, bundle)
        enrolment.save(path)
    return EnrolmentUpdate(enrolment, bundle, skipped, check_examples(enrolment))


def _with_defaults(enrolment: Enrolment, asked: EnrolmentRequest) -> Enrolment:
    """Store the threshold and the bit depth that are asked for, or else keep the file's."""
    header, threshold = enrolment.header, asked.threshold
    if threshold is None and "threshold" not in asked.forget:
        threshold = "auto" if header.accept else header.threshold
    if asked.accept is not None and threshold != "auto":
        raise InputError("--accept is for a fitted threshold. Add --threshold auto.")
    return enrolment.with_defaults(
        threshold=threshold,
        accept=header.accept if asked.accept is None else asked.accept,
        bit_depth=asked.bit_depth or header.bit_depth,
    )


def _encoded(
    enrolment: Enrolment,
    earlier: Enrolment | None,
    asked: EnrolmentRequest,
    bundle: Bundle,
    run: RunOptions,
    skipped: SkippedFiles | None,
    progress: Progress,
) -> Enrolment:
    """Add the examples, names, unlabelled images and validation images that are asked for."""
    data, validation, pool = asked.data, asked.validation, asked.unlabelled
    enrolment = knowledge.described(enrolment, bundle, asked.descriptions)
    if data:
        _check_classes(enrolment, data, bundle, progress)
    with ExitStack() as stack:  # Every image is read before any model loads.
        examples, checks = (
            stack.enter_context(read_examples(one, bundle, enrolment, skipped, progress))
            if one
            else ()
            for one in (data, validation)
        )
        unlabelled = stack.enter_context(
            read_unlabelled(pool, bundle, enrolment, skipped, progress)
        )
        chain = stack.enter_context(run.open_chain(bundle, progress))
        if data:
            total = len(data.paths)
            enrolment = enrolment.adding(chain, examples, progress, total=total, earlier=earlier)
            enrolment = _reviewed(enrolment, data, progress)
        if validation:
            total = len(validation.paths)
            enrolment = knowledge.with_validation(enrolment, chain, checks, total, progress)
        if pool:
            enrolment = knowledge.with_unlabelled(enrolment, chain, unlabelled, len(pool), progress)
        enrolment = knowledge.named(enrolment, chain, progress)
    if new := [name for name in asked.descriptions if not enrolment.counts[name]]:
        progress.note(f"Described with no photo, and known by words alone: {', '.join(new[:10])}.")
    return enrolment


def _fitted(enrolment: Enrolment, bundle: Bundle | None) -> Enrolment:
    """Store the head's fit. One that needs an unopened bundle is fitted when the file is used."""
    header, settings = enrolment.header, enrolment.header.settings
    kind = SELF_CONTAINED.get(settings.head)
    head = kind.from_settings(settings) if kind else bundle and head_of(bundle, settings)
    more = header.accept or header.unlabelled or header.validation or header.descriptions
    if not head or not (head.always_calibrated or settings.calibrate or more):
        return enrolment
    predictor = Predictor.if_ready(head, settings, enrolment)
    if not predictor:
        return enrolment
    predictor.check_threshold(header.threshold)
    return predictor.stored_in(enrolment)


def _earlier(path: Path, progress: Progress, *, replace: bool) -> Enrolment | None:
    """Read the file that is there, if any. A damaged enrolment may be replaced."""
    if not path.exists():
        return None
    try:
        return Enrolment.load(path)
    except InputError as error:
        if not replace:
            raise
        if not _is_damaged(path):
            raise InputError(f"{error} To replace it all the same, delete it first.") from error
    progress.warn(f"{path} is damaged, so none of its features are reused.")
    return None


def _is_damaged(path: Path) -> bool:
    """Return whether a file that fails to load is an enrolment cut short, emptied or garbled.

    A whole one is from a newer onesdaug, and any other file may have been named by mistake.
    """
    with open_limited(path, limits.ENROLMENT_BYTES) as file:
        start = file.read(44).rstrip(b"\0")
    signature, first_name = start[:4], start[30:]  # Of a zip's first member.
    if not (b"PK\3\4".startswith(signature) and b"enrolment.json".startswith(first_name)):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError):
        return True


def _check_classes(enrolment: Enrolment, data: Dataset, bundle: Bundle, progress: Progress) -> None:
    """Refuse classes that the head cannot take, or too many, before any image is read."""
    head = head_of(bundle, bundle.settings(head=enrolment.header.settings.head))
    head.classes_for([*enrolment.counts, *data.classes])
    if head.own_classes:
        progress.warn("The adapted head answers, whatever the examples. See --head.")
    limits.check_size(len(data.classes), len(data.paths), data.origin)
    knowledge.check_names(enrolment, bundle, data.classes)


def _removed(enrolment: Enrolment, asked: EnrolmentRequest) -> Enrolment:
    for example in asked.remove_examples:
        label, _, name = example.rpartition("/")
        if not (label and name):
            raise InputError(f"--remove-example takes CLASS/FILE (got {example!r}).")
        enrolment = enrolment.without(label, [name])
    for label in asked.remove:
        enrolment = enrolment.without(label)
    nothing: dict[str, object] = {"unlabelled": 0, "validation": []}
    return enrolment.changed(**{name: nothing[name] for name in nothing if name in asked.forget})


def _reviewed(enrolment: Enrolment, data: Dataset, progress: Progress) -> Enrolment:
    """Refuse a class with no readable image, report left-over examples, and record the folders."""
    if lost := [label for label in data.classes if not enrolment.counts.get(label)]:
        raise InputError(f"No image of the class {lost[0]!r} can be read. Replace or remove it.")
    unseen = {(label, storable(p.name)) for label, paths in data.classes.items() for p in paths}
    stale = []
    for entry in reversed(enrolment.header.examples):
        if entry.label in data.classes and (entry.label, entry.name) not in unseen:
            stale.append(f"{entry.label}/{entry.name}")
        unseen.discard((entry.label, entry.name))
    if stale and data.origin.suffix.lower() not in SUFFIXES:  # One photo is plainly an addition.
        progress.note(
            f"Kept {len(stale)} earlier examples of these classes that {data.origin} does not "
            f"have, such as {stale[-1]}. --replace drops all that it does not have."
        )
    folders = dict(enrolment.header.folders)
    for label, paths in data.classes.items():
        new = {storable(str(folder.absolute())) for folder in {path.parent for path in paths}}
        folders[label] = sorted({*folders.get(label, ()), *new})
    return enrolment.changed(folders=folders)
