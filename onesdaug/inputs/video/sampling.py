"""Taking some frames of a recording, while decoding as little of the rest as can be."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from onesdaug.errors import InputError
from onesdaug.files import stamp_of
from onesdaug.inputs.video.decoder import Video
from onesdaug.inputs.video.frame import Frame
from onesdaug.inputs.video.source import VideoSource

if TYPE_CHECKING:
    import av

_INDEXED = ("mp4", "matroska", "avi")
"""The containers that list their key frames, so that a seek is quick and exact."""
_SURVEY_PACKETS, _SURVEY_BYTES = 20_000, 128 << 20
_WIDE_GAP = 30.0
"""From this gap on, a recording with no index gives a key frame near each time that is due."""
_ROUNDING, _FOREVER = 1e-6, 1e9
NAMED_WITHIN = 0.005 + _ROUNDING
"""A frame's name gives its time to this many seconds."""


@dataclass(frozen=True)
class _Survey:
    """What reading a recording's packets shows. Of a large one, only the start is read."""

    seconds: float
    """Its length."""
    is_estimate: bool
    can_seek: bool
    key_seconds: float
    """The mean time between two key frames."""

    @classmethod
    def of(cls, source: VideoSource) -> _Survey:
        with source.opened() as video:
            start, end, keys, read, is_whole = math.inf, -math.inf, 0, 0.0, True
            for count, packet in enumerate(video.packets()):
                seconds = video.seconds_of(packet)
                start, end = min(start, seconds), max(end, seconds)
                keys, read = keys + packet.is_keyframe, max(read, packet.pos or 0)
                if read and (count > _SURVEY_PACKETS or read > _SURVEY_BYTES):
                    is_whole = False
                    break
            stated, key_seconds = video.stated_seconds or 0.0, max(end - start, 0) / max(keys, 1)
            is_indexed = stated and any(name in video.container.format.name for name in _INDEXED)
            if not (is_whole or is_indexed):
                by_size = (end - start) * (video.container.size or read) / read
                return cls(stated if stated > by_size / 1.5 else by_size, True, False, key_seconds)
            if not is_whole:
                video.seek(start + stated)
                end = max(map(video.seconds_of, video.packets()), default=start + stated - 0.1)
            seen = max(end - start, 0.0)
            is_right = seen < stated <= 1.05 * seen + 1
            return cls(stated if is_right else seen + 0.01, False, not is_whole, key_seconds)


class _Picker:
    """Reads on from where a video is, and gives one frame for each period of `gap` seconds.

    That is the first frame which starts in the period, or else the one that stands throughout it.
    """

    def __init__(self, video: Video, gap: float, due: float = 0.0, leeway: float = 0.0) -> None:
        self._video, self._gap = video, gap
        self.due = due
        """The start of the next period."""
        self._leeway = leeway
        """A key frame that is this much too early will do."""
        self.position = 0
        """The bytes of the file that have been read."""

    def __iter__(self) -> Iterator[Frame]:
        standing = None
        for frame in self._video.decoded(self._needed_packets()):
            if not self._is_due(frame.seconds, frame.raw.key_frame):
                standing = frame
                continue
            if standing and frame.seconds >= self.due + self._gap - _ROUNDING:
                yield standing
            period = int((frame.seconds + self._leeway) / self._gap + _ROUNDING)
            standing, self.due = None, (period + 1) * self._gap
            yield frame
        if standing and self._video.end_of(standing) >= self.due + self._gap - _ROUNDING:
            yield standing

    def _is_due(self, seconds: float, is_key: bool) -> bool:
        return seconds >= self.due - self._leeway * is_key - _ROUNDING

    def _needed_packets(self) -> Iterator[av.Packet]:
        """Yield the packets from the last key frame before each time that is due."""
        held: list[av.Packet] = []
        fed_for = 0.0
        for packet in self._video.packets():
            seconds, self.position = self._video.seconds_of(packet), packet.pos or self.position
            if held and packet.is_keyframe and seconds <= self.due:
                held.clear()
                self._video.skip_to(seconds)
            held.append(packet)
            # The decoder gives a frame a few packets late, so it is fed until that one has come.
            if fed_for == self.due or self._is_due(seconds, packet.is_keyframe):
                fed_for = self.due
                yield from held
                held.clear()
        yield from held


def spaced_frames(
    path: Path, most: int | None = None, gap: float = 1.0, *, in_order: bool = True
) -> Iterator[Frame]:
    """Yield a frame every `gap` seconds, or at a wider gap if that would be over `most`.

    Unless they must be `in_order`, a long recording's first frames come quickly and from all of it.
    """
    source = VideoSource(str(path))
    survey = _Survey.of(source) if most else None
    with source.opened() as video:
        if not (most and survey):
            yield from _Picker(video, gap)
        elif (gap := max(gap, survey.seconds / most)) > survey.key_seconds / 2 and survey.can_seek:
            periods = min(most, math.ceil(survey.seconds / gap))
            yield from _by_seeking(video, gap, periods, in_order)
        else:
            yield from _by_reading(video, gap, most, survey.is_estimate)
        video.report_damage()


def frame_near(path: Path, seconds: float) -> Frame:
    """Return the first frame from a time on, or raise `InputError` if the recording ends before."""
    survey = _survey(path, stamp_of(path))
    with VideoSource(str(path)).opened() as video:
        picker = _Picker(video, _FOREVER)
        found = next(frames := iter(picker), None)  # Times are counted from the first frame.
        if (due := seconds - NAMED_WITHIN) > 0:
            picker.due = due
            found = _seek(video, due, _FOREVER) if survey.can_seek else next(frames, None)
    if not found:
        raise InputError(f"{path} has no frame at {seconds:.2f} seconds. Correct the time.")
    return found


@lru_cache(16)
def _survey(path: Path, stamp: tuple[int, ...]) -> _Survey:
    return _Survey.of(VideoSource(str(path)))


def _by_reading(video: Video, gap: float, most: int, is_estimate: bool) -> Iterator[Frame]:
    picker = _Picker(video, gap, leeway=gap / 4 if is_estimate and gap >= _WIDE_GAP else 0.0)
    left = most
    for frame in picker:
        # If it is longer than it seemed, some frames are still left for the rest of it.
        unread = 1 - picker.position / (video.container.size or math.inf) if is_estimate else 0
        if left > max(most * unread / 2, 0):
            left -= 1
            yield frame


def _by_seeking(video: Video, gap: float, periods: int, in_order: bool) -> Iterator[Frame]:
    if not (first := next(iter(_Picker(video, gap)), None)):
        return
    yield first
    times, seen = [period * gap for period in range(1, periods)], {first.seconds}
    if not in_order:
        random.Random(0).shuffle(times)
        video.seek(gap)  # Matroska reads its index at the first seek.
        times.sort(key=lambda seconds: round(2 * video.seconds_since_key(seconds)))
    for seconds in times:
        if (frame := _seek(video, seconds, gap)) and frame.seconds not in seen:
            seen.add(frame.seconds)
            yield frame


def _seek(video: Video, seconds: float, gap: float) -> Frame | None:
    video.seek(max(0.0, seconds - 1))  # An index may have decoding times, which are a bit earlier.
    return next(iter(_Picker(video, gap, seconds)), None)
