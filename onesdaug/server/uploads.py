"""Receiving the files of a multipart request, or one image as a request's whole body.

Starlette's reader takes a body that was cut short for a whole one, and holds every file under a
mebibyte in memory. This one gives the same parser a single temporary file for the request.
"""

from __future__ import annotations

import asyncio
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

from fastapi import HTTPException, Request
from python_multipart.exceptions import ParseError
from python_multipart.multipart import MultipartParser, parse_options_header

from onesdaug.inputs.folders.listing import starts_as_image
from onesdaug.server.admission import QueueSlot
from onesdaug.text import storable

MOST_IMAGES = 256
"""The most images in one request."""
FIELD = "images"
HOW_TO_UPLOAD = (
    f"Upload 1 to {MOST_IMAGES} files as multipart/form-data, in the field `{FIELD}`: "
    f"curl -F {FIELD}=@photo.jpg. Or send one image as the body, with a Content-Type such as "
    "image/jpeg. Paths and URLs are not read."
)
_IN_MEMORY_BYTES = 256 << 10


@dataclass
class UploadedImage:
    """A file's name, and where its bytes are among those of its request."""

    name: str
    start: int
    size: int = 0


class Uploads:
    """The files of one request. Close it to delete them."""

    def __init__(self) -> None:
        self.images: list[UploadedImage] = []
        self._spool = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - `close` does it.
        self._lock = threading.Lock()
        self._header_name = self._header_value = self._disposition = b""
        self._whole = False

    def close(self) -> None:
        """Delete the temporary file."""
        with self._lock:
            self._spool.close()

    def open(self, image: UploadedImage) -> io.BytesIO:
        """Return the content of one file. Any thread may call it."""
        with self._lock:
            self._spool.seek(image.start)
            file = io.BytesIO(self._spool.read(image.size))
        file.name = image.name  # For messages.
        return file

    async def receive(self, request: Request, slot: QueueSlot) -> None:
        """Read a request's body. Raise `HTTPException` unless it is a form or an image."""
        kind, options = parse_options_header(request.headers.get("content-type", ""))
        if kind.lower() == b"multipart/form-data":
            await self._receive_form(request, slot, options)
        else:
            await self._receive_image(request, slot, kind.lower())

    async def _receive_form(
        self, request: Request, slot: QueueSlot, options: dict[bytes, bytes]
    ) -> None:
        try:
            await self._read(request, slot, self._parser(options[b"boundary"]).write)
        except (KeyError, ValueError) as error:
            cause = error if isinstance(error, ParseError) else "its boundary is missing or invalid"
            raise HTTPException(400, f"The form is damaged: {cause}. {HOW_TO_UPLOAD}") from error
        if not self._whole:
            raise HTTPException(400, "The form was cut short, so nothing was done. Send it again.")
        if not self.images:
            raise HTTPException(422, HOW_TO_UPLOAD)

    async def _receive_image(self, request: Request, slot: QueueSlot, kind: bytes) -> None:
        _, options = parse_options_header(request.headers.get("content-disposition", ""))
        image = self._start_image(options)
        await self._read(request, slot, lambda chunk: self._on_data(chunk, 0, len(chunk)))
        # curl and urllib call any body a form unless told otherwise, so its content counts too.
        declared = kind.startswith(b"image/") or kind == b"application/octet-stream"
        self._spool.seek(0)
        if not (image.size and (declared or starts_as_image(self._spool.read(12)))):
            raise HTTPException(422, HOW_TO_UPLOAD)

    async def _read(
        self, request: Request, slot: QueueSlot, write: Callable[[bytes], object]
    ) -> None:
        received = 0
        async for chunk in request.stream():
            received += len(chunk)
            if received <= _IN_MEMORY_BYTES:
                write(chunk)
            else:
                async with slot.throttled():
                    await asyncio.to_thread(write, chunk)
            slot.record_size(images=len(self.images), size=received)

    def _start_image(self, disposition: dict[bytes, bytes]) -> UploadedImage:
        name = storable(_text(disposition.get(b"filename", b""))) or "upload"
        self.images.append(UploadedImage(name, self._spool.tell()))
        return self.images[-1]

    def _parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_file,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_file(self) -> None:
        (_, options), self._disposition = parse_options_header(self._disposition), b""
        if (field := _text(options.get(b"name", b""))) != FIELD:
            raise HTTPException(422, f"There is no form field {field[:80]!r}. {HOW_TO_UPLOAD}")
        if b"filename" not in options or len(self.images) == MOST_IMAGES:
            raise HTTPException(422, HOW_TO_UPLOAD)
        self._start_image(options)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        with self._lock:
            self.images[-1].size += self._spool.write(data[start:end])

    def _on_end(self) -> None:
        self._whole = True


def _text(header: bytes) -> str:
    try:
        return header.decode()
    except UnicodeDecodeError:
        return header.decode("latin-1")
