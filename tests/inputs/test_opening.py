"""Whole pixels are read, whatever the state of the metadata around them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import as_image
from tests.inputs.test_decoding import RGB, TURN, decoded, saved

pytestmark = pytest.mark.filterwarnings("ignore")


def exif(*entries):
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


TURNED = (0x0112, 3, 1, b"\6\0\0\0")
TEXT_FOR_A_NUMBER = (0x011A, 2, 4, b"abc\0")


def chunk(kind, body, checksum=None):
    crc = zlib.crc32(kind + body) if checksum is None else checksum
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_costs_neither_the_picture_nor_a_readable_orientation(format):
    plain = decoded(saved(RGB, format))
    for damaged in (b"Exif\0\0no directory here", exif(TURNED)[:20], exif((0x0112, 2, 2, b"x"))):
        data = saved(RGB, format, exif=damaged)
        assert np.array_equal(decoded(data), plain)
        assert np.array_equal(as_image(Image.open(io.BytesIO(data))), plain)
    turned = decoded(saved(RGB, format, exif=exif(TURNED, TEXT_FOR_A_NUMBER)))
    assert np.array_equal(turned, np.rot90(plain, -1))


@pytest.mark.parametrize(
    "bad",
    [
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"zTXt", b"note\0\7unknown compression"),
        chunk(b"tEXt", b"note\0text", checksum=0),
        chunk(b"pHYs", b"\0"),
    ],
    ids=lambda bad: bad[4:8].decode(),
)
def test_a_png_loses_only_its_bad_chunk(bad):
    data = saved(RGB.transpose(TURN.ROTATE_90), "PNG", exif=exif(TURNED))
    for place in (33, len(data) - 12):
        assert np.array_equal(decoded(data[:place] + bad + data[place:]), RGB)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_no_damage_inside_the_metadata_costs_the_picture(format):
    tags = Image.Exif()
    tags.update({0x010F: "maker", 0x011A: 72.0, 0x0128: 2})
    tags.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    blocks = {
        "exif": tags.tobytes(),
        "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        "xmp": b'<x:xmpmeta xmlns:x="adobe:ns:meta/">a note</x:xmpmeta>',
    }
    data, random = saved(RGB, format, **blocks), np.random.default_rng(0)
    spans = [(data.find(one[6:]), len(one) - 6) for one in blocks.values() if one[6:] in data]
    assert spans
    for start, length in spans * 15:
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[start + random.integers(0, min(length, 130), 3)] = random.integers(0, 256, 3)
        assert np.array_equal(decoded(damaged.tobytes()), decoded(data))


def test_a_jpeg_segment_that_is_cut_short_is_ignored():
    data = saved(RGB, "JPEG")
    for marker, body in [(0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM")]:
        segment = struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
        assert np.array_equal(decoded(data[:2] + segment + data[2:]), decoded(data))


def test_a_tiff_whose_exif_points_nowhere_is_read_upright():
    data = saved(RGB.transpose(TURN.ROTATE_90), "TIFF", tiffinfo={274: 6, 34665: 10**6})
    assert np.array_equal(decoded(data), RGB)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_needs_no_end_marker_but_needs_its_pixels(options):
    data = saved(RGB, "JPEG", quality=90, **options)
    for missing in (1, 2):
        assert np.array_equal(decoded(data[:-missing]), decoded(data))
    for kept in range(len(data) // 3, len(data) - 40, 97):
        with pytest.raises(InputError, match="Cannot read"):
            decoded(data[:kept])
