"""FEAT, RFS and SKD checkpoints. The literal values are those of each repository's own code."""

import argparse
import os

import numpy as np
import pytest
import torch

from onesdaug.bundle import Bundle
from onesdaug.classifier.classifier import head_of
from onesdaug.errors import InputError
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.inputs.images.resizing import fit
from onesdaug.models.encoders.few_shot import load_checkpoint
from tests.support import checkpoints as saves
from tests.support.checkpoints import classifier, convnet, resnet12, tensors
from tests.support.commands import run
from tests.support.pictures import features, garment

FEAT_LOGITS = {
    "convnet": [
        [-1.172643, -1.136299, -1.135940],
        [-2.100347, -1.899548, -1.883624],
        [-1.849801, -1.648675, -1.598498],
    ],
    "resnet12": [
        [-9.413178, -8.351900, -8.321123],
        [-13.696422, -11.670543, -12.214426],
        [-13.196168, -10.750658, -10.542645],
    ],
}
PROTONET_LOGITS = {
    "convnet": [
        [-0.626077, -12.550449, -14.656186],
        [-24.069216, -5.052276, -7.198561],
        [-19.354296, -3.383077, -2.351689],
    ],
    "resnet12": [
        [-0.371565, -68.878647, -92.564346],
        [-142.852310, -79.573097, -143.637543],
        [-105.597076, -6.730916, -11.210510],
    ],
}
CONVNET = [0.504915, 0.112128, 0.398541, 0.113639]
RESNET = [-0.004210, 1.943147, 1.121935, -0.148389]
RFS = {
    84: [-0.075445, 2.803963, 1.718272, -0.238068],
    32: [-0.102332, 3.971319, 2.655174, -0.286645],
}


def export(tmp_path, *options):
    given = ("--encoder", tmp_path / "model.pth", "--bundle", tmp_path / "bundle", *options)
    return run("export", "--target", "cpu", "--generator", "none", *given)


def loaded(tmp_path, contents, **options):
    torch.save(contents, tmp_path / "model.pth", **options)
    return load_checkpoint(tmp_path / "model.pth")


def first_features(checkpoint, image):
    usage = checkpoint.usage
    pixels = (fit(image, usage.preprocessing) / 255 - usage.mean) / usage.std
    with torch.no_grad():
        return checkpoint.network(torch.tensor(pixels).float().permute(2, 0, 1)[None])[0, :4]


@pytest.mark.parametrize("arch", ["convnet", "resnet12"])
def test_a_bundle_gives_the_logits_of_the_feat_repository(tmp_path, arch):
    torch.save(saves.feat_model(arch), tmp_path / "model.pth")
    assert "with a FEAT head" in export(tmp_path).succeeded().err
    bundle = Bundle.open(tmp_path / "bundle")
    support, queries = np.split(features(bundle, saves.episode_images()), [6])
    for head, expected in (
        (head_of(bundle, bundle.settings()), FEAT_LOGITS),
        (PrototypeHead(), PROTONET_LOGITS),
    ):
        logits = head.fit(support, np.arange(6) % 3).logits(queries)
        print(f"{arch}: off by {np.abs(logits - expected[arch]).max():.1e}")
        # ProtoNet's reach 144, where FP32 itself is no finer.
        np.testing.assert_allclose(
            logits, expected[arch], rtol=1e-6 * (head.name == "protonet"), atol=1e-4
        )


def test_infer_uses_the_head_and_a_recipe_can_change_what_the_checkpoint_says(tmp_path):
    torch.save(saves.feat_model("convnet"), tmp_path / "model.pth")
    for index, image in enumerate(saves.episode_images()):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "episode.json").write_text(
        '{"support": {"a": ["0.png", "3.png"], "b": ["1.png", "4.png"], "c": ["2.png", "5.png"]},'
        ' "query": ["7.png"]}'
    )
    (tmp_path / "own.toml").write_text("[defaults]\ntemperature = 1")
    export(tmp_path, "--recipe", tmp_path / "own.toml").succeeded()
    infer = ("infer", tmp_path / "episode.json", "--bundle", tmp_path / "bundle", "--json")
    expected = (64 * torch.tensor(FEAT_LOGITS["convnet"][1])).softmax(0).tolist()
    scores = run(*infer).json()["predictions"][0]["scores"]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-3)

    said = export(tmp_path, "--crop", 32, "--mean", 0.1, 0.2, 0.3).succeeded().err
    assert "resize to 32, crop 32, mean 0.1 0.2 0.3, std 0.229" in said
    bundle = Bundle.open(tmp_path / "bundle")
    assert bundle.settings().temperature == 64
    (bundle.folder / bundle.manifest.graphs["encode"].head.path).write_bytes(b"")
    run(*infer).failed(2, "head.npz has 0 bytes")
    export(tmp_path, "--mean", 120, 115, 104).failed(2, "encoder.mean", "less than or equal to 1")
    export(tmp_path, "--resize", 64).failed(2, "crop of 84 does not fit")


