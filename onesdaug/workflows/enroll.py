"""Making an enrolment file, and adding to it or removing from it."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from onesdaug import limits
from onesdaug.bundle import Bundle
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.errors import InputError
from onesdaug.fewshot.enrolment import EnrolledExample, Enrolment, lock_enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.files import open_limited
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.decoding import load_image, readable
from onesdaug.inputs.folders import SUFFIXES
from onesdaug.inputs.reading import read_beforehand
from onesdaug.inputs.skipping import SKIP_HINT, SkippedFiles
from onesdaug.progress import SILENT, Progress
from onesdaug.runtime.chain import PreparedImage, prepare
from onesdaug.text import storable
from onesdaug.workflows.running import RunOptions


@dataclass(frozen=True)
class EnrolmentUpdate:
    """What an enrolment file holds after `update_enrolment`."""

    enrolment: Enrolment
    bundle: Bundle | None
    """The bundle that encoded the new examples, if there were any."""
    skipped: SkippedFiles


def update_enrolment(
    path: Path,
    data: Dataset | None,
    bundle_folder: Path,
    changes: Mapping[str, object],
    run: RunOptions,
    *,
    remove: Sequence[str] = (),
    remove_examples: Sequence[str] = (),
    replace: bool = False,
    tuned: bool = True,
    skip_unreadable: bool = False,
    progress: Progress = SILENT,
) -> EnrolmentUpdate:
    """Apply the removals, add the examples of `data`, and save the file at `path`.

    With nothing to change, the file is only read. The bundle is opened only for new examples.
    """
    skipped = SkippedFiles()
    if data is None and replace:
        raise InputError("--replace needs the examples to enrol. Give a folder per class.")
    if data is None and not (remove or remove_examples or changes):
        return EnrolmentUpdate(Enrolment.load(path), None, skipped)
    bundle = Bundle.open(bundle_folder) if data else None
    with lock_enrolment(path):
        earlier = _earlier(path, progress, replace=replace) if data else Enrolment.load(path)
        if earlier and not replace:
            enrolment = _removed(earlier, remove, remove_examples).rescored(changes, path)
        else:
            assert bundle is not None
            start = tuned_settings(bundle, progress) if tuned else {}
            empty = Enrolment.empty(bundle, bundle.settings(start, **changes))
            enrolment = _removed(empty, remove, remove_examples)
        if data and bundle:
            enrolment.check(bundle, path, adding=True)
            enrolment = enrolment.changed(bit_depth=data.bit_depth or enrolment.header.bit_depth)
            _check_classes(enrolment, data, bundle, progress)
            skipping = skipped if skip_unreadable else None
            with (
                _examples(data, bundle, enrolment, skipping, progress) as examples,
                run.open_chain(bundle, progress) as chain,
            ):
                enrolment = enrolment.adding(
                    chain, examples, progress, total=len(data.paths), earlier=earlier
                )
            _review(enrolment, data, progress)
        enrolment.save(path)
    return EnrolmentUpdate(enrolment, bundle, skipped)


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


@contextmanager
def _examples(
    data: Dataset,
    bundle: Bundle,
    enrolment: Enrolment,
    skipped: SkippedFiles | None,
    progress: Progress,
) -> Iterator[Iterator[tuple[EnrolledExample, Image.Image | PreparedImage]]]:
    """Yield an iterator of the examples with their images.

    Unless bad files are to be `skipped`, every image is read before the block is entered.
    """

    def read(example: tuple[str, Path]) -> tuple[EnrolledExample, PreparedImage]:
        label, path = example
        image = load_image(path, enrolment.header.bit_depth)
        return EnrolledExample.of(label, path.name, image), prepare(
            bundle, image, enrolment.header.settings
        )

    labelled = [(label, path) for label, paths in data.classes.items() for path in paths]
    if skipped:
        depth = enrolment.header.bit_depth
        found = (
            (label, *one) for label, p in labelled for one in readable([p], depth, skipped.add)
        )
        yield ((EnrolledExample.of(label, path.name, image), image) for label, path, image in found)
    else:
        with read_beforehand(labelled, read, progress, SKIP_HINT) as (_, examples):
            yield examples


def _removed(enrolment: Enrolment, classes: Sequence[str], examples: Sequence[str]) -> Enrolment:
    for example in examples:
        label, _, name = example.rpartition("/")
        if not (label and name):
            raise InputError(f"--remove-example takes CLASS/FILE (got {example!r}).")
        enrolment = enrolment.without(label, [name])
    for label in classes:
        enrolment = enrolment.without(label)
    return enrolment


def _review(enrolment: Enrolment, data: Dataset, progress: Progress) -> None:
    """Refuse a class with no readable image, and report duplicated and left-over examples."""
    if lost := [label for label in data.classes if label not in enrolment.counts]:
        raise InputError(f"No image of the class {lost[0]!r} can be read. Replace or remove it.")
    unseen = {(label, storable(p.name)) for label, paths in data.classes.items() for p in paths}
    labels, stale = dict[str, str](), []
    for entry in reversed(enrolment.header.examples):
        if labels.setdefault(entry.id, entry.label) != entry.label:
            progress.warn(f"{entry.label}/{entry.name} is also an example of {labels[entry.id]}.")
        if entry.label in data.classes and (entry.label, entry.name) not in unseen:
            stale.append(f"{entry.label}/{entry.name}")
        unseen.discard((entry.label, entry.name))
    if stale and data.origin.suffix.lower() not in SUFFIXES:  # One photo is plainly an addition.
        progress.note(
            f"Kept {len(stale)} earlier examples of these classes that {data.origin} does not "
            f"have, such as {stale[-1]}. --replace drops all that it does not have."
        )
