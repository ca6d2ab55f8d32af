"""Finding the picture of each example, and saving the frames that would otherwise be lost."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import xxhash

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import image_id
from onesdaug.errors import InputError
from onesdaug.files import stamp_of, write_atomically
from onesdaug.inputs.datasets import OWN_LIST
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import part_name, split_part
from onesdaug.inputs.lists.labelled import as_csv
from onesdaug.inputs.lists.rows import rows_of
from onesdaug.inputs.video.clips import file_of, seconds_of
from onesdaug.teach.heap import HeapImage
from onesdaug.text import read_text

_KEPT_BY_WATCH = re.compile(r".+-\d{8}-\d{6}-\d+s\.jpg")


class Pictures:
    """Where labelled pictures are. A photo stays put, and a frame is saved beside the enrolment."""

    def __init__(self, path: Path, enrolment: Enrolment, bit_depth: int | None) -> None:
        self.folder = Path(os.path.abspath(path.with_name(f"{path.stem}-examples")))
        self._bit_depth = bit_depth
        self._enrolled = {one.id: one for one in enrolment.header.examples}
        self._folders = enrolment.header.folders
        self._id_of = lru_cache(10_000)(self._read_id)

    def id_of(self, picture: str) -> str:
        """Return the hash of a picture's pixels, or raise `InputError` if it cannot be read."""
        return self._id_of(picture, stamp_of(Path(file_of(picture))))

    def candidates(self, id: str, remembered: str | None) -> Iterator[str]:
        """Yield the files that exist where a picture was, without reading them."""
        places = [remembered] if remembered else []
        if entry := self._enrolled.get(id):
            places += [os.path.join(one, entry.name) for one in self._folders.get(entry.label, ())]
        return (place for place in places if os.path.isfile(file_of(place)))

    def find(self, id: str, remembered: str | None) -> str | None:
        """Return a picture's path. A file that now has other pixels is never taken for it."""
        for place in self.candidates(id, remembered):
            with suppress(InputError):
                # `enroll` knows a video's frame by its pixels before they are made a JPEG.
                if self.id_of(place) == id or seconds_of(place) is not None:
                    return place
        return None

    def listed(self, ids: Collection[str]) -> dict[str, str]:
        """Return the paths of those of these pictures that the folder's own list has."""
        found, file = {}, self.folder / OWN_LIST
        for _, (name, *_) in (
            rows_of(read_text(file, ""), ",", file) if ids and file.exists() else ()
        ):
            with suppress(InputError):
                if (id := self.id_of(path := str(self.folder / name))) in ids:
                    found[id] = path
        return found

    def keep(self, image: HeapImage) -> str:
        """Return a lasting path for an image of the heap."""
        (file, region), name = split_part(image.file), split_part(image.name)[0]
        if seconds_of(name) is None and not _KEPT_BY_WATCH.fullmatch(name):
            return os.path.abspath(image.file)
        return part_name(self.save_frame(Path(file).read_bytes(), name), region)

    def save_frame(self, jpeg: bytes, name: str) -> Path:
        """Save a whole frame, unless it is there already, and return its file."""
        stem = re.sub(r"[^\w.-]+", "-", name.removesuffix(".jpg").replace("#t=", "-"), flags=re.A)
        file = self.folder / f"{stem[-100:].lstrip('.-')}-{xxhash.xxh32_hexdigest(jpeg)}.jpg"
        if not file.exists():
            self.folder.mkdir(0o700, exist_ok=True)
            write_atomically(file, jpeg)
        return file

    def tidy(self, labelled: Iterable[tuple[str, str]], unneeded: Iterable[str]) -> None:
        """List the saved frames among these labelled pictures, and delete the unneeded ones."""
        if not self.folder.is_dir():
            return
        own = [
            (Path(one).name, label) for one, label in labelled if Path(one).parent == self.folder
        ]
        write_atomically(self.folder / OWN_LIST, as_csv(own))
        for file in map(Path, unneeded):
            if file.parent == self.folder:
                file.unlink(missing_ok=True)

    def _read_id(self, picture: str, stamp: tuple[int, ...]) -> str:
        return image_id(load_image(Path(picture), self._bit_depth))
