"""A video file among images, where it stands for some of its frames."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.decoding import ImageLike
from onesdaug.inputs.folders import is_video
from onesdaug.inputs.reader import Reader, Source
from onesdaug.inputs.video import Frame, VideoSource

EXAMPLES_A_VIDEO = 20
"""The most frames that a labelled video gives. Any video gives at most one a second."""
_TIME = re.compile(r"#t=[\d.]+$")


def frame_name(file: object, seconds: float) -> str:
    """Return what to call a frame: its file and its time, as a browser's address would."""
    return f"{file}#t={seconds:.2f}"


def file_of(name: str) -> str:
    """Return the file in the name of an image or of a frame."""
    return _TIME.sub("", name)


def spaced_frames(path: Path, most: int | None = None, gap: float = 1.0) -> Iterator[Frame]:
    """Yield a frame every `gap` seconds, or fewer if that would be over about `most`."""
    with VideoSource(str(path)).opened() as video:
        gap, due = max(gap, (video.duration or 0) / most if most else 0), 0.0
        for frame in video.frames():
            if frame.seconds >= due - 1e-6:
                due = (int(frame.seconds / gap + 1e-6) + 1) * gap
                yield frame


def with_frames(
    sources: Iterable[Source | ImageLike], reader: Reader
) -> Iterable[Source | ImageLike]:
    """Return the sources with each video file replaced by frames, if the reader takes videos."""
    if not reader.videos or (isinstance(sources, Sized) and not any(map(_video_path, sources))):
        return sources

    class Expanded:
        def __iter__(self) -> Iterator[Source | ImageLike]:
            for source in sources:
                if path := _video_path(source):
                    yield from _frames(path, getattr(source, "label", None), reader)
                else:
                    yield source

    return Expanded()


def _video_path(source: Source | ImageLike) -> Path | None:
    image = source.image if isinstance(source, Source) else source
    return image if isinstance(image, Path) and is_video(image) else None


def _frames(path: Path, label: str | None, reader: Reader) -> Iterator[Source]:
    try:
        for frame in spaced_frames(path, EXAMPLES_A_VIDEO if label else None):
            yield Source(
                frame.picture(), label, frame_name(path.name if label else path, frame.seconds)
            )
    except InputError as error:
        reader.skip(path, error)
