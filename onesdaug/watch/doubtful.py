"""Keeping the frames that a classifier was unsure of, for someone to label."""

from __future__ import annotations

import glob
import io
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.files import is_writable, write_atomically
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import Region
from onesdaug.watch.changes import thumbnail

log = logging.getLogger(__name__)
SURE = 0.8
"""An answer with less confidence is doubtful."""
MOST_FRAMES, MOST_BYTES = 1000, 200 << 20
_LEVELS, _SHARE = 20, 0.02
"""A frame is a near copy unless this share of its cells differs by this many grey levels."""
_GAP_SECONDS, _RETRY_SECONDS = 1.0, 60.0


class DoubtfulFrames:
    """One enrolment's frames in a folder. Nothing there is deleted: a full folder gets no more."""

    def __init__(self, folder: Path, name: str) -> None:
        if not is_writable(folder) or folder.is_file():
            raise InputError(
                f"Frames cannot be saved in {folder}. Give a folder that can be written."
            )
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._name = folder, name
        self._thumbnails: dict[tuple[Path, Region | None], np.ndarray] = {}
        self._due, self._has_warned = 0.0, False

    def offer(
        self, picture: Callable[[], Image.Image], region: Region | None, seconds: float
    ) -> None:
        """Save the whole frame, unless its region is like that of one which is there."""
        if seconds < self._due:
            return
        self._due = seconds + _GAP_SECONDS
        try:
            self._save(picture(), region, seconds)
        except OSError as error:
            if not self._has_warned:
                log.warning(f"Doubtful frames are not being saved in {self._folder}: {error}.")
            self._due, self._has_warned = seconds + _RETRY_SECONDS, True

    def _save(self, picture: Image.Image, region: Region | None, seconds: float) -> None:
        new = thumbnail(picture, region)
        for old in self._saved(region):
            if (np.abs(new - old).max(1) > _LEVELS).mean() < _SHARE:
                return
        picture.save(data := io.BytesIO(), "JPEG", quality=92)
        sizes = [file.stat().st_size for file in self._folder.glob("*.jpg")]
        if len(sizes) >= MOST_FRAMES or sum(sizes) + data.tell() > MOST_BYTES:
            raise OSError(
                f"it has reached {MOST_FRAMES:,} frames or {MOST_BYTES >> 20} MiB. Label and "
                "remove some"
            )
        stem = f"{self._name}-{time.strftime('%Y%m%d-%H%M%S')}-{int(seconds)}s"
        write_atomically(self._folder / f"{stem}.jpg", data.getvalue())
        self._has_warned = False

    def _saved(self, region: Region | None) -> list[np.ndarray]:
        """Return the thumbnails of the frames that are there now, from earlier runs too."""
        known, self._thumbnails = self._thumbnails, {}
        for file in self._folder.glob(f"{glob.escape(self._name)}-*.jpg"):
            with suppress(InputError):
                found = known.get((file, region))
                self._thumbnails[file, region] = (
                    thumbnail(load_image(file, jpeg_side=256), region) if found is None else found
                )
        return list(self._thumbnails.values())
