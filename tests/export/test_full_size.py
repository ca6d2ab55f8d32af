"""The paper's architectures, with random weights written in the published layouts."""

import gc

import pytest

from onesdaug.bundle import Bundle
from onesdaug.models import layouts
from onesdaug.models.architectures import FULL_SIZE
from onesdaug.recipe import load_recipe
from tests.support.commands import run
from tests.support.oracle import diffusers_view, load_pipeline, our_view
from tests.support.pictures import POCKET, photo, relative

pytestmark = pytest.mark.full_size
IMAGE = photo((512, 512))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    layouts.write_generator(folder / "generator", FULL_SIZE, FULL_SIZE.unet(), FULL_SIZE.vae())
    layouts.write_adapter(folder / "adapter", FULL_SIZE.adapter(), FULL_SIZE.image_encoder())
    return folder


@pytest.fixture(scope="module")
def expected(models):
    found = diffusers_view(load_pipeline(models), IMAGE, load_recipe("paper").defaults, steps=2)
    gc.collect()
    return found


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 3e-2)])
def test_the_chain_matches_diffusers(models, expected, tmp_path, precision, tolerance):
    exported = run(
        *("export", "--target", "cpu", "--precision", precision, "--bundle", tmp_path),
        *("--generator", models / "generator", "--adapter", models / "adapter"),
        *("--upscaler", "none", "--encoder", POCKET / "encoder"),
    ).succeeded()
    latents, picture = map(relative, our_view(Bundle.open(tmp_path), IMAGE, noise=0.25), expected)
    print(f"{exported.err}\n{precision}: latents {latents:.1e}, picture {picture:.1e}")
    assert latents < tolerance
    assert picture < tolerance
