"""Starting a watcher with a page for each of its enrolments, on one decoder and one encoder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from onesdaug.inputs.images.region import Regions
from onesdaug.inputs.reader import DEFAULT_READER
from onesdaug.runtime.shared import SharedChain
from onesdaug.teach.camera.event_log import EventLog
from onesdaug.teach.camera.view import CameraView
from onesdaug.teach.contents import Page
from onesdaug.teach.session import open_session
from onesdaug.watch.kept_frames import KeptFrames
from onesdaug.watch.watcher import Watcher, check_request


@contextmanager
def open_camera(
    source: str,
    files: Sequence[Path],
    chain: SharedChain,
    hold: float = 1.0,
    doubtful: Path | None = None,
    threshold: object = None,
    regions: Regions | None = None,
) -> Iterator[tuple[Watcher, list[Page]]]:
    """Lock the enrolments, which need not exist. Each one's frames go in a folder beside it."""
    check_request(files, hold)
    folders = {file: file.with_name(f"{file.stem}-camera") for file in files}
    with ExitStack() as stack:
        sessions = {}
        for file, folder in folders.items():
            given = doubtful or folder / "questions", file, chain, DEFAULT_READER
            opening = open_session(*given, is_camera=True, threshold=threshold, regions=regions)
            sessions[file] = stack.enter_context(opening)
        watcher = Watcher(
            source,
            files,
            chain,
            lambda file: sessions[file].classifier,
            hold,
            doubtful,
            stamp=lambda file: sessions[file].fits,
        )
        pages = []
        for enrolment in watcher.enrolments:
            session, folder = sessions[enrolment.file], folders[enrolment.file]
            folder.mkdir(0o700, exist_ok=True)
            enrolment.has_page = True
            if not doubtful:
                enrolment.kept = KeptFrames(session.heap.source, enrolment.name, is_ours=True)
            enrolment.listeners.append(events := EventLog(folder / "events"))
            stack.enter_context(closing(events))
            pages.append(Page(session, CameraView(watcher, enrolment, session, events)))
            session.heap.start()
        yield watcher, pages
