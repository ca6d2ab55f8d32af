"""A video file among images, where it stands for some of its frames."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.folders.listing import is_video
from onesdaug.inputs.images.decoding import ImageLike
from onesdaug.inputs.images.region import split_part
from onesdaug.inputs.reader import Reader, Source
from onesdaug.inputs.video import Frame
from onesdaug.inputs.video.sampling import NAMED_WITHIN, frame_near, spaced_frames

EXAMPLES_A_VIDEO = 20
"""The most frames that a labelled video gives. Any video gives at most one a second."""
_TIME = re.compile(r"#t=(\d+\.?\d*)$")


def frame_name(file: object, seconds: float) -> str:
    """Return what to call a frame: its file and its time, as a browser's address would."""
    return f"{file}#t={seconds:.2f}"


def file_of(name: str) -> str:
    """Return the file in the name of an image, of a frame, or of a region of either."""
    return _TIME.sub("", split_part(name)[0])


def seconds_of(name: str) -> float | None:
    """Return the time in the name of a frame, or of a region of one."""
    time = _TIME.search(split_part(name)[0])
    return float(time[1]) if time else None


def as_jpeg(frame: Frame) -> bytes:
    """Return a frame as a JPEG file. `teach` knows a frame by the pixels of this file."""
    frame.picture().save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return data.getvalue()


def frame_file(name: Path) -> bytes | None:
    """Return the JPEG of the frame that has this name, or None if it is no frame's name."""
    if (seconds := seconds_of(str(name))) is None:
        return None
    video = Path(file_of(str(name)))
    if abs((frame := frame_near(video, seconds)).seconds - seconds) > NAMED_WITHIN:
        raise InputError(f"{video} has no frame at {seconds:.2f} seconds. Correct the time.")
    return as_jpeg(frame)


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
