"""The unsorted images, which a thread lists and encodes while they are already in use."""

from __future__ import annotations

import io
import shutil
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np

from onesdaug.classifier import FewShotClassifier
from onesdaug.errors import InputError, explain
from onesdaug.files import key_of, locked
from onesdaug.inputs.folders.listing import images_under, is_video
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.reader import SkippedFiles
from onesdaug.inputs.video.clips import as_jpeg, frame_name
from onesdaug.inputs.video.sampling import spaced_frames
from onesdaug.text import storable

MOST_IMAGES = 20_000
"""A larger heap is sampled."""
_MOST_FRAMES, _FRAME_SECONDS = 500, 0.5
_FIRST_IMAGES = 16
"""How many the page needs in order to start asking."""
_FRAMES_PREFIX, _LOCK = "onesdaug-frames-", "in-use.lock"


@dataclass(frozen=True)
class HeapImage:
    """One picture of the heap."""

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


@dataclass(frozen=True)
class Encoded:
    """The images that have been encoded so far with one region, in a random order."""

    images: list[HeapImage]
    rows: dict[str, int]
    features: np.ndarray
    """(capacity, 1, width). Only the first `len(images)` rows are filled."""

    def sorted(self, key: Callable[[HeapImage], str]) -> Encoded:
        """Return a copy in another order."""
        images = sorted(self.images, key=key)
        features = self.features[[self.rows[image.id] for image in images]]
        return Encoded(images, {image.id: row for row, image in enumerate(images)}, features)


class Heap:
    """A folder or a video. No file of it is ever written."""

    def __init__(self, source: Path, classifier: FewShotClassifier) -> None:
        self.source, self.unreadable = source, SkippedFiles()
        self._reader = replace(classifier.reader, videos=True, skipped=self.unreadable)
        self._paths = list(images_under([source], self._reader))
        self.sampled_from = len(self._paths) if len(self._paths) > MOST_IMAGES else None
        self._paths = sorted(self._paths, key=self._rank)[:MOST_IMAGES]
        videos = dict.fromkeys(filter(is_video, self._paths))
        self.has_video = bool(videos)
        self.done, self.total = 0, len(self._paths)
        self.is_finished = False
        self.failure: str | None = None
        self.encoded = Encoded([], {}, np.zeros((0, 1, classifier.bundle.width), np.float32))
        self._files = [(path, storable(str(path))) for path in self._paths if path not in videos]
        """The photos, and the frames that have been saved so far, each with its name."""
        most = max(20, _MOST_FRAMES // max(len(videos), 1))
        self._capacity = min(MOST_IMAGES, len(self._files) + most * len(videos))
        self._open = ExitStack()
        self._folder = self._open.enter_context(_frames_folder())
        self._unread_frames = self._open.enter_context(closing(self._frames_of([*videos], most)))
        self._thread: threading.Thread | None = None
        self._stopping = False

    def start(self, classifier: FewShotClassifier) -> None:
        """Encode everything from the start with this classifier's region, on a thread."""
        self.stop()
        self._stopping, self.is_finished, self.done, self.failure = False, False, 0, None
        self.encoded = Encoded([], {}, self.encoded.features[:0])
        self._thread = threading.Thread(target=self._run, args=(classifier,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop encoding, after the image in hand."""
        self._stopping = True
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        """Stop, and delete the frames that were taken from videos."""
        self.stop()
        self._open.close()

    def image(self, id: str) -> HeapImage:
        """Return the image with this id, or raise `InputError`."""
        encoded = self.encoded
        if id not in encoded.rows:
            raise InputError("That image is not in the heap. Reload the page.")
        return encoded.images[encoded.rows[id]]

    def thumbnail(self, id: str, region: Region | None, side: int) -> bytes:
        """Return a JPEG of an image's region, with no side longer than `side`."""
        picture = load_image(self.image(id).file, self._reader.bit_depth, side, region)
        picture.thumbnail((side, side))
        picture.save(data := io.BytesIO(), "JPEG", quality=85)
        return data.getvalue()

    def _rank(self, path: object) -> str:
        """Return a random place for a file, which stays the same as others come and go."""
        return key_of(storable(str(path).removeprefix(str(self.source))))

    def _run(self, classifier: FewShotClassifier) -> None:
        try:
            self._encode_all(replace(classifier, reader=replace(self._reader, checks_first=False)))
        except Exception as error:
            self.failure = explain(error)
        self.is_finished = not self._stopping

    def _encode_all(self, classifier: FewShotClassifier) -> None:
        """Encode in a random order. While videos are being read, do a few now and then."""
        shape = (self._capacity, *self.encoded.features.shape[1:])
        self.encoded = Encoded([], {}, np.zeros(shape, np.float32))
        waiting, since, patience = list(self._files), time.monotonic(), 1.0
        for file in self._unread_frames:  # After a stop, it goes on from where it was.
            self._files.append(file)
            waiting.append(file)
            self.total = len(self._files)
            if self._stopping:
                return
            if len(waiting) >= _FIRST_IMAGES and time.monotonic() - since > patience:
                waiting.sort(key=lambda one: self._rank(one[1]))
                self._encode(waiting[:_FIRST_IMAGES], classifier)
                waiting, since, patience = waiting[_FIRST_IMAGES:], time.monotonic(), 2 * patience
        self.total = len(self._files)
        self._encode(sorted(waiting, key=lambda one: self._rank(one[1])), classifier)
        if len(waiting) < self.total:  # The random check takes the first images.
            self.encoded = self.encoded.sorted(lambda image: self._rank(image.names[0]))

    def _frames_of(self, videos: list[Path], most: int) -> Generator[tuple[Path, str]]:
        """Save up to `most` frames of each video, and yield each one's file and name."""
        for path in videos:
            try:
                for frame in spaced_frames(path, most, _FRAME_SECONDS, in_order=False):
                    if len(self._files) >= self._capacity:
                        return
                    file = self._folder / f"{len(self._files)}.jpg"
                    file.write_bytes(as_jpeg(frame))
                    yield file, storable(frame_name(path, frame.seconds))
            except (InputError, OSError) as error:
                self.unreadable.add(path, explain(error))

    def _encode(self, files: list[tuple[Path, str]], classifier: FewShotClassifier) -> None:
        encoded = self.encoded
        for file, name in files:
            if self._stopping:
                return
            for image, features in classifier.embed(classifier.read([file], identify=True)):
                if image.id in encoded.rows:
                    self.image(image.id).names.append(name)
                else:
                    encoded.features[len(encoded.images)] = features
                    encoded.images.append(HeapImage(image.id, file, [name]))
                    encoded.rows[image.id] = len(encoded.images) - 1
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
