"""The unsorted images, which a thread lists and encodes while they are already in use."""

from __future__ import annotations

import io
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onesdaug.classifier import Classifier
from onesdaug.errors import InputError, explain
from onesdaug.files import key_of
from onesdaug.inputs.clips import frame_name, spaced_frames
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.folders import images_under, is_video
from onesdaug.inputs.region import Region, cut_to
from onesdaug.inputs.skipping import SkippedFiles
from onesdaug.text import storable

MOST_IMAGES = 20_000
"""A larger heap is sampled."""
_MOST_FRAMES, _FRAME_SECONDS = 500, 0.5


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


class Heap:
    """A folder or a video. No file of it is ever written."""

    def __init__(self, source: Path, classifier: Classifier) -> None:
        self.source, self.unreadable = source, SkippedFiles()
        self._reader = replace(classifier.reader, videos=True, skipped=self.unreadable)
        self._paths = list(images_under([source], self._reader))
        self.sampled_from = len(self._paths) if len(self._paths) > MOST_IMAGES else None
        self._paths = sorted(self._paths, key=self._rank)[:MOST_IMAGES]
        self.has_video = any(map(is_video, self._paths))
        self.done, self.total = 0, len(self._paths)
        self.is_finished = False
        self.failure: str | None = None
        self.encoded = Encoded([], {}, np.zeros((0, 1, classifier.bundle.width), np.float32))
        self._frames = TemporaryDirectory(prefix="onesdaug-")
        self._files: list[tuple[Path, str]] = []
        self._thread: threading.Thread | None = None
        self._stopping = False

    def start(self, classifier: Classifier) -> None:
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
        self._frames.cleanup()

    def image(self, id: str) -> HeapImage:
        """Return the image with this id, or raise `InputError`."""
        encoded = self.encoded
        if id not in encoded.rows:
            raise InputError("That image is not in the heap. Reload the page.")
        return encoded.images[encoded.rows[id]]

    def thumbnail(self, id: str, region: Region | None, side: int) -> bytes:
        """Return a JPEG of an image's region, with no side longer than `side`."""
        wanted = 1024 if region else side
        picture = cut_to(load_image(self.image(id).file, self._reader.bit_depth, wanted), region)
        picture.thumbnail((side, side))
        picture.save(data := io.BytesIO(), "JPEG", quality=85)
        return data.getvalue()

    def _rank(self, path: object) -> str:
        """Return a random place for a file, which stays the same as others come and go."""
        return key_of(storable(str(path).removeprefix(str(self.source))))

    def _run(self, classifier: Classifier) -> None:
        try:
            files = self._files or self._with_frames()
            if not self._stopping:  # A listing that was stopped lacks frames, so it is not kept.
                self._files = files
                self._encode(replace(classifier, reader=replace(self._reader, checks_first=False)))
        except Exception as error:
            self.failure = explain(error)
        self.is_finished = not self._stopping

    def _with_frames(self) -> list[tuple[Path, str]]:
        files = [(path, storable(str(path))) for path in self._paths if not is_video(path)]
        videos = list(filter(is_video, self._paths))
        for path in videos:
            try:
                for frame in spaced_frames(
                    path, max(20, _MOST_FRAMES // len(videos)), _FRAME_SECONDS
                ):
                    if self._stopping or len(files) >= MOST_IMAGES:
                        break
                    file = Path(self._frames.name, f"{len(files)}.jpg")
                    frame.picture().save(file, quality=95, subsampling=0)
                    files.append((file, storable(frame_name(path, frame.seconds))))
                    self.total = len(files)
            except InputError as error:
                self.unreadable.add(path, str(error))
        return sorted(files, key=lambda one: self._rank(one[1]))

    def _encode(self, classifier: Classifier) -> None:
        shape = (len(self._files), *self.encoded.features.shape[1:])
        encoded = self.encoded = Encoded([], {}, np.zeros(shape, np.float32))
        self.total = len(self._files)
        for file, name in self._files:
            if self._stopping:
                return
            # It is read before the encoder is taken, so that a class's name need not wait long.
            for image, features in classifier.encoded(list(classifier.read([file], identify=True))):
                if image.id in encoded.rows:
                    self.image(image.id).names.append(name)
                else:
                    encoded.features[len(encoded.images)] = features
                    encoded.images.append(HeapImage(image.id, file, [name]))
                    encoded.rows[image.id] = len(encoded.images) - 1
            self.done += 1
