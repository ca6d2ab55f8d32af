"""One enrolment being taught: each change is fitted and saved before anyone is told of it."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from onesdaug import progress
from onesdaug.classifier import FewShotClassifier, class_names, open_classifier
from onesdaug.classifier.enrolment import EncodedExamples
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.classifier.enrolment_lock import LockedEnrolment, lock_enrolment
from onesdaug.classifier.example_encoder import ExampleEncoder
from onesdaug.classifier.feature_cache import user_cache
from onesdaug.classifier.light_views import EncodedViews
from onesdaug.errors import InputError, explain
from onesdaug.files import is_writable
from onesdaug.inputs.images.region import Region, Regions
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.video.clips import file_of
from onesdaug.runtime.shared import SharedChain
from onesdaug.teach.heap import Heap
from onesdaug.teach.labels import Labels
from onesdaug.teach.notes import Notes
from onesdaug.teach.pictures import Pictures
from onesdaug.teach.sorted_heap import SortedHeap
from onesdaug.text import storable

log = logging.getLogger(__name__)
_SHOWING_SECONDS = 0.3
"""After a change, the page has the processor to itself for this long."""


@dataclass
class _Cut:
    """A classifier that cuts one region out of each picture, and all that has been encoded so."""

    classifier: FewShotClassifier
    features: dict[str, np.ndarray] = field(default_factory=dict)
    light_views: dict[str, EncodedViews] = field(default_factory=dict)


class Session:
    """A heap and the enrolment that is taught from it. Any thread may read it."""

    def __init__(
        self, source: Path, first: FewShotClassifier, file: LockedEnrolment, *, is_camera: bool
    ) -> None:
        self.path, self._file, self._first = file.path, file, first
        self.changing = threading.Lock()
        """To be held from reading `now` until `commit` has returned."""
        self.version = self.fits = 0
        """How many changes have been made in this run, and how many classifiers fitted."""
        enrolment, notes = first.enrolment, Notes.of(first.enrolment, self.path)
        self.has_fixed_regions = first.regions != enrolment.header.regions
        """Whether the named regions come from a regions file, and not from the enrolment."""
        features = {id: enrolment.features[row] for id, row in enrolment.rows.items()}
        self._cuts = {first.region: _Cut(first, features, enrolment.light_views)}
        self.pictures = Pictures(self.path, enrolment, first.reader.bit_depth)
        if not notes.pictures:  # The enrolment may have been copied with its frames, and no notes.
            notes = notes.model_copy(update={"pictures": self.pictures.listed(enrolment.rows)})
        fitted = first.fitted()
        self.heap = Heap(source, self._for_heap(fitted), self.pictures.folder)
        seed = None if is_camera else xxhash.xxh32_intdigest(storable(self.path.name).encode())
        self._sorted, self._swapping = SortedHeap(self.heap, fitted, notes, seed), threading.Lock()
        self._lighting = ThreadPoolExecutor(1, "light views")
        self._changed_at = 0.0

    def close(self) -> None:
        """Wait until the light views of the latest labels are saved, and close the heap."""
        self._lighting.shutdown()
        self.heap.close()

    @property
    def classifier(self) -> FewShotClassifier:
        """The one that is saved."""
        return self._sorted.classifier

    def now(self) -> SortedHeap:
        """Return the heap as the saved classifier sorts it."""
        with self._swapping:
            self._sorted = self._sorted.refreshed()
            return self._sorted

    def picture_of(self, id: str, notes: Notes | None = None) -> str | None:
        """Return the path of a picture that is in the heap or has a label, unless it is lost."""
        if (row := (now := self.now()).row_of(id)) is not None:
            return str(now.images[row].file)
        return self.pictures.find(id, (notes or now.notes).pictures.get(id))

    def commit(self, notes: Notes) -> None:
        """Fit and save a change. The light views that it needs are left to a thread."""
        before, labels = self._sorted.notes, notes.labels
        classifier = self.classifier
        if teaches := labels.taught != before.labels.taught or not self.path.exists():
            classifier = self._saved(notes, before)
        try:
            notes.save(self.path)
        except OSError:
            if teaches:  # The user is told that nothing was saved, so nothing may be.
                self._saved(before, notes)
            raise
        with self._swapping:
            if labels.layout != before.labels.layout:
                self.heap.cut_like(self._for_heap(classifier))
            self._sorted = replace(self._sorted, classifier=classifier, notes=notes, encoded=None)
            self.version, self.fits = self.version + 1, self.fits + teaches
        self._changed_at = time.monotonic()
        self._lighting.submit(self._add_light_views)
        self._tidy(before, notes)

    def _tidy(self, before: Notes, notes: Notes) -> None:
        labels, needed = notes.labels, {file_of(path) for path in notes.pictures.values()}
        labelled = [
            (path, labels.name_of(key))
            for id, path in notes.pictures.items()
            if (key := labels.key_of(id))
        ]
        try:
            self.pictures.tidy(labelled, {*map(file_of, before.pictures.values())} - needed)
        except OSError as error:
            log.warning(f"The list in {self.pictures.folder} is out of date: {explain(error)}")

    def _for_heap(self, classifier: FewShotClassifier) -> FewShotClassifier:
        """Return a classifier that reads as this one does."""
        return replace(self._cut(classifier.region).classifier, regions=classifier.regions)

    def _cut(self, region: Region | None) -> _Cut:
        if region not in self._cuts:
            header = self._first.enrolment.header
            if header.unlabelled or header.validation:
                raise InputError(
                    "This enrolment's unlabelled and validation images cannot be cut again. Drop "
                    "them first, with `onesdaug enroll --forget unlabelled --forget validation`."
                )
            empty = self._first.enrolment.without_examples().with_region(region, self.path)
            self._cuts[region] = _Cut(replace(self._first, enrolment=empty))
        return self._cuts[region]

    def _saved(self, notes: Notes, before: Notes) -> FewShotClassifier:
        """Fit a classifier to exactly these labels, and save its enrolment."""
        labels, cut = notes.labels, self._cut(notes.labels.layout.region)
        with progress.hidden():
            self._encode_new(notes, cut)
            classifier = self._fitted(notes, cut)
        gone = before.labels.examples.keys() - labels.examples.keys()
        self._file.save(classifier.stored(), lambda example: example.id in gone)
        return classifier

    def _encode_new(self, notes: Notes, cut: _Cut) -> None:
        """Get the features of each example that has none with this region."""
        now, examples = self.now(), notes.labels.examples
        new = [id for id in examples if id not in cut.features]
        if now.classifier.region == cut.classifier.region:
            rows = {id: row for id in new if (row := now.row_of(id)) is not None}
            cut.features |= {id: now.features[row].copy() for id, row in rows.items()}
        paths = {id: self.picture_of(id, notes) for id in new if id not in cut.features}
        if lost := [id for id, path in paths.items() if not path]:
            raise lost_pictures(lost, notes.labels)
        if paths:
            found = cut.classifier.features_of([Path(str(path)) for path in paths.values()])
            cut.features.update(zip(paths, found, strict=True))

    def _fitted(self, notes: Notes, cut: _Cut) -> FewShotClassifier:
        labels, base = notes.labels, cut.classifier
        header, files = base.enrolment.header, defaultdict[str, list[Path]](list)
        entries = [
            EnrolledExample.of(labels.name_of(one.key), one.name, id)
            for id, own in labels.examples.items()
            for one in own
        ]
        for entry in entries:
            if path := notes.pictures.get(entry.id):
                files[entry.label].append(Path(path))
        features = np.array([cut.features[entry.id] for entry in entries], np.float32)
        precision = ", ".join(filter(None, [header.precision, self._first.precision]))
        encoded = EncodedExamples(entries, features, precision, light_views=cut.light_views)
        validation = [
            one.model_copy(update={"label": labels.name_of(key)})
            if (key := labels.validation.get(one.id))
            else one
            for one in header.validation
        ]
        enrolment = base.enrolment.without_examples().with_header(
            descriptions={
                one.name: one.description for one in labels.classes.values() if one.description
            },
            named=[],
            validation=validation,
            regions=labels.layout.named,
        )
        enrolment = enrolment.joined([encoded]).with_folders(files)
        earlier = [self._first.enrolment, self.classifier.enrolment]
        enrolment = enrolment.with_names(
            class_names.name_vectors(enrolment, base.chain, (), earlier)
        )
        regions = self._first.regions if self.has_fixed_regions else labels.layout.named
        return replace(base, enrolment=enrolment, regions=regions).fitted()

    def _give_way(self) -> None:
        """Wait until any change has been made and shown, so that light views do not delay it."""
        with self.changing:
            until = self._changed_at + _SHOWING_SECONDS
        time.sleep(max(0, until - time.monotonic()))

    def _add_light_views(self) -> None:
        """Encode and save any missing light views. The version stays, so the page does not move."""
        classifier, found = self.classifier, dict[str, EncodedViews]()
        cut, among = self._cut(classifier.region), set(classifier.enrolment.rows)
        encoder = ExampleEncoder(cut.classifier)
        try:
            while ids := set(classifier.enrolment.lacking_light_views(among)) - found.keys():
                if path := self.picture_of(id := ids.pop()):
                    found[id] = encoder.light_views_of(Path(path), self._give_way)
                else:
                    among.remove(id)
            with self.changing:
                cut.light_views |= found
                if found and self.classifier.region == classifier.region:
                    classifier = self._saved(self._sorted.notes, self._sorted.notes)
                    with self._swapping:
                        self._sorted = replace(self._sorted, classifier=classifier)
                        self.fits += 1
        except Exception as error:
            log.warning(f"An example's light views could not be added: {explain(error)}")


def lost_pictures(ids: list[str], labels: Labels) -> InputError:
    """Return the error for a change that needs the pictures of these examples."""
    first = labels.examples[ids[0]][0]
    return InputError(
        f"That needs the pictures of {len(ids):,} examples that are lost, such as {first.name} in "
        f"{labels.name_of(first.key)}. Put them back, or remove those examples."
    )


@contextmanager
def open_session(
    source: Path,
    path: Path,
    chain: SharedChain,
    reader: Reader,
    *,
    is_camera: bool = False,
    threshold: object = None,
    regions: Regions | None = None,
) -> Iterator[Session]:
    """Lock the enrolment at `path`, which need not exist. Its heap reads `source` once started."""
    if not is_writable(path.parent):
        raise InputError(f"The folder of {path} is read-only. Give a file that can be written.")
    chain.check()  # Before the lock, which would make the file's folder.
    with ExitStack() as stack:
        file = stack.enter_context(lock_enrolment(path))
        earlier, changes = (path, {}) if path.is_file() else (None, {"views": 0})
        cache = stack.enter_context(user_cache(chain.folder))
        classifier = open_classifier(
            chain,
            earlier,
            changes,
            threshold=threshold,
            reader=reader,
            cache=cache,
            regions=regions,
        )
        if classifier.settings.views or classifier.enrolment.header.settings.views:
            raise InputError(
                f"{path} uses generated views, which are too slow for a page. Give a new file."
            )
        if classifier.region and classifier.regions:
            raise InputError(
                f"{path} has a region of its own beside the named ones, so the page could not make "
                "examples of those. Enrol it again from crops, with no --region."
            )
        classifier.head.check_learns("Give a bundle from `onesdaug export`.")
        session = Session(source, classifier.warmed_up(), file, is_camera=is_camera)
        yield stack.enter_context(closing(session))
