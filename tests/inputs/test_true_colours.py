"""Pictures whose colours or pixels are not what their first bytes suggest."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import as_image
from onesdaug.inputs.reader import depth_of

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_a_profile_is_judged_by_its_colours_and_not_by_its_name():
    # Still named sRGB, but with its red and blue exchanged.
    swapped = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    found = np.asarray(as_image(saved(PIXELS, "PNG", icc_profile=swapped)), int)
    assert np.abs(found - PIXELS[..., ::-1]).max() <= 3
    assert np.array_equal(as_image(saved(PIXELS, "PNG", icc_profile=SRGB)), PIXELS)


def test_hdr_is_refused_by_its_colour_space():
    def heic(primaries, curve):
        codes = {"color_primaries": primaries, "transfer_characteristics": curve}
        pillow_heif.from_pillow(Image.fromarray(PIXELS)).save(file := io.BytesIO(), **codes)
        return file.getvalue()

    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 16, 0, 1]))
    avif = saved(PIXELS, "AVIF")
    start = avif.index(b"colrnclx") + 8
    hdr_avif = avif[:start] + struct.pack(">HH", 9, 16) + avif[start + 4 :]
    for data in (heic(9, 16), saved(PIXELS, "PNG", pnginfo=chunks), hdr_avif):
        with pytest.raises(InputError, match=r"BT\.2020 with the PQ curve"):
            as_image(data)
    assert as_image(heic(1, 13)).size == as_image(avif).size == (32, 32)


@pytest.mark.parametrize("tags", [{50706: b"\1\4\0\0"}, {254: 1}])
def test_a_raw_file_is_not_classified_by_its_thumbnail(tags):
    with pytest.raises(InputError, match="raw file"):
        as_image(saved(PIXELS, "TIFF", tiffinfo=tags))


@pytest.mark.parametrize(
    ("brightest", "depth"),
    [([640, 1020], 10), ([300, 4095], 12), ([16000], 14), ([900, 40000], 16), ([640, 1500], None)],
)
def test_a_set_settles_its_depth_or_leaves_it_open(brightest, depth):
    arrays = [np.full((4, 4), value, np.uint16) for value in brightest]
    assert depth_of([PIXELS, *arrays]) == depth_of(saved(one, "PNG") for one in arrays) == depth
