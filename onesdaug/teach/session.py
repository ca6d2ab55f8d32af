"""Applying the user's changes one at a time, and saving each before it is shown."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from onesdaug import progress
from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.classifier.enrolment_lock import LockedEnrolment, lock_enrolment
from onesdaug.classifier.feature_cache import user_cache
from onesdaug.classifier.light_views import EncodedViews
from onesdaug.errors import InputError, explain
from onesdaug.files import is_writable
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import SharedChain
from onesdaug.teach.heap import Heap
from onesdaug.teach.labels import Labels
from onesdaug.teach.sorted_heap import SortedHeap

log = logging.getLogger(__name__)
_MOST_UNDONE = 200


class Session:
    """A heap and the enrolment that is taught from it. Any thread may call it."""

    def __init__(self, heap: Heap, classifier: FewShotClassifier, file: LockedEnrolment) -> None:
        self.heap, self.path, self._file = heap, file.path, file
        self._lock = threading.Lock()
        self._history: dict[str, tuple[Labels, Labels]] = {}
        self._first = classifier.warmed_up()
        """The classifier as it was opened, from which each later one is made."""
        labels = Labels.of(classifier.enrolment, self.path)
        self._sorted = SortedHeap(heap, self._first.fitted(), labels, 0)
        self._light_views: dict[str, EncodedViews] = {}
        self._lighting = ThreadPoolExecutor(1, "light views")
        heap.start(self._first)

    def close(self) -> None:
        """Wait until the light views of the latest labels are saved."""
        self._lighting.shutdown()

    @staticmethod
    def reads_names(classifier: FewShotClassifier) -> bool:
        """Return whether the classes' names and descriptions help this classifier."""
        return classifier.bundle.reads_names and classifier.settings.names

    @property
    def region(self) -> Region | None:
        """The part of each picture that counts."""
        return self._first.region

    def now(self) -> SortedHeap:
        """Return the heap as the saved classifier sorts it."""
        with self._lock:
            self._sorted = self._sorted.refreshed()
            return self._sorted

    def change(self, apply: Callable[[Labels], Labels]) -> str:
        """Make a change and save it. Return the token with which `undo` takes it back."""
        with self._lock:
            before = self._sorted.labels
            self._save(after := apply(before), self._first, self._light_views)
            self._history[token := secrets.token_hex(8)] = before, after
            if len(self._history) > _MOST_UNDONE:
                del self._history[next(iter(self._history))]
            return token

    def undo(self, token: str) -> None:
        """Take back one change. Whatever has been changed since stays as it is."""
        with self._lock:
            if token not in self._history:
                raise InputError("That change is too old to undo, or came before a restart.")
            undone = self._sorted.labels.undoing(*self._history[token])
            self._save(undone, self._first, self._light_views)
            del self._history[token]

    def set_region(self, region: Region | None) -> None:
        """Change the region. The examples are encoded again now, and the heap afterwards."""
        with self._lock:
            now, header = self._sorted, self._first.enrolment.header
            ids = now.labels.examples.keys()
            if header.unlabelled or header.validation or not ids <= self.heap.encoded.rows.keys():
                raise InputError(
                    "Some examples are not in this heap, or have not been read yet, so they cannot "
                    "be cut to another region. Wait for the reading, or start a new file."
                )
            files = {own[0]: self.heap.image(id).file for id, own in now.labels.examples.items()}
            first = self._first.with_region(region, files)
            self._save(now.labels, first, {})
            self._first, self._history, self._light_views = first, {}, {}
            self.heap.start(self._sorted.classifier)

    def _save(
        self, labels: Labels, first: FewShotClassifier, light_views: Mapping[str, EncodedViews]
    ) -> None:
        """Save a user's change at once, and leave the light views that it needs to a thread."""
        saved = self._saved(labels, first, light_views, self._sorted.version + 1)
        labels.save_notes(self.path)
        self._sorted = saved
        self._lighting.submit(self._add_light_views)

    def _add_light_views(self) -> None:
        """Encode and save any missing light views. The version stays, so the page does not move."""
        with self._lock:
            first, enrolment = self._first, self._sorted.classifier.enrolment
        try:
            ids = enrolment.lacking_light_views(self.heap.encoded.rows)
            found = {id: first.light_views_of(self.heap.image(id).file) for id in ids}
            with self._lock:
                if found and first is self._first:  # The region may have changed meanwhile.
                    self._light_views |= found
                    now = self._sorted
                    self._sorted = self._saved(now.labels, first, self._light_views, now.version)
        except Exception as error:
            if first is self._first:
                log.warning(f"An example's light views could not be added: {explain(error)}")

    def _saved(
        self,
        labels: Labels,
        first: FewShotClassifier,
        light_views: Mapping[str, EncodedViews],
        version: int,
    ) -> SortedHeap:
        encoded = self.heap.encoded
        new = {
            id: (Path(encoded.images[row].names[0]), encoded.features[row])
            for id in labels.examples
            if (row := encoded.rows.get(id)) is not None
        }
        with progress.hidden():
            classifier = first.relabelled(
                [entry for own in labels.examples.values() for entry in own],
                new,
                {name: words for name, words in labels.classes.items() if words},
                labels.validation,
                light_views,
                latest=self._sorted.classifier.enrolment,
            ).fitted()
        unlabelled = self._sorted.labels.examples.keys() - labels.examples.keys()
        self._file.save(classifier.stored(), lambda example: example.id in unlabelled)
        return SortedHeap(self.heap, classifier, labels, version)


@contextmanager
def open_session(source: Path, path: Path, chain: SharedChain, reader: Reader) -> Iterator[Session]:
    """Lock the enrolment at `path`, which need not exist, and start to encode `source`."""
    if not is_writable(path.parent):
        raise InputError(f"The folder of {path} is read-only. Give another --out.")
    chain.check()  # Before the lock, which would make the file's folder.
    with lock_enrolment(path) as file, user_cache(chain.folder) as cache:
        earlier, changes = (path, {}) if path.is_file() else (None, {"views": 0})
        classifier = open_classifier(chain, earlier, changes, reader=reader, cache=cache)
        if classifier.settings.views or classifier.enrolment.header.settings.views:
            raise InputError(
                f"{path} uses generated views, which are too slow for a heap. Give a new file."
            )
        classifier.head.check_learns("Give a bundle from `onesdaug export`.")
        with (
            closing(Heap(source, classifier)) as heap,
            closing(Session(heap, classifier, file)) as session,
        ):
            yield session
