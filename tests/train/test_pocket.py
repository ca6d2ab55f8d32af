import gzip
import struct

import numpy as np
import pytest

from onesdaug.bundle.recipe import load_recipe
from onesdaug.models.lookup import find_models
from onesdaug.train import fashion
from tests.support.commands import run
from tests.support.oracle import load_pipeline
from tests.support.pictures import POCKET, garment

NAMES = {3: "dress", 4: "coat", 6: "shirt", 7: "sneaker", 9: "ankle-boot"}


def write_idx(folder, prefix, images, labels):
    for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        content = gzip.compress(header + array.astype(np.uint8).tobytes(), 1)
        (folder / f"{prefix}-{kind}-ubyte.gz").write_bytes(content)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noise to train on, and the shipped samples as the test split."""
    folder = tmp_path_factory.mktemp("fashion")
    images = np.zeros((5040, 28, 28))
    images[:40] = np.random.default_rng(0).integers(256, size=(40, 28, 28))
    write_idx(folder, "train", images, np.arange(5040) % 10)
    tests = [np.asarray(garment(name, i))[..., 0] for name in NAMES.values() for i in range(16)]
    write_idx(folder, "t10k", np.stack(tests), np.repeat(list(NAMES), 16))
    return folder


def test_the_last_5000_training_images_are_held_out(data):
    assert fashion.load(data, "train")[0].shape == (40, 28, 28)
    assert not fashion.load(data, "validation")[0].any()
    assert sorted([*fashion.SEEN, *fashion.UNSEEN]) == list(range(10))


def test_training_writes_the_shipped_layout_and_resumes(data, tmp_path):
    def train():
        outcome = run("pocket", "train", data, "--out", tmp_path, "--effort", 0.0004).succeeded()
        return outcome.err, find_models(load_recipe(tmp_path / "recipe.toml")).digests()

    _, digests = train()
    for shipped in POCKET.rglob("*"):
        assert (tmp_path / shipped.relative_to(POCKET)).exists()
    assert load_pipeline(tmp_path).unet.encoder_hid_proj is not None
    said, resumed = train()
    assert said.count("already trained") == 5
    assert resumed == digests


def test_missing_data_is_explained(tmp_path):
    run("pocket", "train", tmp_path, "--out", tmp_path / "out").failed(2, "dataset-fashion-mnist")


def test_the_shipped_model_is_under_5_mb():
    assert sum(path.stat().st_size for path in POCKET.rglob("*") if path.is_file()) < 5_000_000


def test_views_help_on_the_shipped_samples_and_only_with_conditioning(cpu_bundle, data, tmp_path):
    write = ("pocket", "images", data, "--out", tmp_path / "test")
    assert "80 images" in run(*write).succeeded().out
    run(*write).failed(2, "exists already")
    options = ("eval", tmp_path / "test", "--bundle", cpu_bundle.folder, "--json")
    conditioned, blind = run(*options).json(), run(*options, "--adapter-scale", 0).json()
    assert conditioned["rows"][1]["gain"] > 1
    assert blind["rows"][1]["gain"] < 0
