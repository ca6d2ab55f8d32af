"""Reading the frames of a video file, a stream or a camera, with PyAV."""

from __future__ import annotations

import os
import re
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from onesdaug.errors import InputError, require
from onesdaug.inputs.addresses import filled_in, is_url, shown

if TYPE_CHECKING:
    import av

_CAMERA = re.compile(r"/dev/(video\d+|v4l/.+)|\d{1,2}")
_NOT_VIDEO = ("tty", "bin", "xbin", "adf", "idf", "image2", "concat", "hls", "dash")
"""Formats of files that FFmpeg would draw as text, read as one picture, or follow to others."""
_NETWORK = "rtsp,rtsps,rtp,srtp,udp,tcp,tls,http,https,rtmp,rtmps,crypto"
SECONDS_TO_OPEN, SECONDS_TO_STALL = 10.0, 5.0
_PACING_SECONDS = 2.0
_MISSING_SECONDS = 1.0
"""A file is cut off if its frames end this much before the time that it states."""


@dataclass(frozen=True)
class Frame:
    """One decoded frame. It is converted to RGB only if it is asked for."""

    seconds: float
    """Its time after the first frame."""
    raw: av.VideoFrame

    def picture(self, longest: int | None = None) -> Image.Image:
        """Return it upright and in full-range RGB, perhaps shrunk to a `longest` side."""
        raw = self.raw
        scale = min(1, (longest or np.inf) / max(raw.width, raw.height))
        width, height = (max(1, round(side * scale)) for side in (raw.width, raw.height))
        pixels = raw.reformat(
            width, height, "rgb24", interpolation="AREA", src_color_range=raw.color_range, threads=1
        ).to_ndarray()
        return Image.fromarray(np.rot90(pixels, round(raw.rotation / 90)))


@dataclass(frozen=True, repr=False)
class VideoSource:
    """A file, the URL of a stream, or a local camera. As text, it shows no password."""

    address: str

    def __str__(self) -> str:
        address = self.address
        may_be_secret = is_url(address) or re.search(":.*@", address)
        return shown(address) if may_be_secret and not os.path.isfile(address) else address

    @property
    def is_live(self) -> bool:
        """Whether it is a URL or a camera."""
        return is_url(self.address) or self._is_camera

    @property
    def _is_camera(self) -> bool:
        return bool(_CAMERA.fullmatch(self.address)) and not os.path.isfile(self.address)

    @contextmanager
    def opened(self) -> Iterator[Video]:
        """Open it. Any failure to open or read it becomes an `InputError` that names it."""
        require("watch", "Reading a video")
        import av

        try:
            with self._container() as container:
                kind = container.format.name
                is_other = not self.is_live and (kind in _NOT_VIDEO or kind.endswith("_pipe"))
                if is_other or not container.streams.video:
                    raise InputError(f"{self} is not a video. Give one such as an MP4 file.")
                yield Video(self, container)
        except av.FFmpegError as error:  # Its own text has the address, with any password.
            remedy = (
                "Check its address, any password, and that it is running."
                if self.is_live
                else "Check that it is a video, and that it was copied whole."
            )
            reason = "it sent nothing" if isinstance(error, av.ExitError) else error.strerror
            raise InputError(f"Cannot read {self}: {reason}. {remedy}") from None

    def _container(self) -> av.container.InputContainer:
        import av

        address, options, kind = self.address, {"protocol_whitelist": "file"}, None
        if self._is_camera and sys.platform == "darwin":
            kind, options = "avfoundation", {"framerate": "30"}
        elif self._is_camera and sys.platform != "linux":
            raise InputError("A local camera needs Linux or macOS. Give the URL of its stream.")
        elif self._is_camera:
            kind, address = "v4l2", "/dev/video" * address.isdecimal() + address
        elif self.is_live:  # Over UDP, a lost packet smears the picture until the next key frame.
            options = {"protocol_whitelist": _NETWORK, "rtsp_transport": "tcp", "tls_verify": "1"}
            address, options["analyzeduration"] = filled_in(address), "500000"
            if authorities := ssl.get_default_verify_paths().cafile:
                options["ca_file"] = authorities
        elif os.path.isfile(address):
            address = f"file:{address}"
        else:
            raise InputError(f"There is no video at {self}. Give a file, a URL or a camera.")
        timeout = (SECONDS_TO_OPEN, SECONDS_TO_STALL) if self.is_live else None
        # PyAV 18 needs this to open a file whose title is not UTF-8. Later ones refuse it.
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
        return av.open(address, "r", kind, options, timeout=timeout, **lenient)


