"""Making an enrolment file, and adding to it or removing from it."""

from __future__ import annotations

import logging
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onesdaug import limits
from onesdaug.classifier import FewShotClassifier, class_names, open_classifier
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_lock import LockedEnrolment, lock_enrolment
from onesdaug.classifier.feature_cache import user_cache
from onesdaug.errors import InputError
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.unknown import Threshold
from onesdaug.files import open_limited
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.images.region import Region, Regions, checked_region
from onesdaug.inputs.labels import class_key
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.video.clips import file_of
from onesdaug.runtime.shared import SharedChain
from onesdaug.text import storable

log = logging.getLogger(__name__)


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
    """Which of `unlabelled`, `validation`, `threshold` and `regions` to drop."""
    threshold: Threshold | None = None
    accept: float | None = None
    bit_depth: int | None = None
    region: Region | None = None
    regions: Regions | None = None

    @property
    def encodes(self) -> bool:
        """Whether the bundle has to run."""
        new = self.data or self.descriptions or self.unlabelled or self.validation
        return bool(new or self.changes.get("names"))


def update_enrolment(
    path: Path, asked: EnrolmentRequest, chain: SharedChain, reader: Reader, *, tuned: bool = True
) -> Enrolment:
    """Apply the removals, add what is new, fit the head, and save the file at `path`.

    With nothing to change, the file is only read. The bundle is opened only if it is needed.
    """
    adds_classes = bool(asked.data or asked.descriptions)
    if asked.replace and not asked.data:
        raise InputError(
            "--replace needs the examples that are to take the place of the file's. Give a folder "
            "per class, or leave --replace out. A description is replaced without it."
        )
    if asked == EnrolmentRequest():
        return Enrolment.load(path)
    if not (adds_classes or path.exists()) and (asked.unlabelled or asked.validation):
        raise InputError(
            f"There is no enrolment at {path} yet, and unlabelled or validation images need "
            "classes to belong to. Give the labelled examples too."
        )
    if asked.encodes:
        chain.check()  # Before the lock, which would make the file's folder.
    with lock_enrolment(path) as file, user_cache(chain.folder) as cache:
        earlier = _earlier(file, replace=asked.replace) if adds_classes else file.load()
        start = earlier or open_classifier(chain, changes=asked.changes, tuned=tuned).enrolment
        enrolment = _removed(start, asked)
        removed = start.rows.keys() - enrolment.rows.keys()
        if earlier and asked.replace:
            enrolment = _emptied(enrolment, chain, asked, path)
        elif earlier:
            enrolment = enrolment.rescored(asked.changes, path)
        enrolment = _with_defaults(enrolment, asked)
        if asked.region:
            enrolment = enrolment.with_region(checked_region(asked.region), path)
        if asked.regions:
            enrolment = enrolment.with_header(regions=asked.regions)
        header = enrolment.header
        exact = (asked.data.reader if asked.data else reader).exact_labels
        reader = replace(reader, bit_depth=header.bit_depth, exact_labels=exact)
        classifier = open_classifier(chain, enrolment, reader=reader, cache=cache)
        classifier = replace(classifier, origin=path)
        if asked.encodes:
            classifier = _added(classifier, asked, earlier)
        # Without its bundle, a head that takes weights is fitted when the file is next used.
        if asked.encodes or not make_head(header.settings).takes_weights:
            enrolment = classifier.stored()
            if enrolment.header.fit:
                classifier.check_ready()
        file.save(enrolment, lambda example: asked.replace or example.id in removed)
    return enrolment


def stored_regions(path: Path) -> Regions:
    """Return the named regions of an enrolment's file. One that cannot be read has none."""
    try:
        return Enrolment.load(path).header.regions
    except InputError:
        return {}


def _emptied(
    earlier: Enrolment, chain: SharedChain, asked: EnrolmentRequest, path: Path
) -> Enrolment:
    """Return an enrolment with no examples, and all else of `earlier` that this bundle can use."""
    assert asked.data is not None
    bundle, header, classes = chain.bundle, earlier.header, asked.data.classes
    given = {class_key(name): name for name in classes}

    def spelt(name: str) -> str:  # The new examples say how their classes are spelt.
        return name if name in classes else given.get(class_key(name), name)

    dropped = [name for name, n in earlier.counts.items() if n and spelt(name) not in classes]
    if dropped and asked.data.reader.label is not None:
        raise InputError(
            f"--replace with --label would also erase the examples of {dropped[0]!r}, and gives "
            "none in their place. To replace one class, give --remove CLASS and not --replace."
        )
    if dropped:
        log.warning(
            f"--replace drops {len(dropped):,} of the classes of {path}, which "
            f"{asked.data.origin} does not have: {', '.join(dropped[:10])}."
        )
    kept, same_encoder = header.settings.model_dump(), header.encoder == bundle.encoder_key
    if not bundle.manifest.recipe.generates:
        kept["views"] = 0
    if not same_encoder:
        del kept["temperature"]
    settings = bundle.settings(kept, **asked.changes)
    usual = bundle.settings().model_dump()
    if own := [f"{name} {value}" for name, value in settings if value != usual[name]]:
        log.info(f"{path} keeps settings that are not the bundle's defaults: {', '.join(own)}.")
    empty = Enrolment.empty(bundle, settings).with_defaults(
        threshold=header.threshold, accept=header.accept, bit_depth=header.bit_depth
    )
    described = {spelt(n): words for n, words in header.descriptions.items() if n not in dropped}
    if bundle.reads_names and settings.names:
        empty = class_names.described(empty, bundle, described.items())
    elif described:
        log.warning(f"The descriptions in {path} are dropped, since this run reads no names.")
    empty = empty.with_region(header.region, path).with_header(regions=header.regions)
    alike = same_encoder and (not asked.region or checked_region(asked.region) == header.region)
    alike = alike and not header.shrinks_first
    if alike and header.unlabelled:
        empty = empty.with_array(
            "unlabelled", earlier.arrays["unlabelled"], unlabelled=header.unlabelled
        )
    if alike and header.validation and settings.views == header.settings.views:
        checks = [one.model_copy(update={"label": spelt(one.label)}) for one in header.validation]
        empty = empty.with_array("validation", earlier.arrays["validation"], validation=checks)
    if header.unlabelled != empty.header.unlabelled or (
        header.validation and not empty.header.validation
    ):
        log.warning(
            f"The unlabelled or validation images of {path} no longer fit. Give them again."
        )
    return empty


