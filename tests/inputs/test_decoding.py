"""Each form of an image against its plain RGB twin."""

import io
import os

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from onesdaug.errors import InputError
from onesdaug.inputs.images import decoding, formats
from onesdaug.inputs.images.decoding import as_image, load_image
from tests.support.commands import run
from tests.support.pictures import photo, png

pillow_heif.register_heif_opener()
RGB = photo((96, 64))
GREY = RGB.convert("L")
PALETTE = RGB.quantize(200)
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
TURN = Image.Transpose


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(as_image(io.BytesIO(data))).astype(int)


@pytest.mark.parametrize(
    ("image", "format", "options", "twin"),
    [
        *((RGB, format, {}, RGB) for format in ("PNG", "TIFF", "BMP", "PPM")),
        (RGB, "WEBP", {"lossless": True}, RGB),
        (RGB, "TIFF", {"compression": "tiff_lzw"}, RGB),
        (RGB, "TIFF", {"save_all": True, "append_images": [GREY]}, RGB),
        (RGB.convert("RGBA"), "PNG", {}, RGB),
        (RGB.convert("CMYK"), "TIFF", {}, RGB),
        *((GREY, format, {}, GREY) for format in ("PNG", "TIFF", "BMP", "GIF")),
        (GREY.convert("LA"), "PNG", {}, GREY),
        (GREY.convert("1"), "PNG", {}, GREY.convert("1")),
        *((DEEP, format, {}, GREY) for format in ("PNG", "TIFF", "PPM")),
        *((PALETTE, format, {}, PALETTE) for format in ("PNG", "GIF", "BMP", "TIFF")),
        (PALETTE, "GIF", {"save_all": True, "append_images": [GREY]}, PALETTE),
        *((photo(size), "PNG", {}, photo(size)) for size in [(1, 1), (200, 20), (20, 200)]),
    ],
)
def test_a_lossless_form_is_exactly_its_twin(image, format, options, twin):
    assert np.array_equal(decoded(saved(image, format, **options)), twin.convert("RGB"))
    assert np.array_equal(as_image(image), twin.convert("RGB"))


def test_16_bit_colour_is_exactly_its_twin():
    deep = (np.asarray(RGB).astype(np.uint16) * 257).astype(">u2")
    assert np.array_equal(decoded(png(96, 64, 16, [row.tobytes() for row in deep])), RGB)


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        *((RGB, format, {}) for format in ("JPEG", "WEBP", "AVIF", "HEIF")),
        (RGB, "JPEG", {"progressive": True}),
        (RGB, "MPO", {"save_all": True, "append_images": [GREY]}),
        (RGB.convert("CMYK"), "JPEG", {}),
        (GREY, "JPEG", {}),
    ],
)
def test_a_lossy_form_is_within_3_grey_levels_on_average(image, format, options):
    found = decoded(saved(image, format, quality=95, **options))
    assert np.abs(found - np.asarray(image.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
def test_every_exif_orientation_is_its_upright_twin(format):
    stored = [TURN.FLIP_LEFT_RIGHT, TURN.ROTATE_180, TURN.FLIP_TOP_BOTTOM, TURN.TRANSPOSE]
    stored += [TURN.ROTATE_90, TURN.TRANSVERSE, TURN.ROTATE_270]
    exact = format in ("PNG", "TIFF", "WEBP")
    options = {"lossless": True} if exact else {"quality": 95}
    for orientation, turn in enumerate(stored, 2):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(RGB.transpose(turn), format, exif=exif.tobytes(), **options)
        assert np.abs(decoded(data) - np.asarray(RGB)).mean() <= 3 * (not exact), orientation
        assert np.array_equal(as_image(Image.open(io.BytesIO(data))), decoded(data))


def test_transparency_is_shown_on_white():
    image = Image.fromarray(np.array([[[10, 20, 30, alpha] for alpha in (0, 51, 255)]], np.uint8))
    for format, options in {"PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}.items():
        found = decoded(saved(image, format, **options))
        assert found.tolist() == [[[255, 255, 255], [206, 208, 210], [10, 20, 30]]]
    two = Image.fromarray(np.array([[7, 90]], np.uint8))
    for image, format in [(two, "PNG"), (two.convert("P"), "PNG"), (two.convert("P"), "GIF")]:
        assert decoded(saved(image, format, transparency=7)).tolist() == [[[255] * 3, [90] * 3]]


def test_a_colour_profile_is_applied_and_a_damaged_one_is_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(decoded(saved(RGB, "PNG", icc_profile=srgb)), RGB)
    assert np.array_equal(decoded(saved(RGB, "PNG", icc_profile=srgb[:200])), RGB)
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    stored = Image.merge("RGB", RGB.split()[::-1])
    for format in ("PNG", "TIFF"):
        found = decoded(saved(stored, format, icc_profile=swapped))
        assert np.abs(found - np.asarray(RGB)).max() <= 1


def test_a_50_megapixel_jpeg_is_decoded_at_a_quarter_of_its_side(monkeypatch):
    large, exif = photo((2040, 1530)).resize((8160, 6120), Image.Resampling.NEAREST), Image.Exif()
    exif[0x0112] = 6
    data, sizes, finish = saved(large, "JPEG", quality=95, exif=exif), [], decoding._finished
    monkeypatch.setattr(decoding, "_finished", lambda i, *a: sizes.append(i.size) or finish(i, *a))
    twin = photo((2040, 1530)).transpose(TURN.ROTATE_270)
    assert np.abs(decoded(data) - np.asarray(twin)).mean() < 3
    assert sizes == [(2040, 1530)]
    assert decoding.decoded_pixels(io.BytesIO(data), "it") == 2040 * 1530


def test_forms_and_names_do_not_change_a_result(cpu_bundle, enrolled, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "plain.png": saved(GREY.convert("RGB"), "PNG"),
        "UPPER CASE.TIFF": saved(DEEP, "TIFF"),
        "not a jpeg, é 猫.jpg": saved(GREY, "BMP"),
        "no extension": saved(GREY.transpose(TURN.ROTATE_90), "PNG", exif=exif),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    options = ("--bundle", cpu_bundle.folder, "--batch-size", 1, "--json")
    found = run("classify", enrolled, tmp_path, *options).json()["predictions"]
    assert [one["scores"] for one in found] == [found[0]["scores"]] * 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
@pytest.mark.filterwarnings("ignore")
def test_a_truncated_file_is_named_and_a_damaged_one_raises_nothing_else(format, tmp_path):
    data, random = saved(RGB, format), np.random.default_rng(0)
    for kept in (0, 20, len(data) // 2, len(data) * 9 // 10):
        (tmp_path / "cut.jpg").write_bytes(data[:kept])
        with pytest.raises(InputError, match=r"cut\.jpg"):
            load_image(tmp_path / "cut.jpg")
    for _ in range(30):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(0, 300, 2)] = random.integers(0, 256, 2)
        try:
            image = as_image(io.BytesIO(damaged.tobytes()))
        except InputError:
            continue
        assert image.mode == "RGB"


def test_heic_without_its_extra_gives_the_command(monkeypatch):
    monkeypatch.setattr(formats, "_formats", lambda: ["PNG"])
    with pytest.raises(InputError, match=r'pip install .*\[heic\]"'):
        decoded(saved(RGB, "HEIF"))


def test_what_is_no_image_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png: it is not a file"):
        load_image(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="not in an image format"):
        decoded(saved(RGB, "EPS"))  # Pillow would start Ghostscript.
