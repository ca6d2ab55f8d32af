"""Keeping some of a source's frames, for someone to label."""

from __future__ import annotations

import glob
import io
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from onesdaug.errors import InputError
from onesdaug.files import is_writable, write_atomically
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.video import Frame
from onesdaug.text import plain_name
from onesdaug.watch.changes import is_near_copy, thumbnail

log = logging.getLogger(__name__)
MOST_FRAMES, MOST_BYTES = 1000, 200 << 20
_OWN_FRAMES, _OWN_BYTES = 200, 50 << 20
"""The bounds of a folder that is ours."""
_GAP_SECONDS, _OWN_GAP_SECONDS, _RETRY_SECONDS = 1.0, 5.0, 60.0


class KeptFrames:
    """One enrolment's frames in a folder, with a folder inside it for each named region.

    A full folder gets no more, unless it `is_ours`. Then the oldest frames make room.
    """

    def __init__(self, folder: Path, name: str, *, is_ours: bool = False) -> None:
        if not is_writable(folder) or folder.is_file():
            raise InputError(
                f"Frames cannot be saved in {folder}. Give a folder that can be written."
            )
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.is_ours, self._name = folder, is_ours, name
        self._thumbnails: dict[Path, dict[tuple[Path, Region | None], np.ndarray]] = {}
        self._due, self._has_warned = 0.0, False
        self._writer = ThreadPoolExecutor(1, "kept frames")
        self._writing: Future[None] | None = None

    def offer(self, frame: Frame, name: str | None, region: Region | None) -> bool:
        """Start to save a whole frame, unless its region is like that of one which is there.

        Return False if it comes too soon after the last, and should be offered again.
        """
        if frame.seconds < self._due or (self._writing and not self._writing.done()):
            return False
        self.wait()
        self._due = frame.seconds + (_OWN_GAP_SECONDS if self.is_ours else _GAP_SECONDS)
        folder = self.folder / plain_name(name) if name else self.folder
        self._writing = self._writer.submit(self._try_to_save, frame, folder, region)
        return True

    def wait(self) -> None:
        """Return once the last frame that was offered has been dealt with."""
        if self._writing:
            self._writing.result()

    def _try_to_save(self, frame: Frame, folder: Path, region: Region | None) -> None:
        try:
            self._save(frame, folder, region)
        except OSError as error:
            if not self._has_warned:
                log.warning(f"Doubtful frames are not being saved in {self.folder}: {error}.")
            self._due, self._has_warned = frame.seconds + _RETRY_SECONDS, True

    def _save(self, frame: Frame, folder: Path, region: Region | None) -> None:
        new = thumbnail(picture := frame.picture(), region)
        if any(is_near_copy(old, new) for old in self._saved(folder, region)):
            return
        picture.save(data := io.BytesIO(), "JPEG", quality=92)
        self._make_room(data.tell())
        stem = f"{self._name}-{time.strftime('%Y%m%d-%H%M%S')}-{int(frame.seconds)}s"
        write_atomically(folder / f"{stem}.jpg", data.getvalue())
        self._has_warned = False

    def _make_room(self, size: int) -> None:
        files = {f: f.stat() for pattern in ("*.jpg", "*/*.jpg") for f in self.folder.glob(pattern)}
        oldest_last = sorted(files, key=lambda file: -files[file].st_mtime)
        size += sum(one.st_size for one in files.values())
        frames, room = (_OWN_FRAMES, _OWN_BYTES) if self.is_ours else (MOST_FRAMES, MOST_BYTES)
        while oldest_last and (len(oldest_last) >= frames or size > room):
            if not self.is_ours:
                raise OSError(
                    f"it has reached {MOST_FRAMES:,} frames or {MOST_BYTES >> 20} MiB. Label and "
                    "remove some"
                )
            size -= files[oldest_last[-1]].st_size
            oldest_last.pop().unlink()

    def _saved(self, folder: Path, region: Region | None) -> list[np.ndarray]:
        """Return the thumbnails of the frames that are there now, from earlier runs too."""
        known, found = self._thumbnails.get(folder, {}), {}
        for file in folder.glob(f"{glob.escape(self._name)}-*.jpg"):
            with suppress(InputError):
                if (one := known.get((file, region))) is None:
                    one = thumbnail(load_image(file, None, 128, region), None)
                found[file, region] = one
        self._thumbnails[folder] = found
        return list(found.values())
