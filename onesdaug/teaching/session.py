"""Applying the user's changes one at a time, and saving each before it is shown."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from onesdaug import progress
from onesdaug.classifier import Classifier, knowledge
from onesdaug.classifier.encoding import precision_of
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.enrolment_lock import LockedEnrolment, lock_enrolment
from onesdaug.classifier.file_cache import FileCache
from onesdaug.classifier.references import reference_features
from onesdaug.errors import InputError
from onesdaug.files import is_writable
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.region import Region
from onesdaug.runtime.shared import SharedChain
from onesdaug.teaching.heap import Heap
from onesdaug.teaching.labels import Labels
from onesdaug.teaching.sorted_heap import SortedHeap

_MOST_UNDONE = 200


class Session:
    """A heap and the enrolment that is taught from it. Any thread may call it."""

    def __init__(self, heap: Heap, classifier: Classifier, file: LockedEnrolment) -> None:
        self.heap, self.path, self._file = heap, file.path, file
        self._lock = threading.Lock()
        self._history: dict[str, tuple[Labels, Labels]] = {}
        self._vectors: dict[str, np.ndarray] = {}
        """The vector of each text that has stood for a class."""
        enrolment = classifier.enrolment
        for name, vector in enrolment.name_vectors.items():
            self._vectors[enrolment.header.descriptions.get(name, name)] = vector
        with classifier.chain.turn() as chain:
            self._precision = precision_of(chain, classifier.settings)
            self._first = enrolment.with_references(reference_features(chain))
            if self.reads_names(classifier):
                _ = chain.text_encoder  # Now, so that the first class need not wait for it.
        classifier = replace(classifier, enrolment=self._first)
        self._sorted = SortedHeap(heap, classifier.fitted(), Labels.of(enrolment, self.path), 0)
        heap.start(classifier)

    @staticmethod
    def reads_names(classifier: Classifier) -> bool:
        """Return whether the classes' names and descriptions help this classifier."""
        return classifier.bundle.reads_names and classifier.settings.names

    @property
    def region(self) -> Region | None:
        """The part of each picture that counts."""
        return self._first.header.region

    def now(self) -> SortedHeap:
        """Return the heap as the saved classifier sorts it."""
        with self._lock:
            self._sorted = self._sorted.refreshed()
            return self._sorted

    def change(self, apply: Callable[[Labels], Labels]) -> str:
        """Make a change and save it. Return the token with which `undo` takes it back."""
        with self._lock:
            before = self._sorted.labels
            self._save(after := apply(before), self._first)
            self._history[token := secrets.token_hex(8)] = before, after
            if len(self._history) > _MOST_UNDONE:
                del self._history[next(iter(self._history))]
            return token

    def undo(self, token: str) -> None:
        """Take back one change. Whatever has been changed since stays as it is."""
        with self._lock:
            if token not in self._history:
                raise InputError("That change is too old to undo, or came before a restart.")
            self._save(self._sorted.labels.undoing(*self._history[token]), self._first)
            del self._history[token]

    def set_region(self, region: Region | None) -> None:
        """Change the region. The examples are encoded again now, and the heap afterwards."""
        with self._lock:
            now, header = self._sorted, self._first.header
            ids = now.labels.examples.keys()
            if header.unlabelled or header.validation or not ids <= self.heap.encoded.rows.keys():
                raise InputError(
                    "Some examples are not in this heap, or have not been read yet, so they cannot "
                    "be cut to another region. Wait for the reading, or start a new file."
                )
            empty = replace(self._first.with_header(examples=[]), features=self._first.features[:0])
            fresh = replace(now.classifier, enrolment=empty.with_region(region, self.path))
            files = [self.heap.image(id).file for id in ids]
            features = np.array(list(fresh.embed(files)), np.float32)
            entries = [own[0] for own in now.labels.examples.values()]
            first = fresh.enrolment.joined([EncodedExamples(entries, features, self._precision)])
            self._save(now.labels, first)
            self._first, self._history = first, {}
            self.heap.start(self._sorted.classifier)

    def _save(self, labels: Labels, first: Enrolment) -> None:
        with progress.hidden():
            enrolment = self._enrolment(labels, first)
            classifier = replace(self._sorted.classifier, enrolment=enrolment).fitted()
        if classifier.is_ready:
            classifier.predictor.boundary(classifier.threshold)
        unlabelled = self._sorted.labels.examples.keys() - labels.examples.keys()
        self._file.save(classifier.stored(), lambda example: example.id in unlabelled)
        labels.save_notes(self.path)
        self._sorted = SortedHeap(self.heap, classifier, labels, self._sorted.version + 1)

    def _enrolment(self, labels: Labels, first: Enrolment) -> Enrolment:
        """Return `first`, the enrolment as it was opened, with the classes and labels of now."""
        encoded, header = self.heap.encoded, first.header
        entries = [entry for own in labels.examples.values() for entry in own]
        rows, folders = [], {name: set(header.folders.get(name, ())) for name in labels.classes}
        for entry in entries:
            if (known := first.features_of(entry.id)) is None:
                known = encoded.features[encoded.rows[entry.id]]
                file = Path(self.heap.image(entry.id).names[0])
                folders[entry.label].add(str(file.parent.absolute()))
            rows.append(known)
        checks = {"validation": [*labels.validation.values()], "descriptions": {}, "named": []}
        empty = replace(first.with_header(examples=[], **checks), features=first.features[:0])
        if header.validation:
            empty = empty.with_array("validation", first.arrays["validation"][[*labels.validation]])
        precision = ", ".join(filter(None, [header.precision, self._precision]))
        enrolment = replace(empty, arrays={**empty.arrays, "names": first.features[:0, 0]}).joined(
            [EncodedExamples(entries, np.array(rows, np.float32), precision)]
        )
        enrolment = enrolment.with_header(folders={n: sorted(f) for n, f in folders.items() if f})
        return self._named(enrolment, {n: words for n, words in labels.classes.items() if words})

    def _named(self, enrolment: Enrolment, descriptions: dict[str, str]) -> Enrolment:
        classifier = self._sorted.classifier
        enrolment = knowledge.described(enrolment, classifier.bundle, descriptions.items())
        texts = {name: descriptions.get(name, name) for name in enrolment.counts}
        if missing := [text for text in texts.values() if text not in self._vectors]:
            knowledge.check_names(self._first, classifier.bundle, missing)
            if not self.reads_names(classifier):
                return enrolment
            with classifier.chain.turn() as chain:
                self._vectors.update(
                    zip(missing, chain.text_encoder.encode_names(missing), strict=True)
                )
        return enrolment.with_names({name: self._vectors[text] for name, text in texts.items()})


@contextmanager
def open_session(source: Path, path: Path, chain: SharedChain, reader: Reader) -> Iterator[Session]:
    """Lock the enrolment at `path`, which need not exist, and start to encode `source`."""
    if not is_writable(path.parent):
        raise InputError(f"The folder of {path} is read-only. Give another --out.")
    _ = chain.bundle  # Before the lock, which would make the file's folder.
    with lock_enrolment(path) as file, closing(FileCache(chain)) as cache:
        if path.is_file():
            classifier = Classifier.open(path, chain, {}, None, reader)
        else:
            classifier = Classifier.new(chain, {"views": 0}, None, reader)
        if classifier.settings.views or classifier.enrolment.header.settings.views:
            raise InputError(
                f"{path} uses generated views, which are too slow for a heap. Give a new file."
            )
        classifier.head.check_learns("Give a bundle from `onesdaug export`.")
        classifier = replace(classifier, cache=cache)
        with closing(Heap(source, classifier)) as heap:
            yield Session(heap, classifier, file)
