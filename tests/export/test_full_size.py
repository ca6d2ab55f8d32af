"""The paper's architectures, with random weights written in the published layouts."""

import gc

import pytest

from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import load_recipe
from onesdaug.models.diffusion.architectures import FULL_SIZE
from onesdaug.train import pocket
from tests.support.commands import run
from tests.support.oracle import diffusers_view, load_pipeline, our_view
from tests.support.pictures import POCKET, photo, relative

pytestmark = pytest.mark.full_size
IMAGE = photo((512, 512))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-size")
    pocket.write_generator(folder / "generator", FULL_SIZE, FULL_SIZE.unet(), FULL_SIZE.vae())
    pocket.write_adapter(folder / "adapter", FULL_SIZE.adapter(), FULL_SIZE.image_encoder())
    return folder


@pytest.fixture(scope="module")
def expected(models):
    found = diffusers_view(load_pipeline(models), IMAGE, load_recipe("paper").defaults, steps=2)
    gc.collect()
    return found


def export(models, folder, precision):
    exported = run(
        *("export", "--target", "cpu", "--precision", precision, "--bundle", folder),
        *("--generator", models / "generator", "--adapter", models / "adapter"),
        *("--upscaler", "none", "--encoder", POCKET / "encoder"),
    ).succeeded()
    print(*(line for line in exported.err.splitlines() if "error" in line), sep="\n")
    return Bundle.open(folder)


def error(label, bundle, expected, target="cpu"):
    latents, picture = map(relative, our_view(bundle, IMAGE, target, noise=0.25), expected)
    print(f"{label}: latents {latents:.1e}, picture {picture:.1e}")
    return max(latents, picture)


def test_the_fp32_chain_matches_diffusers(models, expected, tmp_path):
    assert error("FP32", export(models, tmp_path, "fp32"), expected) < 1e-3


def test_the_fp16_chain_stays_close_to_diffusers(models, expected, tmp_path):
    bundle = export(models, tmp_path, "fp16")
    assert error("FP16 graphs in ONNX Runtime", bundle, expected) < 3e-2
    gc.collect()
    assert error("FP16 arithmetic in torch", bundle, expected, "torch") < 3e-2
