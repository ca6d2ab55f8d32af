"""Encoders that arrive as ONNX, against the torch networks that they were written from."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from onesdaug.bundle import Bundle
from tests.support.commands import run
from tests.support.encoders import optimum_folder, write_onnx
from tests.support.pictures import features, garment, photo, relative

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = [photo((16, 16)), garment(size=(16, 16)), garment("dress", size=(16, 16))]
PIXELS = (torch.tensor(np.stack(IMAGES)).permute(0, 3, 1, 2) / 255 - 0.4) / 0.25
STATISTICS = ("--mean", 0.4, 0.4, 0.4, "--std", 0.25, 0.25, 0.25)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.run = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 1), forward

    def forward(self, pixels):
        return self.run(self, pixels)


def export(path, *options, target="cpu"):
    given = ("--generator", "none", "--encoder", path, "--bundle", path.parent / "bundle")
    return run("export", "--target", target, *given, *options)


def found_by(path):
    return features(Bundle.open(path.parent / "bundle"), IMAGES)[:, 0]


def written(tmp_path, forward, outputs=("y",), example=PIXELS[:1], **options):
    options = {"dynamic": False} | options
    return write_onnx(tmp_path / "net.onnx", Net(forward), example, list(outputs), **options)


def maps():
    with torch.no_grad():
        return Net(None).first(PIXELS)


def test_an_optimum_folder_needs_no_option_and_its_weights_file_is_tracked(tmp_path):
    embed, path = optimum_folder(tmp_path / "model"), tmp_path / "model" / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data")
    outcome = export(tmp_path / "model", "--fit", "crop").succeeded()
    assert "the class token of last_hidden_state" in outcome.err
    assert relative(found_by(tmp_path / "model"), embed(IMAGES).detach().numpy()) < 1e-5
    weights = path.with_name("model.onnx_data")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "up to date" not in export(tmp_path / "model").succeeded().err


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda net, x: net.first(x).mean((2, 3)), "features are y"),
        (lambda net, x: net.first(x), "the spatial mean"),
        (lambda net, x: net.first(x).permute(0, 2, 3, 1), "the channels-last mean"),
        (lambda net, x: net.first(x).flatten(2).transpose(1, 2), "the mean token"),
        (lambda net, x: net.first(x).reshape(1, 8, 16).mean(2), "one image at a time"),
        (lambda net, x: net.first(x - x.mean(0) + x[:1].mean(0)), "one image at a time"),
    ],
)
def test_outputs_of_each_form_become_one_vector_an_image(tmp_path, forward, said):
    path = written(tmp_path, forward, opset=11)
    assert said in export(path, *STATISTICS).succeeded().err
    assert relative(found_by(path), maps().mean((2, 3))) < 1e-5


def test_channels_last_input_and_a_timm_config_are_understood(tmp_path):
    example = PIXELS[:1].permute(0, 2, 3, 1)
    path = written(tmp_path, lambda net, x: net.first(x.permute(0, 3, 1, 2)), example=example)
    data = {"input_size": [3, 16, 16], "mean": [0.4] * 3, "std": [0.25] * 3, "crop_pct": 1.0}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": data}))
    export(path).succeeded()
    assert relative(found_by(path), maps().mean((2, 3))) < 1e-5


def test_what_would_overflow_stays_in_fp32_and_the_rest_does_not(tmp_path):
    path = written(tmp_path, lambda net, x: net.second(net.first(x) * 1e6) / 1e6)
    assert (
        "stays in FP32, which is slower"
        in export(path, *STATISTICS, target="torch").succeeded().err
    )
    bundle = Bundle.open(tmp_path / "bundle")
    stored = onnx.load(bundle.path(bundle.manifest.graphs["encode"].onnx)).graph
    kernels = {tuple(t.dims): t.data_type for t in stored.initializer if len(t.dims) == 4}
    assert kernels == {(8, 3, 4, 4): onnx.TensorProto.FLOAT16, (8, 8, 1, 1): onnx.TensorProto.FLOAT}
    expected = Net(None).second(maps() * 1e6).mean((2, 3)).detach() / 1e6
    assert relative(found_by(path), expected) < 5e-3
    assert bundle.manifest.graphs["encode"].tflop == pytest.approx(2 * 128 * (48 + 8) / 1e12)


@pytest.mark.parametrize(
    ("forward", "halves"),
    [
        (lambda net, x: net.first(x).mean((2, 3)) @ net.second.weight[..., 0, 0], 2),
        (lambda net, x: (net.first(x) * 1e6).abs().mean((2, 3)), 1),
    ],
    ids=["an FP16 product gives the features", "the features would overflow"],
)
def test_the_features_of_an_fp16_graph_are_in_fp32(tmp_path, forward, halves):
    export(path := written(tmp_path, forward), *STATISTICS, "--precision", "fp16").succeeded()
    bundle = Bundle.open(tmp_path / "bundle")
    onnx.checker.check_model(file := bundle.path(bundle.manifest.graphs["encode"].onnx), True)
    matrices = [t.data_type for t in onnx.load(file).graph.initializer if len(t.dims) > 1]
    assert matrices.count(onnx.TensorProto.FLOAT16) == halves
    assert relative(found_by(path), Net(forward)(PIXELS).detach()) < 5e-3


def test_nothing_is_guessed_about_preprocessing_or_outputs(tmp_path):
    path = written(tmp_path, lambda net, x: (net.first(x), x.sum()), ("a", "b"), dynamic=True)
    export(path, *STATISTICS).failed(2, "the outputs a, b", "--encoder-output")
    export(path, "--encoder-output", "a").failed(2, "--crop, --mean and --std")
    export(path, "--encoder-output", "b", "--crop", 16, *STATISTICS).failed(2, "cannot run")
    export(path, "--encoder-output", "a", "--crop", 16, *STATISTICS).succeeded()
    assert relative(found_by(path), maps().mean((2, 3))) < 1e-5

    path = written(tmp_path, lambda net, x: net.first(x).mean((2, 3)), ["logits"])
    export(path, *STATISTICS).failed(2, "a classifier's scores", "--task feature-extraction")
    export(path, "--encoder-output", "logits", "--crop", 32, *STATISTICS).failed(2, "Add --crop 16")
    export(written(tmp_path, lambda net, x: x + 1, example=PIXELS[0])).failed(2, "RGB images")
    path.write_text("not a graph")
    export(path).failed(2, "Cannot load the encoder")


def test_an_encoder_of_one_image_at_a_time_serves_the_whole_chain(cpu_bundle, copy_of, tmp_path):
    path = written(tmp_path, lambda net, x: net.first(x).reshape(1, -1))
    options = ("--recipe", "pocket", "--encoder", path, "--bundle", copy_of(cpu_bundle).folder)
    run("export", "--target", "cpu", *options, *STATISTICS).succeeded()
    found = features(Bundle.open(tmp_path / "bundle"), IMAGES, noise=0.25)
    assert found.shape == (3, 3, 128)
    assert relative(found[:, 0], maps().flatten(1)) < 1e-5
