"""What the page shows: its state, its lists of pictures, and the pictures themselves."""

from __future__ import annotations

import os
import secrets
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from onesdaug.bundle.caveats import caveat
from onesdaug.classifier import class_names
from onesdaug.errors import InputError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.inputs.images.decoding import as_image
from onesdaug.inputs.images.region import Region, part_name, split_part
from onesdaug.inputs.images.resizing import to_jpeg
from onesdaug.inputs.lists.labelled import as_csv
from onesdaug.inputs.video import Frame
from onesdaug.inputs.video.clips import as_jpeg, file_of, frame_name, seconds_of
from onesdaug.inputs.video.sampling import frame_near
from onesdaug.teach.camera.view import CameraView
from onesdaug.teach.guidance import CheckResult, guidance
from onesdaug.teach.session import Session
from onesdaug.teach.sorted_heap import SortedHeap
from onesdaug.text import storable

Document = dict[str, Any]
_MOST_LISTED, _LIKELIEST = 100, 6


class Page:
    """The contents of one enrolment's page. With a `camera`, it shows a running watcher too."""

    def __init__(self, session: Session, camera: CameraView | None = None) -> None:
        self.session, self.camera, self._run = session, camera, secrets.token_hex(4)
        self.thumbnail = lru_cache(500)(self._thumbnail)
        self._frame_near = lru_cache(4)(frame_near)

    def state(self) -> Document:
        """Return all that surrounds the pictures."""
        version, session = self.session.version, self.session
        now, heap = session.now(), session.heap
        with ThreadPoolExecutor(1) as pool:  # After a label, each of these takes a core a while.
            doubts, places = pool.submit(lambda: now.doubts), Counter(now.places)
        labels, classifier = now.notes.labels, now.classifier
        counts, unreadable = (
            classifier.enrolment.counts,
            list(map(storable, heap.unreadable.values())),
        )
        return {
            "version": f"{self._run}-{version}",
            "source": self.camera.source if self.camera else storable(heap.source.absolute().name),
            "file": storable(str(session.path)),
            "camera": self.camera and {"events": self._last_event()},
            "videos": [storable(video.name) for video in heap.videos],
            "images": now.count,
            "waiting": len(now.open_rows) + heap.total - heap.done,
            "reading": {"done": heap.done, "total": heap.total, "finished": now.is_finished},
            "sampled_from": heap.sampled_from,
            "failure": heap.failure,
            "caveat": caveat(classifier.bundle.manifest),
            "unreadable": {"count": len(unreadable), "reasons": unreadable[:_MOST_LISTED]},
            "regions": [{"name": name, "edges": edges} for name, edges in _regions(now).items()],
            "has_fixed_regions": session.has_fixed_regions,
            "can_sort": now.can_sort,
            "reads_names": class_names.are_used(classifier.enrolment, classifier.bundle),
            "classes": [
                {
                    "key": key,
                    **one._asdict(),
                    "examples": counts.get(one.name, 0),
                    "sorted": places[key],
                }
                for key, one in sorted(
                    labels.classes.items(), key=lambda pair: pair[1].name.casefold()
                )
            ],
            "unknown": places[UNKNOWN],
            "skipped": len(now.ids_in("skipped")),
            "doubts": [doubt.message for doubt in doubts.result()[:_MOST_LISTED]],
            "accuracy": asdict(CheckResult.of(now.outcomes)),
            "guidance": asdict(guidance(now)),
            "undo": now.notes.done[-1].words if now.notes.done else None,
            "redo": now.notes.undone[-1].words if now.notes.undone else None,
            "commands": self._commands(),
        }

    def cards(self, ids: Sequence[str]) -> list[Document]:
        """Describe those of these pictures that are in the heap or have a label."""
        now = self.session.now()
        labels, rows = now.notes.labels, {id: now.row_of(id) for id in ids}
        cards = {
            id: {"id": id, "label": labels.key_of(id), "skipped": id in labels.skipped}
            | ({"name": now.images[row].name} if row is not None else self._elsewhere(now, id))
            for id, row in rows.items()
            if row is not None or labels.key_of(id)
        }
        known = {id: now.features[row] for id, row in rows.items() if row is not None}
        if known and now.can_sort:
            results = now.classifier.predictor.results([*known.values()], now.classifier.threshold)
            for id, result in zip(known, results, strict=True):
                cards[id] |= {
                    "guess": UNKNOWN if result.unknown else labels.key_by_name[result.label],
                    "confidence": result.confidence,
                    "likeliest": [
                        labels.key_by_name[name] for name, _ in result.best_scores(_LIKELIEST)
                    ],
                }
        return list(cards.values())

    def events(self) -> list[Document]:
        """Describe the camera's events, the latest first, with any label that one was given."""
        now, cards = self.session.now(), []
        labels = now.notes.labels
        given = {one.name: (id, one.key) for id, own in labels.examples.items() for one in own}
        for one in reversed(self.camera.events.events if self.camera else []):
            edges, event = one.edges if now.classifier.regions else None, one.event
            example, label = given.get(part_name(one.frame, edges), (None, None))
            cards.append(
                {
                    "id": f"{one.frame}-{event.region}-{event.seconds}",
                    "shot": one.frame,
                    "edges": edges,
                }
                | {"name": event.region, "label": label, "example": example, "event": asdict(event)}
                | {"guess": labels.key_by_name.get(event.label), "confidence": event.confidence}
            )
        return cards

    def timeline(self, number: int) -> list[Document]:
        """Return the answer for each frame that was taken from a video, in order of time."""
        now, video, marks = self.session.now(), storable(str(self._video(number))), []
        for row, image in enumerate(now.images):
            for name in image.names:
                if file_of(name) == video:
                    where = {"seconds": seconds_of(name), "edges": split_part(name)[1]}
                    is_labelled = bool(now.notes.labels.key_of(image.id))
                    marks.append(where | {"answer": now.places[row], "labelled": is_labelled})
        return sorted(marks, key=lambda mark: float(str(mark["seconds"])))

    def shot(self, token: str) -> tuple[bytes, str]:
        """Return a frame that the page has shown, as the file that would be saved, and its name."""
        if self.camera and token.startswith("event-"):
            return self.camera.events.jpeg(token), token
        frame, name = self._frame(token)
        return as_jpeg(frame), name

    def picture_of_shot(self, token: str, edges: Region | None, side: int) -> bytes:
        """Return a frame, or a region of it, for people to look at."""
        if edges or token.startswith("event-"):
            return to_jpeg(as_image(self.shot(token)[0], None, side, edges), side)
        return to_jpeg(self._frame(token)[0].picture(side), side)

    def labels_as_csv(self) -> str:
        """Return the user's labels, with the absolute path of each file, for `enroll` or `eval`."""
        now, rows = self.session.now(), list[tuple[str, str]]()
        for id in now.notes.labels.ids:
            if key := now.notes.labels.key_of(id):
                row, saved = now.row_of(id), now.notes.pictures.get(id)
                paths = [*self.session.pictures.candidates(id, saved)][:1]
                if row is not None and not self.camera:
                    paths = now.images[row].names
                rows += [(os.path.abspath(path), now.notes.labels.name_of(key)) for path in paths]
        return as_csv(rows)

    def _thumbnail(self, id: str, region: Region | None, side: int, is_whole: bool) -> bytes:
        if not (path := self.session.picture_of(id)):
            raise InputError("Its picture is lost.")
        depth = self.session.classifier.reader.bit_depth
        picture: Image.Image = as_image(
            Path(split_part(path)[0] if is_whole else path), depth, side, region
        )
        return to_jpeg(picture, side)

    def _elsewhere(self, now: SortedHeap, id: str) -> Document:
        """Describe a labelled picture that is not in the heap."""
        saved, own = now.notes.pictures.get(id), now.notes.labels.examples.get(id)
        name = own[0].name if own else storable(Path(saved or id).name)
        return {"name": name, "lost": not any(self.session.pictures.candidates(id, saved))}

    def _video(self, number: int) -> Path:
        if not 0 <= number < len(videos := self.session.heap.videos):
            raise InputError("That video is no longer there.")
        return videos[number]

    def _frame(self, token: str) -> tuple[Frame, str]:
        """Return a live frame, or the one for a token of `video-NUMBER-MILLISECONDS`."""
        kind, *numbers = token.split("-")
        if self.camera and kind == "live":
            return self.camera.frame(token), time.strftime("%Y%m%d-%H%M%S")
        if kind != "video" or len(numbers) != 2 or not all(map(str.isdecimal, numbers)):
            raise InputError("There is no such frame.")
        frame = self._frame_near(video := self._video(int(numbers[0])), int(numbers[1]) / 1000)
        return frame, storable(frame_name(video.name, frame.seconds))

    def _last_event(self) -> str:
        events = self.camera.events.events if self.camera else []
        return f"{events[-1].frame} {events[-1].event}" if events else ""

    def _commands(self) -> dict[str, str]:
        """Return the commands that do what the page has shown."""
        session, reader = self.session, self.session.classifier.reader
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        file, source, folder = (
            os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
            for path in (session.path, session.heap.source, session.classifier.bundle.folder)
        )
        is_clip = session.heap.source.is_file()
        sorts = not (is_clip or session.heap.videos or session.classifier.regions)
        classify = [file, source, "--skip-unreadable", *["--sort-into", "sorted"] * sorts]
        classify += [f"--include={one}" for one in reader.include]
        classify += [f"--exclude={one}" for one in reader.exclude]
        classify += [f"--bit-depth={reader.bit_depth}"] * bool(reader.bit_depth)
        if session.pictures.folder.is_relative_to(os.path.abspath(source)):
            classify.append(f"--exclude={session.pictures.folder.name}")
        words = {
            "classify": classify,
            "watch": [source if is_clip else "CAMERA", file, *["--page"] * (not is_clip)],
            "pack": [file, "--out", "classifier.onnx"],
        }
        bundle = [] if folder == "onesdaug-bundle" else ["--bundle", folder]
        return {
            name: storable(join(["onesdaug", name, *rest, *bundle]))
            for name, rest in words.items()
            if not (self.camera and name == "classify")
        }


def _regions(now: SortedHeap) -> dict[str, Region]:
    """Return the named regions, or else any one region under an empty name."""
    classifier = now.classifier
    return classifier.regions or ({"": classifier.region} if classifier.region else {})
