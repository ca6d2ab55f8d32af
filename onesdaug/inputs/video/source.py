"""Opening a file, a URL or a camera, and naming the cause when that fails."""

from __future__ import annotations

import errno
import math
import os
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from onesdaug import limits
from onesdaug.errors import InputError, require
from onesdaug.inputs.video.addresses import filled_in, is_url, shown
from onesdaug.inputs.video.decoder import (
    SECONDS_TO_READ,
    Video,
    has_an_end,
    holds_stills,
    video_formats,
)
from onesdaug.inputs.video.frame import Frame
from onesdaug.inputs.video.tls import fetcher, trust_in

if TYPE_CHECKING:
    from av import FFmpegError
    from av.container import InputContainer

_CAMERA = re.compile(r"/dev/(video\d+|v4l/.+)|\d{1,2}")
_NETWORK = "rtsp,rtsps,rtp,srtp,udp,tcp,tls,http,https,rtmp,rtmps,crypto"
_SECONDS_TO_OPEN = 20.0
_SNAPSHOT_SECONDS, _SNAPSHOT_TRIES = 0.5, 4
"""The least time between two requests for a snapshot, and how many in a row may fail."""


@dataclass(frozen=True, repr=False)
class VideoSource:
    """A file, the URL of a stream, or a local camera. As text, it shows no password."""

    address: str

    def __str__(self) -> str:
        address = self.address
        may_be_secret = is_url(address) or re.search(":.*@", address)
        return shown(address) if may_be_secret and not os.path.isfile(address) else address

    @property
    def is_camera_or_url(self) -> bool:
        """Whether it is anything but a file or a folder of this machine."""
        return is_url(self.address) or (self._is_camera and not os.path.isdir(self.address))

    @property
    def _is_camera(self) -> bool:
        return bool(_CAMERA.fullmatch(self.address)) and not os.path.isfile(self.address)

    @contextmanager
    def opened(self) -> Iterator[Video]:
        """Open it. Any failure to open or read it becomes an `InputError` that names it."""
        require("watch", "Reading a video")
        import av

        try:
            if is_url(self.address):
                video = self._open_url()
            else:
                container = self._open_camera() if self._is_camera else self._open_file()
                video = Video(str(self), container, is_live=self._is_camera)
            with video.container:
                yield video
        except av.FFmpegError as error:  # Its own text has the address, with any password.
            raise InputError(f"Cannot read {self}: {self._explained(error)}") from None

    def _open_file(self) -> InputContainer:
        if not os.path.isfile(self.address):
            raise InputError(f"There is no video at {self}. Give a file, a URL or a camera.")
        options = {"protocol_whitelist": "file", "format_whitelist": video_formats()}
        # Only its name tells a run of JPEG pictures from one photo.
        kind = "mjpeg" if self.address.lower().endswith((".mjpeg", ".mjpg")) else None
        return _open(f"file:{self.address}", kind, options)

    def _open_camera(self) -> InputContainer:
        timeout = (_SECONDS_TO_OPEN, SECONDS_TO_READ)
        if sys.platform == "darwin":
            return _open(self.address, "avfoundation", {"framerate": "30"}, timeout)
        if sys.platform != "linux":
            raise InputError("A local camera needs Linux or macOS. Give the URL of its stream.")
        return _open("/dev/video" * self.address.isdecimal() + self.address, "v4l2", {}, timeout)

    def _open_url(self) -> Video:
        import av

        url = filled_in(self.address)
        options = {
            "protocol_whitelist": _NETWORK,
            "rtsp_flags": "prefer_tcp",  # Over UDP, a lost packet smears the picture.
            "live_start_index": "-1",  # HLS starts at its newest segment.
            # FFmpeg would read many frames to learn their rate, which a slow camera takes long for.
            "fpsprobesize": "0",
            "analyzeduration": "500000",
            "tls_verify": "1",
        }
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
        connect = partial(_open, url, options=options, timeout=(_SECONDS_TO_OPEN, SECONDS_TO_READ))
        try:
            container = connect(None)
        except av.FFmpegError as error:  # FFmpeg has this one code for whatever fails in TLS.
            if error.errno != errno.EIO or not (trust := trust_in(url)):
                raise
            options["verifyhost"] = trust.name
            if url.partition("?")[0].endswith(".m3u8"):
                options["http_persistent"] = "0"
                connect = partial(connect, io_open=fetcher(url, trust.context))
            container = connect(None)
        if holds_stills(container) and url.lower().startswith("http"):
            return _Snapshots(str(self), container, connect)
        return Video(str(self), container, is_live=not has_an_end(container))

    def _explained(self, error: FFmpegError) -> str:
        """Return the cause of a failure, and its remedy."""
        import av

        cause = "it sent nothing" if isinstance(error, av.ExitError) else error.strerror
        if self._is_camera:
            return (
                f"{cause}. Check that it is plugged in, and that no other program has it. A "
                "Raspberry Pi's camera module needs rpicam-vid: see docs/watching.md."
            )
        if not is_url(self.address):
            cause = "it is in no format of video" if error.errno == errno.EINVAL else cause
            return f"{cause}. Check that it is a video, and that it was copied whole."
        if error.errno == errno.EPROTONOSUPPORT:
            return "it takes neither TCP nor UDP as its transport. Turn one on in its settings."
        if isinstance(error, av.InvalidDataError):
            return "it sent neither a video nor a picture. Give the stream's URL, and not a page's."
        return f"{cause}. Check its address, any password, and that it is running."


class _Snapshots(Video):
    """A URL that gives one picture for each request, and so is asked again and again."""

    def __init__(
        self, name: str, first: InputContainer, connect: Callable[[str], InputContainer]
    ) -> None:
        super().__init__(name, first, is_live=True)
        # Left to guess from a name such as `snap.jpg`, FFmpeg needs the reply to state its length.
        kind = first.format.name if first.format.name.endswith("_pipe") else "jpeg_pipe"
        self.has_clock, self._ask = False, partial(connect, kind)

    def frames(self) -> Iterator[Frame]:
        import av

        self.container.close()  # A small camera serves one connection at a time.
        started, asked, failures = time.monotonic(), -math.inf, 0
        while failures < _SNAPSHOT_TRIES:
            time.sleep(max(0.0, asked + _SNAPSHOT_SECONDS - time.monotonic()))
            asked, failures = time.monotonic(), failures + 1
            try:
                with self._ask() as container:
                    for frame in Video(self.name, container, is_live=True).frames():
                        failures = 0
                        yield replace(frame, seconds=time.monotonic() - started)
            except av.FFmpegError:
                if failures == _SNAPSHOT_TRIES:
                    raise


def _open(
    address: str,
    kind: str | None,
    options: dict[str, str],
    timeout: tuple[float, float] | None = None,
    **more: Any,
) -> InputContainer:
    import av

    if av.__version__ < "19":  # It needs this for a title that is not UTF-8. Later ones refuse it.
        more["metadata_errors"] = "replace"
    options = {
        **options,
        "max_pixels": str(limits.PIXELS),
        "correct_ts_overflow": "0",  # FFmpeg would take a clock that restarts for a day's gap.
        "merge_pmt_versions": "1",  # In joined MPEG-TS, a part may number its streams otherwise.
    }
    return av.open(address, "r", kind, options, timeout=timeout, **more)
