"""The unsorted images, which a thread lists and encodes while they are already in use."""

from __future__ import annotations

import logging
import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np

from onesdaug.classifier import FewShotClassifier
from onesdaug.errors import InputError, explain
from onesdaug.files import key_of, locked, stamp_of
from onesdaug.inputs.folders.listing import is_video, walk
from onesdaug.inputs.images.region import part_name, split_part
from onesdaug.inputs.reader import PassedOver, SkippedFiles
from onesdaug.inputs.video.clips import as_jpeg, file_of, frame_name
from onesdaug.inputs.video.sampling import spaced_frames
from onesdaug.text import plain_name, storable

log = logging.getLogger(__name__)
MOST_IMAGES = 20_000
"""A larger heap is sampled. Each named region of a picture counts as an image."""
_MOST_FRAMES, _FRAME_SECONDS = 500, 0.5
_FIRST_IMAGES = 16
"""How many the page needs in order to start asking."""
_LISTING_SECONDS, _LISTING_SHARE = 2.0, 0.03
"""The source is listed again after this long, or later if that would take more of the time."""
_FRAMES_PREFIX, _LOCK = "onesdaug-frames-", "in-use.lock"


@dataclass(frozen=True)
class HeapImage:
    """One picture of the heap, or one named region of it."""

    id: str
    """The hash of its pixels, by which an enrolment knows it too."""
    file: Path
    """Where it can be read. A video's frames are in a temporary folder."""
    names: list[str]
    """The path of each file or frame that has these pixels."""

    @property
    def name(self) -> str:
        """Its first name, without the folder."""
        return Path(self.names[0]).name


@dataclass
class Encoded:
    """The images that have been encoded so far, in a random order. It only ever grows."""

    images: list[HeapImage]
    rows: dict[str, int]
    features: np.ndarray
    """(capacity, 1, width). Only the first `len(rows)` are filled."""

    def append(self, image: HeapImage, features: np.ndarray) -> None:
        """Add an image, in an order that lets other threads read meanwhile."""
        if (row := len(self.images)) == len(self.features):
            room = np.zeros((max(256, row), *features.shape), np.float32)
            self.features = np.concatenate([self.features, room])
        self.features[row] = features
        self.images.append(image)
        self.rows[image.id] = row

    def of(self, images: list[HeapImage]) -> Encoded:
        """Return a copy that has only these of its images, in this order."""
        features = self.features[[self.rows[image.id] for image in images]]
        return Encoded(images, {image.id: row for row, image in enumerate(images)}, features)


