"""From an open container's packets to frames whose time only goes forward."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.video.frame import Frame

if TYPE_CHECKING:
    import av

log = logging.getLogger(__name__)
SECONDS_TO_READ = 60.0
"""A live source that sends no picture for this long is closed."""
_PACING_SECONDS = 2.0
_NO_TIMESTAMPS = 0x80
"""FFmpeg's flag for a format that has none."""
_JITTER_SECONDS = 0.25
"""Timestamps that go back by more than this, or at a key frame, have started again."""
if TYPE_CHECKING:
    import av

_NOT_VIDEO = re.compile(r"tty|x?bin|adf|idf|ico|concat|hls|dash|imf|sdp|image2.*|.*_pipe")
"""Formats of files that FFmpeg would draw as text, read as one picture, or follow to others."""
_ENDLESS_BYTES = (1 << 31) - 1
"""Some cameras give an endless reply this length, or a greater one."""


class Video:
    """An open source."""

    def __init__(self, name: str, container: av.container.InputContainer, is_live: bool) -> None:
        from av.stream import Discard

        self.name, self.container = name, container
        self.is_live = is_live
        """Whether its frames come as they happen. A URL may also lead to a recording."""
        self.stream = stream = picture_stream(container, name)
        self.has_clock = not container.format.flags & _NO_TIMESTAMPS
        """Whether it has timestamps. Without them, its frames are timed by their rate."""
        for other in container.streams:
            if other.index != stream.index:  # So HLS fetches one of its qualities, and not all.
                other.discard = Discard.all
        self._check_size(stream.codec_context.width, stream.codec_context.height)
        # Decoding several frames at once would hold each one back, and would hide a damaged one.
        stream.codec_context.thread_type = "SLICE"
        stream.codec_context.options = {"max_pixels": str(limits.PIXELS)}
        assert stream.time_base
        self._tick = stream.time_base.numerator, stream.time_base.denominator
        self._step = max(1, round(1 / float(stream.guessed_rate or 25) / self._in_seconds(1)))
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._first: int | None = None
        """The timestamp of the first frame."""
        self._seconds, self._is_joining, self._is_timed = 0.0, True, True
        self._refused: list[float] = []
        """The times of the packets that the decoder refused."""
        self._patched: list[float] = []
        """The times of the frames in which it had to paint over missing parts."""

    @property
    def stated_seconds(self) -> float | None:
        """How long it says that its picture lasts. That is often wrong, so it is only a hint."""
        stream = self.stream
        if self.container.format.name == "avi" and stream.frames:
            return self._in_seconds(stream.frames)
        if stream.duration:
            return self._in_seconds(stream.duration)
        if clock := stream.metadata.get("DURATION"):  # Matroska's, as hours, minutes and seconds.
            return sum(float(part) * 60**n for n, part in enumerate(clock.split(":")[::-1]))
        return self.container.duration / 1e6 if self.container.duration else None

    def frames(self) -> Iterator[Frame]:
        """Yield every frame that can be decoded. A damaged recording then raises `InputError`."""
        yield from self.decoded(self._keeping_up() if self.is_live else self.packets())
        if not self.is_live:
            self.report_damage()

    def packets(self) -> Iterator[av.Packet]:
        """Yield the picture's packets, with timestamps that carry on where the source's restart."""
        shift, before, end, has_key = 0, None, 0, False
        for packet in self._demuxed():
            step = packet.duration or self._step
            stamp = packet.pts if packet.dts is None else packet.dts
            self._is_timed = stamp is not None
            if stamp is None:
                packet.pts = end
            else:
                shown = stamp if packet.pts is None else packet.pts
                back = 0 if before is None else before - stamp
                if back > 0 and (packet.is_keyframe or self._in_seconds(back) > _JITTER_SECONDS):
                    shift = end - shown if packet.is_keyframe else shift + back + step
                    self._is_joining = True
                before = packet.dts  # Only the decoding times are in order.
                packet.pts = shown + shift
            end = max(end, packet.pts + max(step, self._step))
            # What comes before the first key frame refers to pictures that are not there.
            if has_key := has_key or packet.is_keyframe:
                yield packet

    def seconds_of(self, packet: av.Packet) -> float:
        """Return the time of a packet's frame, counted from the first frame that was decoded."""
        return self._in_seconds(packet.pts or 0) - self._in_seconds(self._first or 0)

    def end_of(self, frame: Frame) -> float:
        """Return when a frame ends, as far as it says."""
        return frame.seconds + self._in_seconds(frame.raw.duration or self._step)

    def decoded(self, packets: Iterable[av.Packet]) -> Iterator[Frame]:
        """Yield the frames of these packets. Damaged ones are left out, and noted."""
        for packet in packets:
            yield from self._decode(packet)
        yield from self._decode(None)

    def seek(self, seconds: float) -> None:
        """Go to a key frame at or before a time. `packets` then starts from there."""
        self.container.seek(self._timestamp_at(seconds), stream=self.stream)
        self.skip_to(0.0)

    def seconds_since_key(self, seconds: float) -> float:
        """Return how much must be decoded to reach a time, by the container's index."""
        index, stamp = self.stream.index_entries, self._timestamp_at(seconds)
        key = index.search_timestamp(stamp)
        return self._in_seconds(stamp - index[key].timestamp) if key >= 0 else seconds

    def skip_to(self, seconds: float) -> None:
        """Have the decoder start afresh, at a key frame of this time."""
        self.stream.codec_context.flush_buffers()
        self._seconds, self._is_joining = seconds, True

    def report_damage(self) -> None:
        """Raise `InputError` if frames were lost, and warn of any that were only blemished."""
        if is_cut_off(self.container, self.stream):
            raise InputError(
                f"{self.name} is cut off after {self._seconds:.1f} seconds: it has fewer bytes "
                "than its header says. Copy the whole file again."
            )
        if self._first is None:
            raise InputError(
                f"No frame of {self.name} can be decoded. It is damaged or encrypted, or its "
                f"frames have over {limits.PIXELS:,} pixels. Check that a player shows it."
            )
        if lost := self._refused + self._patched:
            frames = f"{len(lost):,} frame{'s' * (len(lost) > 1)}"
            damage = f"{self.name} is damaged at {min(lost):.1f} seconds, which cost {frames}."
            if self._refused:
                raise InputError(f"{damage} Copy the whole file again, or cut that part out.")
            log.warning(f"{damage} The rest was read.")

    def _in_seconds(self, ticks: int) -> float:
        return ticks * self._tick[0] / self._tick[1]

    def _timestamp_at(self, seconds: float) -> int:
        return (self._first or 0) + round(seconds / self._in_seconds(1))

    def _demuxed(self) -> Iterator[av.Packet]:
        pictured = time.monotonic()
        while True:
            try:
                for packet in self.container.demux():
                    if packet.size and packet.stream.index == self.stream.index:
                        yield packet
                        pictured = time.monotonic()
                    elif self.is_live and time.monotonic() - pictured > SECONDS_TO_READ:
                        return  # Only its sound is left.
                return
            except BlockingIOError:  # A Mac's camera says so whenever its next frame is not ready.
                if time.monotonic() - pictured > SECONDS_TO_READ:
                    return
                time.sleep(0.005)

    def _keeping_up(self) -> Iterator[av.Packet]:
        """Yield a live stream's packets, or only its key frames while decoding falls behind."""
        is_behind, skips, waited = False, False, 0.0
        since = asked = time.monotonic()
        reached = self._seconds
        for packet in self.packets():
            now = time.monotonic()
            waited += now - asked
            if (spent := now - since) > _PACING_SECONDS:
                # A reader that never waits has a queue before it, which it must be gaining on.
                is_behind = waited < 0.03 * spent and self._seconds - reached < 1.2 * spent
                since, waited, reached = now, 0.0, self._seconds
            skips = is_behind if packet.is_keyframe else skips
            if packet.is_keyframe or not skips:
                yield packet
            asked = time.monotonic()

    def _decode(self, packet: av.Packet | None) -> Iterator[Frame]:
        import av

        try:
            decoded = self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._note_damage(self._refused)
            return
        for raw in decoded:
            if raw.is_corrupt:
                self._note_damage(self._patched)
                continue
            frame = Frame(self._time_of(raw), raw, self._pixel_aspect)
            self._check_size(*frame.size)
            if self._is_joining:
                self._check_colours(frame)
            self._seconds, self._is_joining = frame.seconds, False
            yield frame

    def _time_of(self, raw: av.VideoFrame) -> float:
        if self._first is None:
            self._first = raw.pts or 0
        if raw.pts is None or not (self._is_timed or self._is_joining):
            # Without timestamps, packets are in the order of decoding and frames in their own.
            return self._seconds + self._in_seconds(raw.duration or self._step)
        return max(self._seconds, self._in_seconds(raw.pts) - self._in_seconds(self._first))

    def _note_damage(self, times: list[float]) -> None:
        # Where a stream is joined, some frames may refer to earlier ones. That is no damage.
        if not (self._is_joining or self.is_live):
            times.append(self._seconds)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > limits.PIXELS:
            raise InputError(
                f"The frames of {self.name} are {width} x {height}, over the limit of "
                f"{limits.PIXELS:,} pixels. Make it smaller."
            )

    def _check_colours(self, frame: Frame) -> None:
        import av

        try:
            frame.picture(16)
        except av.FFmpegError:
            raise InputError(
                f"The colours of {self.name} are stored in a form that FFmpeg cannot convert, such "
                "as YCgCo or ICtCp. Save it again as BT.709."
            ) from None


