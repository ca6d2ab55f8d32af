import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from onesdaug.bundle import Preprocessing
from onesdaug.errors import InputError
from onesdaug.runtime.decoding import load_image
from onesdaug.runtime.images import fit, identity, square
from tests.support.pictures import photo


def test_fit_is_torchvisions_resize_and_crop():
    how = Preprocessing(resize=37, crop=32, filter="bilinear", odd_margin="round")
    oracle = transforms.Compose([transforms.Resize(37), transforms.CenterCrop(32)])
    for size in np.random.default_rng(0).integers(12, 180, (40, 2)).tolist():
        assert np.array_equal(fit(photo(size), how), oracle(photo(size))), size
    for size in [(1, 1), (600, 9), (2, 150)]:
        assert np.abs(fit(photo(size), how).astype(int) - oracle(photo(size))).max() <= 1


def test_the_generator_gets_the_middle_third_of_a_3_to_1_image():
    image = photo((96, 32))
    assert np.array_equal(square(image, 32), np.asarray(image)[:, 32:64])


def test_a_rotated_photo_is_its_upright_twin(tmp_path):
    upright, exif = photo((40, 20)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert identity(load_image(tmp_path / "a.png")) == identity(upright)


@pytest.mark.parametrize(
    ("image", "rgb"),
    [
        (Image.new("L", (2, 2), 90), (90, 90, 90)),
        (Image.new("I;16", (2, 2), 90 * 257), (90, 90, 90)),
        (Image.new("RGBA", (2, 2), (10, 20, 30, 0)), (255, 255, 255)),
        (Image.new("RGB", (2, 2), (10, 20, 30)).quantize(), (10, 20, 30)),
    ],
)
def test_other_modes_become_rgb(tmp_path, image, rgb):
    image.save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == rgb


@pytest.mark.parametrize("kept", [0, 20, 700])
def test_a_truncated_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    photo((64, 64)).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        load_image(path)
