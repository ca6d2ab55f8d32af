import numpy as np
from torchvision import transforms

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.inputs.images.resizing import fit, square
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