@cache
def video_formats() -> str:
    """Return the formats that a file may have, as FFmpeg's `format_whitelist`."""
    import av

    return ",".join(name for name in av.formats_available if not _NOT_VIDEO.fullmatch(name))


def picture_stream(container: av.container.InputContainer, name: str) -> av.VideoStream:
    """Return the stream that a player shows: a moving one, the default, and then the largest."""
    from av.stream import Disposition

    def rank(stream: av.VideoStream) -> tuple[bool, bool, bool, int]:
        codec = stream.codec_context
        is_default = bool(stream.disposition & Disposition.default)
        is_film = codec.name not in ("mjpeg", "png")  # A thumbnail is not always marked as one.
        return stream.frames != 1, is_film, is_default, codec.width * codec.height

    covers = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & covers]
    if not streams:
        raise InputError(f"{name} is not a video: it has no moving picture. Give one that has.")
    if not (streams := [stream for stream in streams if stream.codec_context]):
        raise InputError(f"FFmpeg has no decoder for the video in {name}. Save it as H.264.")
    return max(streams, key=rank)


def holds_stills(container: av.container.InputContainer) -> bool:
    """Return whether it is one image file, or several end to end."""
    return container.format.name.endswith("_pipe") or container.format.name in ("image2", "mjpeg")