@dataclass(frozen=True)
class Video:
    """An open source."""

    source: VideoSource
    container: av.container.InputContainer

    @property
    def is_live(self) -> bool:
        """Whether its frames come as they happen. A URL may also lead to a recording."""
        return self.source.is_live and (self.duration or 0) < 1

    @property
    def duration(self) -> float | None:
        """The seconds that its picture lasts, if it says."""
        stream = self.container.streams.video[0]
        if self.container.format.name == "avi" and stream.frames and stream.time_base:
            return float(stream.frames * stream.time_base)  # FFmpeg shortens it to fit a cut file.
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        if clock := stream.metadata.get("DURATION"):  # Matroska's, as hours, minutes and seconds.
            return sum(float(part) * 60**n for n, part in enumerate(clock.split(":")[::-1]))
        return self.container.duration / 1e6 if self.container.duration else None

    def frames(self) -> Iterator[Frame]:
        """Yield every frame in order. A file that ends early then raises `InputError`."""
        import av

        stream, first, seconds, step = self.container.streams.video[0], None, 0.0, 0.0
        # Decoding several frames at once would hold each one back, and would hide a damaged one.
        stream.codec_context.thread_type = "SLICE"
        for packet in self._keeping_up(stream) if self.is_live else self.container.demux(stream):
            try:
                decoded = packet.decode()
            except av.InvalidDataError:
                if self.is_live:  # A stream is joined between two key frames.
                    continue
                raise self._cut_off(seconds) from None
            for raw in decoded:
                assert isinstance(raw, av.VideoFrame)
                if raw.pts is None:  # A bare stream of pictures has only a rate.
                    seconds += 0 if first is None else 1 / float(stream.guessed_rate or 25)
                    first = 0.0
                else:
                    first = raw.time if first is None else first
                    seconds = max(seconds, raw.time - first)
                step = float(raw.duration * (raw.time_base or 0))
                yield Frame(seconds, raw)
        missing = (self.duration or 0) - seconds - step
        if not self.is_live and (first is None or missing > _MISSING_SECONDS):
            raise self._cut_off(seconds)

    def _keeping_up(self, stream: av.VideoStream) -> Iterator[av.Packet]:
        """Yield a live stream's packets, or only its key frames while decoding falls behind."""
        packets, is_behind, skips = self.container.demux(), False, False
        since = pictured = time.monotonic()
        waited = 0.0
        while True:
            asked, packet, now = time.monotonic(), next(packets, None), time.monotonic()
            if packet is None or now - pictured > SECONDS_TO_OPEN:  # Only its sound is left.
                return
            waited += now - asked
            if now - since > _PACING_SECONDS:  # A reader that never waits has a queue before it.
                is_behind, since, waited = waited < 0.03 * (now - since), now, 0.0
            if packet.stream.index == stream.index:
                pictured = now
                skips = is_behind if packet.is_keyframe else skips
                if packet.is_keyframe or not skips:
                    yield packet

    def _cut_off(self, seconds: float) -> InputError:
        of_whole = f" of {self.duration:.1f}" if self.duration else ""
        return InputError(
            f"{self.source} is cut off or damaged after {seconds:.1f}{of_whole} seconds. Copy the "
            "whole file again."
        )
