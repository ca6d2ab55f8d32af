import numpy as np
from PIL import Image

from onesdaug.evaluation import features
from onesdaug.inputs.images.resizing import identity
from onesdaug.runtime.draws import draw_view
from tests.support.oracle import warp_with_scipy
from tests.support.pictures import photo


def test_its_geometry_is_the_shape_tweak(monkeypatch):
    monkeypatch.setattr(features, "JITTER", 0)
    image = photo((48, 48))
    for view in range(4):
        warp = draw_view(3, identity(image), view, (1,), shape_tweak=True).warp
        expected = 255 * warp_with_scipy(image, warp).transpose(1, 2, 0)
        assert (
            np.abs(np.asarray(features.classical_view(image, 48, 3, view)) - expected).max() < 1.1
        )


def test_brightness_varies_by_up_to_forty_percent():
    grey = Image.new("RGB", (30, 9), (100, 100, 100))
    levels = [features.classical_view(grey, 8, 0, view).getpixel((0, 0))[0] for view in range(200)]
    assert 59 <= min(levels) < 65
    assert 135 < max(levels) <= 140
