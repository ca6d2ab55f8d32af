"""A plain few-shot classifier from each kind of encoder, against the encoder's own library."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from onesdaug.bundle import Bundle
from onesdaug.train.pocket import ENCODER_CONFIG, write_timm_encoder
from tests.support.commands import run
from tests.support.pictures import features, photo, relative

IMAGES = [photo(size) for size in [(84, 84), (101, 60), (45, 150), (20, 31)]]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": 32}


def export(encoder, bundle, *more, target="cpu"):
    options = ("--generator", "none", "--encoder", encoder, "--bundle", bundle, *more)
    return run("export", "--target", target, *options)


def dinov2():
    model = tf.Dinov2Model(tf.Dinov2Config(image_size=64, **SMALL))
    return model, tf.BitImageProcessorPil(**CROPPED), lambda x: model(x).pooler_output


def vit_classifier():
    model = tf.ViTForImageClassification(tf.ViTConfig(image_size=32, intermediate_size=8, **SMALL))
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return model, processor, lambda x: model.vit(x).last_hidden_state[:, 0]


def resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = tf.ResNetForImageClassification(config)
    processor = tf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    return model, processor, lambda x: model.resnet(x).pooler_output.flatten(1)


def clip():
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = SMALL | {"image_size": 32}
    model = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12))
    return (
        model,
        tf.CLIPImageProcessorPil(**CROPPED),
        lambda x: model.visual_projection(model.vision_model(x).pooler_output),
    )


def saved(make, folder, **processor_changes):
    torch.manual_seed(0)
    model, processor, embed = make()
    model.eval().save_pretrained(folder)
    vars(processor).update(processor_changes)
    processor.save_pretrained(folder)
    return processor, embed


@pytest.mark.parametrize("make", [dinov2, vit_classifier, resnet, clip])
def test_transformers_encoders_give_their_own_features(tmp_path, make):
    processor, embed = saved(make, tmp_path / "model")
    own = ("--fit", "crop") * (make is not vit_classifier)
    export(tmp_path / "model", tmp_path / "bundle", *own).succeeded()
    with torch.no_grad():
        expected = embed(processor(IMAGES, return_tensors="pt").pixel_values).numpy()
    assert relative(features(Bundle.open(tmp_path / "bundle"), IMAGES)[:, 0], expected) < 1e-5


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_timm_encoders_give_their_own_features(tmp_path, crop_mode):
    data = {
        "crop_pct": 0.9,
        "crop_mode": crop_mode,
        "interpolation": "bilinear",
        "mean": [0.4, 0.5, 0.6],
    }
    config = ENCODER_CONFIG | {"pretrained_cfg": ENCODER_CONFIG["pretrained_cfg"] | data}
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=5).half().float().eval()
    write_timm_encoder(tmp_path / "model", model, config)
    export(tmp_path / "model", tmp_path / "bundle", "--resize", 35).succeeded()
    transform = timm.data.create_transform(32, std=(0.5, 0.5, 0.5), **data)
    with torch.no_grad():
        maps = model.forward_features(torch.stack([transform(image) for image in IMAGES]))
    found = features(Bundle.open(tmp_path / "bundle"), IMAGES)[:, 0]
    assert relative(found, np.asarray(maps.mean((2, 3)))) < 1e-5


def test_an_encoder_with_batch_statistics_exports_in_fp16(tmp_path):
    saved(resnet, tmp_path / "model")
    export(tmp_path / "model", tmp_path / "bundle", target="cuda").succeeded()
    encode = Bundle.open(tmp_path / "bundle").manifest.graphs["encode"]
    assert encode.precision == "fp16"
    assert 1e-5 < encode.error < 1e-2


def test_absent_weights_are_not_filled_with_random_ones(tmp_path):
    saved(dinov2, tmp_path / "model")
    path = tmp_path / "model" / "model.safetensors"
    save_file({k: v for k, v in load_file(path).items() if k != "layernorm.weight"}, path)
    export(tmp_path / "model", tmp_path / "bundle").failed(2, "lacks 1 weights", "layernorm.weight")


def test_preprocessing_that_a_bundle_cannot_carry_is_refused(tmp_path):
    saved(dinov2, tmp_path / "model", rescale_factor=1 / 128)
    export(tmp_path / "model", tmp_path / "bundle").failed(2, "preprocessing is more than")


def test_a_truncated_checkpoint_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ENCODER_CONFIG))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    export(tmp_path, tmp_path / "bundle").failed(2, f"Cannot load the encoder {tmp_path}")
