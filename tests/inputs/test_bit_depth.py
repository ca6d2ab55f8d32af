"""Pixels of more than 8 bits, against the 8-bit picture that they were made from."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import ImageFile, as_image
from onesdaug.inputs.reader import Reader, depth_of
from tests.inputs.test_decoding import GREY, RGB, saved
from tests.support.pictures import png


def tiff(values, *, photometric=None, order="<", planar=False, deflate=False, bits=None, data=None):
    """Pillow writes few of the layouts that cameras do."""
    height, width, bands = np.atleast_3d(values).shape
    values = np.atleast_3d(values).astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (values.transpose(2, 0, 1) if planar else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in ([data] if data else strips)]
    tags = {
        256: [width], 257: [height], 258: [bits or 8 * values.itemsize] * bands,
        259: [8 if deflate else 1], 262: [1 + (bands > 1) if photometric is None else photometric],
        273: [8 + sum(map(len, strips[:n])) for n in range(len(strips))], 277: [bands],
        278: [height], 279: [len(strip) for strip in strips], 284: [1 + planar],
    }  # fmt: skip
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + packed
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def widened(image, depth, dtype=np.uint16):
    """With noise in the low bits, as a sensor has."""
    values = np.asarray(image).astype(dtype) << (depth - 8)
    return values + np.random.default_rng(0).integers(0, 1 << (depth - 8), values.shape, dtype)


def read(data, depth=None):
    file = io.BytesIO(data)
    file.name = "it.png"
    return np.asarray(as_image(file, depth))


FORMS = {
    "grey PNG": (GREY, lambda values: saved(Image.fromarray(values), "PNG")),
    "grey TIFF": (GREY, tiff),
    "grey TIFF of 32 bits": (GREY, lambda v: saved(Image.fromarray(v.astype(np.int32)), "TIFF")),
    "PGM": (GREY, lambda values: b"P5 96 64 65535\n" + values.astype(">u2").tobytes()),
    "colour PNG": (
        RGB,
        lambda values: png(96, 64, 16, [r.tobytes() for r in values.astype(">u2")]),
    ),
    "colour TIFF": (RGB, tiff),
    "big-endian TIFF": (RGB, lambda values: tiff(values, order=">")),
    "compressed TIFF": (RGB, lambda values: tiff(values, deflate=True)),
    "TIFF in planes": (RGB, lambda values: tiff(values, planar=True)),
    "opaque TIFF": (RGB, lambda v: tiff(np.dstack([v, np.full((64, 96), 65535, np.uint16)]))),
    "PPM": (RGB, lambda values: b"P6 96 64 65535\n" + values.astype(">u2").tobytes()),
}


@pytest.mark.parametrize("form", FORMS)
def test_few_bits_are_refused_and_the_bit_depth_restores_the_picture(form):
    twin, write = FORMS[form]
    expected = np.asarray(twin.convert("RGB"))
    assert np.array_equal(read(write(widened(twin, 16))), expected)
    for depth in (8, 10, 12, 14):
        data = write(widened(twin, depth))
        with pytest.raises(InputError, match=r"it\.png.*--bit-depth"):
            read(data)
        assert depth_of([data]) == depth
        assert read(data, 16).max() < 64
        assert np.array_equal(read(data, depth), expected)
        assert np.array_equal(as_image(Image.open(io.BytesIO(data)), depth), expected)
    with pytest.raises(InputError, match=r"more than 12 bits hold.*14 or more"):
        read(data, 12)


def test_an_array_takes_a_bit_depth_and_8_bit_images_ignore_it():
    with pytest.raises(InputError, match="bit-depth"):
        as_image(widened(RGB, 12))
    assert np.array_equal(as_image(widened(RGB, 12), 12), RGB)
    assert np.array_equal(as_image(widened(RGB, 24, np.int32), 24), RGB)
    assert np.array_equal(read(saved(RGB, "PNG"), 12), RGB)
    assert np.array_equal(read(tiff(widened(GREY, 32, np.uint32)), 32), GREY.convert("RGB"))
    with pytest.raises(InputError, match="from 8 to 32"):
        Reader(7)


def test_a_header_that_gives_the_depth_is_believed():
    a, b = widened(GREY, 12).reshape(-1, 2).T
    packed = np.stack([a >> 4, a << 4 | b >> 8, b], 1).astype(np.uint8).tobytes()
    twelve = tiff(widened(GREY, 12), bits=12, data=packed)
    assert np.array_equal(read(twelve), GREY.convert("RGB"))
    scaled = b"P5 96 64 4095\n" + (np.asarray(GREY).astype(">u2") * 16).astype(">u2").tobytes()
    for depth in (None, 12):
        assert np.array_equal(read(scaled, depth), GREY.convert("RGB"))


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("depth", "dtype"), [(8, np.uint8), (12, np.uint16), (16, np.uint16)])
def test_white_as_zero_is_not_read_as_a_negative(depth, dtype, deflate):
    values = (2**depth - 1 - widened(GREY, depth)).astype(dtype)
    data = tiff(values, photometric=0, deflate=deflate)
    assert np.array_equal(read(data, 12 if depth == 12 else None), GREY.convert("RGB"))


@pytest.mark.parametrize(
    ("bands", "options", "message"),
    [
        (5, {"photometric": 1}, "5 bands"),
        (5, {"photometric": 1, "planar": True}, "5 bands"),
        (7, {}, "7 bands"),
        (3, {"bits": 32}, "3 bands of 32 bits"),
    ],
)
def test_a_tiff_that_is_no_picture_is_refused_by_its_bands(bands, options, message):
    with pytest.raises(InputError, match=message):
        read(tiff(np.zeros((4, 4, bands), np.uint8), **options))


def test_cached_results_of_one_depth_do_not_serve_another(tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(widened(GREY, 10)))
    files = [ImageFile.at(tmp_path / "a.tif", depth) for depth in (None, 10, 12)]
    assert len({file.digest for file in files}) == 3
    assert np.array_equal(files[1].load(), GREY.convert("RGB"))


def test_a_named_region_of_a_file_has_the_files_depth(tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(widened(GREY, 12)))
    part, expected = tmp_path / "a.tif#region=0,0,0.5,1", GREY.convert("RGB").crop((0, 0, 48, 64))
    assert depth_of([part]) == 12
    assert np.array_equal(as_image(part, 12), expected)
    assert np.array_equal(ImageFile.at(part, 12).load(), expected)