class Heap:
    """A folder or a video, which is followed as its files come and go. None is ever written."""

    def __init__(self, source: Path, classifier: FewShotClassifier, without: Path) -> None:
        self.source, self._without = source, without
        self.may_work: Callable[[], bool] = lambda: True
        """Says whether the encoder may be used now."""
        self.is_finished, self.done = False, 0
        self.failure: str | None = None
        self.unreadable: dict[str, str] = {}
        """The reason for each file that cannot be read."""
        self.sampled_from: int | None = None
        self.videos: list[Path] = []
        self.encoded = Encoded([], {}, np.zeros((0, 1, classifier.bundle.width), np.float32))
        self._reader = replace(classifier.reader, videos=True, checks_first=False, skipped=None)
        self._classifier = self._next = classifier
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._pictures: dict[str, Path] = {}
        """By name, the file of each photo, and of each frame that has been saved so far."""
        self._waiting: deque[tuple[str, Path]] = deque()
        self._unread: dict[Path, Generator[tuple[str, Path]]] = {}
        self._numbers, self._open = count(), ExitStack()
        self._folder = self._open.enter_context(_frames_folder())
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def total(self) -> int:
        """How many images have been found so far."""
        return self.done + len(self._waiting)

    def start(self) -> None:
        """Begin to read, on a thread."""
        self._thread.start()

    def cut_like(self, classifier: FewShotClassifier) -> None:
        """Encode everything again, with this classifier's regions."""
        self._next = classifier

    def snapshot(self) -> tuple[bool, Encoded]:
        """Return whether all images are encoded, and those that are, with the last regions."""
        # In this order, so that no image can arrive after the heap is seen to be finished.
        is_stale, is_finished, encoded = (
            self._classifier is not self._next,
            self.is_finished,
            self.encoded,
        )
        return (False, encoded.of([])) if is_stale else (is_finished, encoded)

    def close(self) -> None:
        """Stop after the image in hand, and delete the frames that were taken from videos."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        for frames in self._unread.values():
            frames.close()
        self._open.close()

    def _rank(self, name: object) -> str:
        """Return a random place for a file, which stays the same as others come and go."""
        return key_of(storable(str(name).removeprefix(str(self.source))))

    def _run(self) -> None:
        due = -math.inf
        try:
            while not self._stopping.is_set():
                if (classifier := self._next) is not self._classifier:
                    self._start_again(classifier)
                if (now := time.monotonic()) > due:
                    self._list()
                    due = now + max(_LISTING_SECONDS, (time.monotonic() - now) / _LISTING_SHARE)
                if self._unread:
                    self._read_videos()
                elif self._waiting and self.may_work():
                    self._encode(*self._waiting[0])
                else:
                    self.is_finished = not self._waiting
                    self._stopping.wait(0.05)
        except Exception as error:
            self.failure, self.is_finished = explain(error), True

    def _start_again(self, classifier: FewShotClassifier) -> None:
        self.is_finished, self.done, self.encoded = False, 0, self.encoded.of([])
        self._waiting, self._classifier = deque(), classifier
        self._queue(self._pictures)

    def _list(self) -> None:
        """Forget the files that have gone or changed, and queue the new ones."""
        reader = replace(self._reader, skipped=(unlisted := SkippedFiles()))
        passed = None if self._stamps else PassedOver()
        paths = (
            list(walk(self.source, reader, self._without, passed)) if self.source.exists() else []
        )
        for sentence in passed.sentences() if passed and paths else ():
            log.info(sentence)
        most = max(1, MOST_IMAGES // max(1, len(self._classifier.regions)))
        self.sampled_from = len(paths) if len(paths) > most else None
        paths = sorted(paths, key=self._rank)[:most] if self.sampled_from else paths
        before, self._stamps = self._stamps, {path: stamp_of(path) for path in paths}
        if gone := {storable(str(p)) for p in before if before[p] != self._stamps.get(p)}:
            self._forget(gone)
        names = {storable(str(path)) for path in paths} - gone
        self.unreadable = {n: why for n, why in self.unreadable.items() if n in names} | {
            one["image"]: one["reason"] for one in unlisted.files
        }
        new = [path for path, stamp in self._stamps.items() if stamp != before.get(path)]
        videos = [path for path in new if is_video(path)]
        self.videos = sorted({*videos, *(path for path in self.videos if path in self._stamps)})
        frames = max(20, min(most, _MOST_FRAMES) // max(len(self.videos), 1))
        self._unread |= {path: self._frames_of(path, frames) for path in videos}
        self._queue({storable(str(path)): path for path in new if path not in self._unread})

    def _forget(self, gone: set[str]) -> None:
        for name in [name for name in self._pictures if file_of(name) in gone]:
            if (file := self._pictures.pop(name)).parent == self._folder:
                file.unlink()
        self._waiting = deque(one for one in self._waiting if file_of(one[0]) not in gone)
        images = []
        for image in self.encoded.images:
            if names := [name for name in image.names if file_of(name) not in gone]:
                whole, region = split_part(names[0])
                file = Path(
                    part_name(self._pictures.get(names[0]) or self._pictures[whole], region)
                )
                images.append(HeapImage(image.id, file, names))
        self.encoded, self.done = self.encoded.of(images), sum(len(one.names) for one in images)

    def _queue(self, pictures: dict[str, Path]) -> None:
        """Add each picture, or its named regions. A region's own folder has only that one."""
        self._pictures |= pictures
        regions = {plain_name(name): edges for name, edges in self._classifier.regions.items()}
        for name in sorted(pictures, key=self._rank):
            own = regions.get(pictures[name].parent.name)
            for edges in [own] if own or not regions else regions.values():
                self._waiting.append(
                    (part_name(name, edges), Path(part_name(pictures[name], edges)))
                )
            self.is_finished = False

    def _read_videos(self) -> None:
        """Save the videos' frames. While that takes long, encode a few now and then."""
        since, patience, self.is_finished = time.monotonic(), 1.0, False
        for path, frames in list(self._unread.items()):
            for name, file in frames:  # After an interruption, it goes on from where it was.
                self._queue({name: file})
                if self._stopping.is_set() or self._next is not self._classifier:
                    return
                if len(self._waiting) >= _FIRST_IMAGES and time.monotonic() - since > patience:
                    self._shuffle()
                    for _ in range(_FIRST_IMAGES):
                        self._encode(*self._waiting[0])
                    since, patience = time.monotonic(), 2 * patience
            del self._unread[path]
        self._shuffle()

    def _shuffle(self) -> None:
        self._waiting = deque(
            sorted(self._waiting, key=lambda one: self._rank(split_part(one[0])[0]))
        )

    def _frames_of(self, video: Path, most: int) -> Generator[tuple[str, Path]]:
        """Save up to `most` frames of a video, and yield each one's name and file."""
        try:
            for frame in spaced_frames(video, most, _FRAME_SECONDS, in_order=False):
                (file := self._folder / f"{next(self._numbers)}.jpg").write_bytes(as_jpeg(frame))
                yield storable(frame_name(video, frame.seconds)), file
        except (InputError, OSError) as error:
            self.unreadable = self.unreadable | {storable(str(video)): explain(error)}

    def _encode(self, name: str, file: Path) -> None:
        classifier, encoded = replace(self._classifier, reader=self._reader), self.encoded
        try:
            ((image, features),) = classifier.embed(classifier.read([file], identify=True))
        except InputError as error:
            self.unreadable = self.unreadable | {file_of(name): str(error)}
        else:
            if image.id in encoded.rows:
                encoded.images[encoded.rows[image.id]].names.append(name)
            else:
                encoded.append(HeapImage(image.id, file, [name]), features)
        self._waiting.popleft()
        self.done += 1


@contextmanager
def _frames_folder() -> Iterator[Path]:
    """Yield a private temporary folder, having deleted those whose process was killed."""
    for lock in Path(gettempdir()).glob(f"{_FRAMES_PREFIX}*/{_LOCK}"):
        # Another user's folder cannot be looked into, and one that is in use is locked.
        with suppress(InputError, OSError), locked(lock, "It is in use."):
            shutil.rmtree(lock.parent)
    with (
        TemporaryDirectory(prefix=_FRAMES_PREFIX) as folder,
        locked(Path(folder, _LOCK), f"Another program has {folder}. Run this again."),
    ):
        yield Path(folder)
