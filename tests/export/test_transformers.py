"""What export saves in a vision transformer, against transformers' own DINOv2."""

import onnx
import pytest
import torch
import transformers as tf

from onesdaug.bundle import Bundle
from tests.support.commands import run
from tests.support.pictures import features, photo, relative


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("dinov2"), {"hidden_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = tf.Dinov2Config(image_size=64, patch_size=8, num_hidden_layers=2, **sizes)
    model = tf.Dinov2Model(config).eval()
    processor = tf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32)
    for part in (model, processor):
        part.save_pretrained(folder / "model")
    options = ("--target", "cpu", "--generator", "none", "--encoder", folder / "model")
    with pytest.MonkeyPatch.context() as patch:  # As for any transformer that has to be traced.
        patch.setattr("onesdaug.models.lookup.find_plain_encoder", lambda _: None)
        run("export", *options, "--fit", "crop", "--bundle", folder / "bundle").succeeded()
    return Bundle.open(folder / "bundle"), model, processor


@pytest.mark.parametrize("backend", ["cpu", "openvino", "torch"])
def test_the_features_are_transformers_own(exported, backend):
    bundle, model, processor = exported
    images = [photo((50, 40)), photo((37, 60)), photo((90, 90))]
    with torch.no_grad():
        expected = model(**processor(images, return_tensors="pt")).pooler_output
    assert relative(features(bundle, images, backend)[:, 0], expected) < 1e-5


def test_attention_is_fused_and_nothing_is_computed_that_is_not_read(exported):
    bundle, graph = exported[0], exported[0].manifest.graphs["encode"]
    kinds = [node.op_type for node in onnx.load(bundle.path(graph.fused["cpu"])).graph.node]
    assert (kinds.count("MultiHeadAttention"), kinds.count("Resize")) == (2, 0)
    patches, attention = 16 * 192 * 32, 2 * 17 * 17 * 32
    before, after = 3 * 32 * 32, 9 * 32 * 32  # For each token: its projections, and the rest.
    products = patches + 2 * (attention + 17 * before) + (17 + 1) * after
    assert graph.tflop == pytest.approx(2e-12 * products)
