"""What can be told from a container before it is decoded: its picture, its kind and its size."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import TYPE_CHECKING

from onesdaug.errors import InputError

if TYPE_CHECKING:
    import av

_NOT_VIDEO = re.compile(r"tty|x?bin|adf|idf|ico|concat|hls|dash|imf|sdp|image2.*|.*_pipe")
"""Formats of files that FFmpeg would draw as text, read as one picture, or follow to others."""
_ENDLESS_BYTES = (1 << 31) - 1
"""Some cameras give an endless reply this length, or a greater one."""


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