@pytest.mark.parametrize(
    ("make", "prefix", "expected"),
    [
        (convnet, "encoder.", CONVNET),
        (convnet, "encoder.encoder.", CONVNET),
        (convnet, "encoder.module.encoder.", CONVNET),
        (resnet12, "encoder.", RESNET),
        (resnet12, "encoder.module.", RESNET),
    ],
)
def test_feats_pretrained_and_multi_gpu_saves_load(tmp_path, make, prefix, expected):
    state = tensors(make(), prefix, **classifier("fc", 64, 64 if make is convnet else 640))
    state = {name: value for name, value in state.items() if "tracked" not in name}
    checkpoint = loaded(tmp_path, {"params": state}, _use_new_zipfile_serialization=False)
    assert (checkpoint.head, checkpoint.usage.temperature) == (None, 1)
    np.testing.assert_allclose(
        first_features(checkpoint, saves.episode_images()[0]), expected, 0, 1e-5
    )


def test_feats_resumable_save_loads_and_tiered_images_are_not_resized(tmp_path):
    saved = {
        "args": argparse.Namespace(dataset="TieredImagenet"),
        "state_dict": tensors(convnet(), "encoder.encoder."),
        "val_acc_dist": np.float64(0.5),
    }
    assert loaded(tmp_path, saved).usage.resize == 84
    by_classes = tensors(convnet(), "encoder.", **classifier("fc", 351, 64))
    assert loaded(tmp_path, {"params": by_classes}).usage.resize == 84


@pytest.mark.parametrize(
    ("prefix", "classes", "more", "side"),
    [
        ("", 64, {"epoch": 100}, 84),
        ("module.", 64, {"optimizer": {"state": {}, "param_groups": [{"lr": 0.05}]}}, 84),
        ("", 64, {"opt": argparse.Namespace(dataset="CIFAR-FS")}, 32),
        ("module.", 60, {}, 32),
    ],
)
def test_rfs_and_skd_saves_load_with_their_own_preprocessing(tmp_path, prefix, classes, more, side):
    state = resnet12() | classifier("classifier", classes, 640)
    state |= classifier("rot_classifier", 4, classes) if prefix else {}
    checkpoint = loaded(tmp_path, {"model": tensors(state, prefix)} | more)
    found = first_features(checkpoint, garment(size=(side, side)))
    np.testing.assert_allclose(found, RFS[side], 0, 1e-5)


def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"params": tensors(convnet()), "extra": Maker()}, tmp_path / "model.pth")
    export(tmp_path).failed(2, "is refused", "mkdir", "only tensors")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.1.running_var": None}, "lacks 3.1.running_var"),
        ({"set_func.gen1.0.weight": np.ones(3)}, "also has set_func"),
        ({"1.0.bias": np.ones(32)}, r"1.0.bias is \[32\], not \[64\]"),
        ({"1.0.bias": np.full(64, np.nan)}, "NaN"),
        ({"slf_attn.fc.bias": np.ones(64)}, "FEAT head: it lacks w_qs.weight"),
        ({"0.0.weight": None}, "no ConvNet or ResNet-12"),
    ],
)
def test_a_weight_that_is_missing_or_left_over_is_refused(tmp_path, change, message):
    state = {name: value for name, value in (convnet() | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, {"params": tensors(state)})


def test_absent_damaged_and_newer_files_are_explained(tmp_path):
    export(tmp_path).failed(2, "neither an existing path")
    torch.save({"params": tensors(convnet()), "onesdaug": {"version": 2}}, tmp_path / "model.pth")
    export(tmp_path).failed(2, "format version 2", "Upgrade")
    (tmp_path / "model.pth").write_bytes((tmp_path / "model.pth").read_bytes()[:999])
    export(tmp_path).failed(2, "copy the file again")
    (tmp_path / "model.pth").write_text("<html>Quota exceeded</html>")
    export(tmp_path).failed(2, "not a torch checkpoint")
