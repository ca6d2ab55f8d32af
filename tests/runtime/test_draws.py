import numpy as np
import pytest

from onesdaug.runtime import draws


def landed_corners(count=2000):
    """Where the image's corners land in each view: (count, 4, 2)."""
    random = np.random.default_rng(0)
    forward = np.linalg.inv([draws.random_warp(random) for _ in range(count)])
    points = np.c_[draws.CORNERS, np.ones(4)] @ forward.transpose(0, 2, 1)
    return points[..., :2] / points[..., 2:]


def test_flip_scale_rotation_and_shift_fill_their_ranges(monkeypatch):
    monkeypatch.setattr(draws, "CORNER_JITTER", 0)
    corners = landed_corners()
    across, down = (corners[:, 1] - corners[:, 0]) / 2, (corners[:, 3] - corners[:, 0]) / 2
    assert np.mean(across[:, 0] < 0) == pytest.approx(0.5, abs=0.04)
    scales = np.linalg.norm([across, down], axis=2)
    assert abs(np.corrcoef(scales)[0, 1]) < 0.1
    angles = np.degrees(np.arctan2(down[:, 0], down[:, 1]))
    shifts = corners.mean(1) / 2
    for values, ends in [(scales, (0.8, 1.2)), (angles, (-20, 20)), (shifts, (-0.025, 0.025))]:
        assert (values.min(), values.max()) == pytest.approx(ends, rel=0.01)


def test_corners_jitter_by_up_to_12_percent_of_the_side(monkeypatch):
    for name, value in {"ROTATION_DEGREES": 0, "SCALES": (1, 1), "SHIFT": 0}.items():
        monkeypatch.setattr(draws, name, value)
    assert np.abs(np.abs(landed_corners()) - 1).max() / 2 == pytest.approx(0.12, rel=0.01)


def test_no_warp_has_its_horizon_inside_the_view():
    random = np.random.default_rng(1)
    depths = [
        draws.random_warp(random)[2] @ np.c_[draws.CORNERS, np.ones(4)].T for _ in range(5000)
    ]
    assert np.min(depths) > 0.1


def test_a_draw_depends_on_seed_image_and_view_and_not_on_the_tweak():
    def draw(*key, shape_tweak=True):
        return draws.draw_view(*key, (4, 8, 8), shape_tweak=shape_tweak)

    keys = [(0, 7, 0), (1, 7, 0), (0, 8, 0), (0, 7, 1), (0, 7, 0)]
    assert len({draw(*key).noise.tobytes() for key in keys}) == 4
    assert len({draw(*key).warp.tobytes() for key in keys}) == 4
    plain = draw(0, 7, 0, shape_tweak=False)
    assert np.array_equal(plain.warp, np.eye(3))
    assert np.array_equal(plain.noise, draw(0, 7, 0).noise)
