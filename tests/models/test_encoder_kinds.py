"""Image towers, processors and ONNX classifiers, at the level of the loader."""

import onnx
import pytest
import torch
import transformers as tf

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.models.encoders.lookup import find_encoder
from tests.models.published import edit_json, edit_weights
from tests.models.test_encoders import SMALL, clip, dinov2, saved
from tests.models.test_onnx_encoders import STATISTICS, export, found_by, maps, written
from tests.support.pictures import relative

pytestmark = pytest.mark.filterwarnings("ignore")
VISION = SMALL | {"image_size": 32, "intermediate_size": 8}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
STATED = {"crop": 32, "mean": (0.4, 0.4, 0.4), "std": (0.25, 0.25, 0.25)}
SQUARE = {"size": {"height": 32, "width": 32}}


def loaded(folder, **options):
    return find_encoder(EncoderRecipe(model=str(folder), **options)).load()


def tower_of(family, kind):
    if kind == "VisionModel":
        config = getattr(tf, f"{family}VisionConfig")(**VISION)
    else:
        config = getattr(tf, f"{family}Config")(text_config=TEXT, vision_config=VISION)
    return getattr(tf, family + kind)(config).eval()


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("Siglip", "Model"),
        ("Siglip", "VisionModel"),
        ("Siglip", "ForImageClassification"),
        ("CLIP", "VisionModel"),
        ("CLIP", "ForImageClassification"),
    ],
)
def test_siglip_and_clip_give_the_features_of_their_image_towers(heard, tmp_path, family, kind):
    model, pixels = tower_of(family, kind), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path)
    tf.SiglipImageProcessorPil(**SQUARE).save_pretrained(tmp_path)
    encoder = find_encoder(EncoderRecipe(model=str(tmp_path))).load()
    expected = getattr(model, "vision_model", model)(pixels).pooler_output
    torch.testing.assert_close(encoder.network(pixels), expected)
    assert heard.warnings == []
    (rebuilt := encoder.blueprint.build().eval()).load_state_dict(encoder.network.state_dict())
    torch.testing.assert_close(rebuilt(pixels), expected)


def test_a_whole_clip_that_lacks_its_projection_is_refused(tmp_path):
    saved(clip, tmp_path)
    edit_weights(
        tmp_path / "model.safetensors", lambda s: {k: s[k] for k in s if "visual" not in k}
    )
    with pytest.raises(InputError, match="lacks 1 weights, such as visual_projection"):
        loaded(tmp_path)


@pytest.mark.parametrize("override", [{}, {"resize": 40}, {"resize": 40} | STATED])
def test_a_bgr_encoder_is_refused_whatever_is_overridden(tmp_path, override):
    saved(dinov2, tmp_path)
    tf.MobileViTImageProcessorPil(size={"shortest_edge": 37}, crop_size=32).save_pretrained(
        tmp_path
    )
    with pytest.raises(InputError, match="RGB into BGR"):
        loaded(tmp_path, **override)


def test_an_override_excuses_only_the_step_that_it_replaces(tmp_path):
    saved(dinov2, tmp_path, rescale_factor=1 / 128)
    with pytest.raises(InputError, match="scales the levels"):
        loaded(tmp_path, resize=40, crop=32)
    assert loaded(tmp_path, **STATED).pixels.mean == STATED["mean"]
    tf.ViTImageProcessorPil(size={"height": 32, "width": 48}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="resizes or crops"):
        loaded(tmp_path, **STATED)
    assert loaded(tmp_path, resize=40, crop=32).pixels.preprocessing.resize == 40


@pytest.mark.parametrize("stale", [False, True])
def test_the_image_processor_in_processor_config_is_read(tmp_path, stale):
    saved(dinov2, tmp_path)
    if not stale:
        (tmp_path / "preprocessor_config.json").unlink()
    digests = set()
    for level in (0.1, 0.2):
        nested = tf.ViTImageProcessorPil(**SQUARE, image_mean=[level] * 3).to_dict()
        edit_json(tmp_path / "processor_config.json", image_processor=nested)
        digests.add((found := find_encoder(EncoderRecipe(model=str(tmp_path)))).digest)
    expected = "bilinear squash to 32 x 32, mean 0.2 0.2 0.2, std 0.5 0.5 0.5"
    assert (str(found.load().pixels), len(digests)) == (expected, 2)


def test_a_trainer_checkpoint_with_no_processor_loads_with_stated_preprocessing(tmp_path):
    _, embed = saved(dinov2, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="Give --mean and --std"):
        loaded(tmp_path, crop=32)
    encoder, pixels = loaded(tmp_path, **STATED), torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(encoder.network(pixels), embed(pixels))
    assert str(encoder.pixels).endswith("32, crop 32, mean 0.4 0.4 0.4, std 0.25 0.25 0.25")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "vit_mae"}, "ViT-MAE, which hides patches at random"),
        ({"model_type": "siglip2"}, "NaFlex"),
        ({"model_type": "bert"}, "takes no images"),
        ({"model_type": "altclip"}, "takes text too"),
        ({"model_type": "own_code"}, "own_code model, which transformers"),
        ({"architecture": "own_net"}, "no architecture 'own_net'"),
    ],
)
def test_vit_mae_and_other_unusable_encoders_are_refused_from_their_config(
    tmp_path, config, message
):
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


def test_a_model_with_no_pooled_output_is_named(tmp_path):
    tf.ViTMSNModel(tf.ViTMSNConfig(**VISION)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="ViTMSNModel, has no pooled output"):
        loaded(tmp_path, **STATED)


def test_an_onnx_file_is_taken_whatever_model_its_config_names(tmp_path):
    written(tmp_path, lambda net, x: net.first(x)).rename(tmp_path / "model.onnx")
    edit_json(tmp_path / "config.json", model_type="own_code")
    assert loaded(tmp_path, **STATED | {"crop": 16}).pixels.preprocessing.crop == 16


def classifier(tmp_path, ending):
    def forward(net, pixels):
        return ending(net.second(net.first(pixels).mean((2, 3), keepdim=True)).flatten(1))

    return written(tmp_path, forward)


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        (lambda x: x.softmax(1), "softmax"),
        (lambda x: x.softmax(1).half()[:, None], "softmax"),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), "softmax"),
        (lambda x: x.log_softmax(1), "log-softmax"),
        (lambda x: x.softmax(1).log(), "log-softmax"),
        (torch.sigmoid, "sigmoid"),
        (torch.nn.functional.silu, None),
    ],
)
def test_an_onnx_classifier_that_ends_in_probabilities_is_cut_before_its_head(
    heard, tmp_path, ending, name
):
    path = classifier(tmp_path, ending)
    recipe = EncoderRecipe(model=str(path), **STATED | {"crop": 16})
    (taken,) = find_encoder(recipe).load().model.graph.outputs
    pooled = next(n for n in onnx.load(path).graph.node if n.op_type == "ReduceMean").output[0]
    assert taken.name == (pooled if name else "y")
    assert [pooled in note for note in heard.notes] == [True] * bool(name)


def test_the_features_of_an_onnx_classifier_are_those_that_its_head_reads(tmp_path):
    path = classifier(tmp_path, lambda x: x.softmax(1))
    export(path, *STATISTICS).succeeded()
    assert relative(found_by(path), maps().mean((2, 3))) < 1e-5
    whole = find_encoder(EncoderRecipe(model=str(path), output="y"))
    assert whole.digest != find_encoder(EncoderRecipe(model=str(path))).digest
