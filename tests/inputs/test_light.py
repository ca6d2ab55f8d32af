"""Light views, and the test of whether they would hide a class."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from onesdaug.inputs.images.light import KINDS, view_of
from onesdaug.inputs.images.resizing import PreparedImage
from onesdaug.inputs.images.scenes import Scenes, fingerprint
from onesdaug.inputs.samples import photos
from tests.support.pictures import photo

ROOM = photo((224, 224))


def prepared(picture, size=None):
    return PreparedImage(np.asarray(picture), None, size=size or picture.size)


def frame(picture, seed):
    """As a fixed camera sees it again: with other noise, and a little brighter or darker."""
    random = np.random.default_rng(seed)
    levels = np.asarray(picture) * random.uniform(0.96, 1.04) + random.normal(0, 3, (224, 224, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def with_disc(colour, left):
    picture = ROOM.copy()
    ImageDraw.Draw(picture).ellipse((left, 60, left + 40, 100), colour)
    return picture


def scenes(*classes):
    frames = [frame(one, 2 * n + take) for n, one in enumerate(classes) for take in range(2)]
    prints = np.array([fingerprint(prepared(one)) for one in frames])
    return Scenes.of(prints, np.arange(len(classes)).repeat(2))


@pytest.mark.parametrize("size", [(224, 224), (40, 61), (1, 1), (4000, 3)])
def test_views_repeat_and_differ_from_their_example_at_any_size(size):
    views = [view_of(prepared(ROOM, size), kind).for_encoder for kind in [*KINDS, *KINDS]]
    assert {one.shape for one in views} == {(224, 224, 3)}
    assert len({one.tobytes() for one in [np.asarray(ROOM), *views]}) == 1 + len(KINDS)


def test_night_is_grey_and_dark_and_a_small_image_has_coarse_noise():
    night = view_of(prepared(ROOM), "night").for_encoder
    assert np.ptp(night, axis=-1).max() == 0
    assert night.mean() == pytest.approx(0.45 * np.mean(ROOM.convert("L")) + 6, abs=1)
    flat = Image.new("RGB", (224, 224), "grey")
    noises = (view_of(prepared(flat, (n, n)), "grainy").for_encoder[..., 0] for n in (224, 56))
    fine, coarse = (np.corrcoef(one[1:].ravel(), one[:-1].ravel())[0, 1] for one in noises)
    assert abs(fine) < 0.05 < 0.8 < coarse


@pytest.mark.parametrize(
    ("other", "safe"),
    [
        (ImageEnhance.Brightness(ROOM).enhance(0.4), ["soft"]),
        (ImageEnhance.Color(ROOM).enhance(0), ["dim", "soft"]),
        (with_disc("white", 30), ["dim", "night", "dark", "grainy", "shadow", "soft"]),
    ],
    ids=["a lamp", "colour", "a thing that comes and goes"],
)
def test_one_scene_loses_the_kinds_that_change_what_its_classes_differ_in(other, safe):
    found = scenes(ROOM, other)
    assert (found.safe_kinds, found.is_fixed) == (safe, True)


def test_position_as_the_class_loses_the_shift():
    assert "moved" not in scenes(with_disc("white", 30), with_disc("white", 60)).safe_kinds


def test_other_scenes_keep_every_kind_however_they_are_lit():
    with Image.open(next(path for path in photos() if path.stem != "cat")) as other:
        dark = ImageEnhance.Brightness(other.convert("RGB").resize((224, 224))).enhance(0.3)
    found = scenes(ROOM, dark)
    assert (found.safe_kinds, found.is_fixed) == (list(KINDS), False)