def _added(
    classifier: FewShotClassifier, asked: EnrolmentRequest, earlier: Enrolment | None
) -> FewShotClassifier:
    """Add the examples, names, unlabelled images and validation images that are asked for."""
    classifier.bundle.settings(head=classifier.settings.head)  # It refuses a head that it lacks.
    if asked.data and classifier.head.own_classes:
        log.warning("The adapted head answers, whatever the examples. See --head.")
    data, before = (
        asked.data and asked.data.spelt_like(classifier.enrolment.counts),
        classifier.enrolment,
    )
    classifier = classifier.add(
        data.sources if data else (),
        descriptions=asked.descriptions,
        validation=asked.validation.sources if asked.validation else (),
        unlabelled=asked.unlabelled or None,
        earlier=earlier,
        frees_text=True,
    )
    enrolment = _reviewed(classifier.enrolment, data) if data else classifier.enrolment
    if new := [
        name for name, count in enrolment.counts.items() if not count and name not in before.counts
    ]:
        log.info(f"Described with no photo, and known by words alone: {', '.join(new[:10])}.")
    return replace(classifier, enrolment=enrolment)


def _with_defaults(enrolment: Enrolment, asked: EnrolmentRequest) -> Enrolment:
    """Store the threshold and the bit depth that are asked for, or else keep the file's."""
    header, threshold = enrolment.header, asked.threshold
    keeps = threshold is None and "threshold" not in asked.forget
    if asked.accept is not None and threshold not in (None, "auto"):
        raise InputError(
            f"--accept is for the threshold `auto`. Leave out --threshold {threshold}."
        )
    return enrolment.with_defaults(
        threshold=header.threshold if keeps and asked.accept is None else threshold,
        accept=asked.accept or (header.accept if keeps else None),
        bit_depth=asked.bit_depth or header.bit_depth,
    )


def _earlier(file: LockedEnrolment, *, replace: bool) -> Enrolment | None:
    """Read the file that is there, if any. A damaged enrolment may be replaced."""
    if not (path := file.path).exists():
        return None
    try:
        return file.load()
    except InputError as error:
        if not replace:
            raise
        if not _is_damaged(path):
            raise InputError(f"{error} To replace it all the same, delete it first.") from error
    log.warning(f"{path} is damaged, so none of its features are reused.")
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


def _removed(enrolment: Enrolment, asked: EnrolmentRequest) -> Enrolment:
    for example in asked.remove_examples:
        label, _, name = example.rpartition("/")
        if not (label and name):
            raise InputError(f"--remove-example takes CLASS/FILE (got {example!r}).")
        enrolment = enrolment.without(label, [name])
    for label in asked.remove:
        enrolment = enrolment.without(label)
    nothing: dict[str, object] = {"unlabelled": 0, "validation": [], "regions": {}}
    return enrolment.with_header(
        **{name: nothing[name] for name in nothing if name in asked.forget}
    )


def _reviewed(enrolment: Enrolment, data: Dataset) -> Enrolment:
    """Refuse a class with no readable image, report left-over examples, and record the folders."""
    if lost := [label for label in data.classes if not enrolment.counts.get(label)]:
        raise InputError(f"No image of the class {lost[0]!r} can be read. Replace or remove it.")
    unseen = {
        (label, file_of(storable(p.name))) for label, paths in data.classes.items() for p in paths
    }
    stale = []
    for entry in reversed(enrolment.header.examples):
        if entry.label in data.classes and (entry.label, file_of(entry.name)) not in unseen:
            stale.append(f"{entry.label}/{entry.name}")
        unseen.discard((entry.label, entry.name))
    if stale and data.reader.label is None:  # With --label, they are plainly an addition.
        log.info(
            f"Kept {len(stale)} earlier examples of these classes that {data.origin} does not "
            f"have, such as {stale[-1]}. --replace drops all that it does not have."
        )
    return enrolment.with_folders(data.classes)
