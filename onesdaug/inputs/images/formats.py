"""Getting the stored pixels out of an image file, whatever the state of its metadata."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import IO

from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ImageFile import ImageFile as StoredImage
from typing_extensions import override

from onesdaug import limits
from onesdaug.errors import InputError
from onesdaug.inputs.images.colours import CODES, colour_codes
from onesdaug.installation import install_command

# The formats that `Image.open` may try. Pillow reads many more, some by starting other programs.
_FORMATS = ("PNG", "WEBP", "BMP", "GIF", "AVIF", "PPM", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")
_RAW = (b"FUJIFILM", b"IIRO", b"IIRS", b"MMOR", b"IIU\0")
_PNG, _END_OF_JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd9"
_Tag, _Turn = ExifTags.Base, Image.Transpose
_UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}


def open_image(file: IO[bytes], name: object) -> StoredImage:
    """Read an image's header, and refuse one with too many pixels. `name` is for errors."""
    file.seek(0)
    start = file.read(12)
    file.seek(0)
    stored: StoredImage
    if start.startswith(b"\xff\xd8\xff"):  # `Image.open` would refuse a 200-megapixel photo.
        stored = _open_jpeg(file)
    elif start[4:] in (b"ftypavif", b"ftypavis"):
        stored = _open_avif(file)
    elif start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        stored = _open_tiff(file)
    elif start.startswith(_RAW) or start[4:] == b"ftypcrx ":
        raise ValueError("it is a camera's raw file. Export it as JPEG")
    elif start[4:] in _HEIC_BRANDS and "HEIF" not in _formats():
        raise InputError(f"{name} is HEIC. Convert it to JPEG, or run: {install_command('heic')}")
    else:
        stored = Image.open(
            _without_bad_chunks(file) if start.startswith(_PNG) else file, formats=_formats()
        )
    if stored.format in ("AVIF", "PNG"):
        place = file.tell()
        file.seek(0)
        stored.info[CODES] = colour_codes(file.read(4096))
        file.seek(place)
    most = limits.JPEG_PIXELS if stored.format == "JPEG" else limits.PIXELS
    if stored.width * stored.height > most:
        raise ValueError(f"it is {stored.width} x {stored.height}, over {most:,} pixels")
    return stored


def load_pixels(stored: StoredImage, file: IO[bytes]) -> StoredImage:
    """Decode the pixels of what `open_image` returned for `file`.

    A JPEG may lack its end marker, as those of some webcams do, but none of its pixels.
    """

    def followed_by(ending: bytes) -> StoredImage:
        file.seek(0)
        again = _open_jpeg(io.BytesIO(file.read() + ending))
        scale = round(again.width / stored.width)
        again.draft(None, (again.width // scale, again.height // scale))
        again.load()
        return again

    try:
        stored.load()
    except OSError:
        if stored.format != "JPEG":
            raise
        if not stored.info.get("progressive"):
            return followed_by(bytes(8))  # libjpeg reads this far ahead, and no farther.
        # A progressive JPEG cannot be decoded without the marker. With one, libjpeg takes any part
        # of a file for the whole. It was whole if junk before the marker changes nothing.
        ended, padded = (followed_by(junk + _END_OF_JPEG) for junk in (b"", bytes(range(255))))
        if ended.tobytes() != padded.tobytes():
            raise
        return ended
    return stored


def turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """Return the turn that a loaded image's orientation tag asks for, if it has a readable one."""
    with suppress(Exception):  # Damaged EXIF fails in many ways.
        return _UPRIGHT.get(image.getexif().get(_Tag.Orientation, 1))
    return None


@cache
def _formats() -> list[str]:
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open_jpeg(file: IO[bytes]) -> StoredImage:
    file.seek(0)
    with suppress(SyntaxError):
        return JpegImagePlugin.JpegImageFile(file)
    # Mark its application segments as comments, except EXIF, and Adobe's, which shapes the colours.
    file.seek(0)
    data, place = bytearray(file.read()), 2
    while len(head := data[place : place + 4]) == 4 and head[0] == 0xFF and head[1] != 0xDA:
        if head[1] >> 4 == 0xE and head[1] not in (0xE1, 0xEE):
            data[place + 1] = 0xFE
        place += 2 + int.from_bytes(head[2:])
    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))


def _open_avif(file: IO[bytes]) -> StoredImage:
    with suppress(Exception):
        return Image.open(file, formats=_formats())
    # An item of unknown type is skipped. The orientation is stored apart from the EXIF item.
    file.seek(0)
    return Image.open(io.BytesIO(file.read().replace(b"Exif", b"skip", 1)), formats=_formats())


class _Tiff(TiffImagePlugin.TiffImageFile):
    """A TIFF whose only metadata is its orientation, since Pillow parses the rest as it loads."""

    @override
    def getexif(self) -> Image.Exif:
        return self._orientation

    @cached_property
    def _orientation(self) -> Image.Exif:
        exif = Image.Exif()
        with suppress(Exception):
            if (orientation := super().getexif().get(_Tag.Orientation)) in _UPRIGHT:
                exif[_Tag.Orientation] = orientation
        self.info.pop("xmp", None)
        return exif


def _open_tiff(file: IO[bytes]) -> StoredImage:
    header = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if 43 in header[2:4] else header[:8])
    file.seek(tags.next)
    tags.load(file)
    if _Tag.DNGVersion in tags or header[8:10] == b"CR" or tags.get(_Tag.NewSubfileType, 0) & 1:
        raise ValueError(
            "it is a camera's raw file, or another TIFF whose first picture is only a preview. "
            "Export it as JPEG"
        )
    bands = tags.get(_Tag.SamplesPerPixel, 1)
    layout = f"it is a TIFF with {bands} band{'s' * (bands != 1)}"
    if bands > 2 and tags.get(_Tag.PhotometricInterpretation, 0) in (0, 1):
        raise ValueError(f"{layout}, and does not say which of them are red, green and blue")
    file.seek(0)
    try:
        return _Tiff(file)
    except SyntaxError as error:
        if _Tag.BitsPerSample not in tags:
            raise
        bits = tags[_Tag.BitsPerSample][0]
        raise ValueError(f"{layout} of {bits} bits, in a layout that is not supported") from error


def _without_bad_chunks(file: IO[bytes]) -> IO[bytes]:
    """Return a PNG less the chunks of metadata that are damaged, or too large for Pillow."""
    bad, start, checker = [], len(_PNG), PngImagePlugin.PngStream(file)
    file.seek(start)
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            break
        if kind[:1].islower() and kind not in (b"tRNS", b"acTL", b"fcTL", b"fdAT"):
            try:
                known = hasattr(checker, f"chunk_{kind.decode()}")
                checker.crc(kind, checker.call(kind, start, length) if known else file.read(length))
            except Exception:
                bad.append((start, start + length + 12))
        start += length + 12
        file.seek(start)
    file.seek(0)
    if not bad:
        return file
    kept = io.BytesIO()
    for start, end in bad:
        kept.write(file.read(start - file.tell()))
        file.seek(end)
    kept.write(file.read())
    return kept