def has_an_end(container: av.container.InputContainer) -> bool:
    """Return whether what a URL gave is a recording, and not a live stream."""
    kind, size = container.format.name, container.size or 0
    if kind == "mpjpeg" or holds_stills(container):
        return False
    if kind not in ("hls", "dash") and 0 < size < _ENDLESS_BYTES:
        return True
    # MP4 that is sent in fragments states the length of those that have come so far.
    is_fragmented = "mp4" in kind and (
        re.search("iso[56]", container.metadata.get("compatible_brands", ""))
        or not any(stream.frames for stream in container.streams.video)
    )
    return (container.duration or 0) >= 1e6 and not is_fragmented


def is_cut_off(container: av.container.InputContainer, stream: av.VideoStream) -> bool:
    """Return whether a file ends before the last byte that its index or its header names.

    FFmpeg takes such an end for the true one, and tells only its log.
    """
    if not (size := container.size):
        return False
    if "mp4" in container.format.name and len(index := stream.index_entries):
        return index[-1].pos + index[-1].size > size
    if not os.path.isfile(path := container.name.removeprefix("file:")):
        return False
    with open(path, "rb") as file:
        return _promised_bytes(file.read(128)) > size


def _promised_bytes(start: bytes) -> int:
    """Return the size in the header of AVI or Matroska, or 0 if the writer left it open."""
    if start.startswith(b"RIFF"):
        stated = int.from_bytes(start[4:8], "little")
        return stated if stated < _ENDLESS_BYTES else 0
    if segment := re.match(rb"\x1aE\xdf\xa3.*?\x18S\x80g\x01(.{7})", start, re.DOTALL):
        return 0 if segment[1] == b"\xff" * 7 else segment.end() + int.from_bytes(segment[1], "big")
    return 0
