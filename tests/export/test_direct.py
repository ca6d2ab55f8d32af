"""SigLIP and DINOv2, written without torch, against transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.engines.openvino import linear_layers
from onesdaug.export import job
from onesdaug.export.from_weights import writers
from onesdaug.export.from_weights.graphs import round_layer
from onesdaug.export.from_weights.reference import Channels
from onesdaug.inputs.samples import photos
from onesdaug.models.encoders.from_weights import find_plain_encoder
from onesdaug.models.encoders.lookup import find_encoder
from onesdaug.models.sources import PINS
from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import features, garment, photo, relative
from tests.support.text_models import write_edge_recipe

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SIGLIP = "google/siglip-base-patch16-224"


def write_model(family, folder, dtype=torch.float32):
    """No norm, bias or scale keeps its first value, which would hide its omission."""
    torch.manual_seed(0)
    if family == "siglip":
        config = tf.SiglipVisionConfig(**SIZES, image_size=32, intermediate_size=48)
        model, processor = tf.SiglipVisionModel(config), tf.SiglipImageProcessorPil
        processor(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        model = tf.Dinov2Model(tf.Dinov2Config(**SIZES, image_size=56))
        tf.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=32).save_pretrained(folder)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    return model.float().eval()


def original(model, folder, images, side):
    processor = tf.AutoImageProcessor.from_pretrained(folder)
    squares = [image.resize((side, side), Image.Resampling.BICUBIC) for image in images]
    pixels = processor(squares, do_resize=False, do_center_crop=False, return_tensors="pt")
    more = {"interpolate_pos_encoding": True} if "Siglip" in type(model).__name__ else {}
    with torch.no_grad():
        return model(pixels.pixel_values, **more).pooler_output.numpy()


def exported(model, folder, *options):
    given = ("--recipe", "edge", "--encoder", model, "--bundle", folder / "bundle", *options)
    return run("export", *given).succeeded().err, Bundle.open(folder / "bundle")


@pytest.mark.parametrize("family", ["siglip", "dinov2"])
@pytest.mark.parametrize(
    ("side", "options", "stored", "tolerance"),
    [
        (32, "--target cpu --precision fp32", torch.float32, 1e-5),
        (20, "--target openvino --precision fp32", torch.bfloat16, 1e-5),
        (48, "--target torch", torch.float16, 5e-3),
        (32, "--target cpu --precision int8", torch.float32, 0.03),
        (32, "--target openvino --precision int8", torch.float32, 0.03),
    ],
)
def test_features_are_those_of_transformers(family, side, options, stored, tolerance, tmp_path):
    model, images = write_model(family, tmp_path / "m", stored), [photo((70, 50)), garment()]
    _, bundle = exported(tmp_path / "m", tmp_path, "--encoder-size", side, *options.split())
    assert "torch" not in bundle.manifest.libraries
    assert ("int8" in options) == (bundle.manifest.graphs["encode"].precision == "int8")
    expected = original(model, tmp_path / "m", images, side)
    assert relative(features(bundle, images)[:, 0], expected) < tolerance


@pytest.mark.parametrize("family", ["siglip", "dinov2"])
def test_a_config_may_give_its_sizes_as_height_and_width(family, tmp_path):
    model, file = write_model(family, tmp_path / "m"), tmp_path / "m" / "config.json"
    expected = original(model, tmp_path / "m", [garment()], 32)
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {n: [config[n]] * 2 for n in ("image_size", "patch_size")}))
    _, bundle = exported(tmp_path / "m", tmp_path, "--target", "cpu", "--precision", "fp32")
    assert "torch" not in bundle.manifest.libraries
    assert relative(features(bundle, [garment()])[:, 0], expected) < 1e-5


def test_the_weights_have_the_digest_that_enrolments_know_them_by(tmp_path):
    write_model("dinov2", tmp_path)
    recipe = EncoderRecipe(model=str(tmp_path))
    assert find_plain_encoder(recipe).digest == find_encoder(recipe).digest


def test_openvino_runs_every_int8_layer_as_a_convolution_where_that_is_faster(
    tmp_path, monkeypatch
):
    replaced, replace = [], linear_layers._replace
    monkeypatch.setattr(linear_layers, "_replace", lambda *a: replaced.append(replace(*a)))
    monkeypatch.setattr(linear_layers, "has_slow_int8_products", lambda _: True)
    write_model("siglip", tmp_path / "m")
    exported(tmp_path / "m", tmp_path, "--target", "openvino", "--precision", "int8")
    assert len(replaced) == 2 * 4 - 1


def test_no_pair_of_weights_can_saturate_16_bits():
    random = np.random.default_rng(0)
    weight = random.standard_t(3, (200, 65)) + 1
    seen = Channels(random.normal(size=65), np.full(65, -4.0), random.uniform(4, 40, 65))
    integers = round_layer(weight, np.zeros(200), seen, after_gelu=False).integers.astype(int)
    pairs = np.pad(integers, [(0, 0), (0, 1)]).reshape(200, -1, 2)
    assert 255 * max(pairs.clip(0).sum(2).max(), -pairs.clip(max=0).sum(2).min()) <= 32767
    assert np.abs(integers).max() > 100


def test_an_encoder_that_int8_would_spoil_stays_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "TOLERANCE", 1e-6)
    model = write_model("dinov2", tmp_path / "m")
    said, bundle = exported(tmp_path / "m", tmp_path, "--target", "cpu", "--precision", "int8")
    assert "WARNING: encode stays in fp32" in said
    expected = original(model, tmp_path / "m", [garment()], 32)
    assert relative(features(bundle, [garment()])[:, 0], expected) < 1e-5


@pytest.mark.parametrize(
    ("machine", "flags", "target", "precision", "reason"),
    [
        ("x86_64", ["avx2", "avx512_vnni", "avx512_bf16"], "openvino", "int8", "VNNI"),
        ("x86_64", ["avx2"], "openvino", "int8", "AVX2"),
        ("x86_64", [], "openvino", "bf16", "lacks AVX2"),
        ("aarch64", ["asimddp"], "cpu", "int8", "dot product"),
    ],
)
def test_the_defaults_follow_the_processor(machine, flags, target, precision, reason, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr(job, "cpu_flags", lambda: flags)
    found, why = job.fastest_precision(job.fastest_target())
    assert (job.fastest_target(), found, reason in why) == (target, precision, True)


def test_a_recipe_with_a_generator_needs_a_target():
    run("export").failed(2, "--target", "--recipe edge")


def test_export_enroll_classify_and_pack_need_no_torch(support, queries, tmp_path):
    script = """
import sys
from importlib.machinery import PathFinder
find, absent = PathFinder.find_spec, "torch transformers diffusers timm scipy sklearn".split()
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
from onesdaug.cli.main import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as ended:
        assert not ended.code, line
"""
    lines = [f"export --recipe {write_edge_recipe(tmp_path)}", f"enroll {support} --out c.zip"]
    lines += [f"classify c.zip {queries} --format jsonl", "pack c.zip --out c.onnx"]
    given = [sys.executable, "-c", script, *lines]
    ended = subprocess.run(given, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count('"confidence"') == 7
    assert "Precision: " in ended.stderr
    assert (tmp_path / "c.onnx").is_file()


def test_the_trained_siglip_agrees_with_transformers_at_the_defaults(tmp_path):
    weights = try_to_load_from_cache(SIGLIP, "model.safetensors", revision=PINS[SIGLIP].version)
    if not isinstance(weights, str):
        assert not os.environ.get("CI")
        pytest.skip("needs SigLIP's weights, which `scripts/fetch_test_parts.py` downloads")
    folder = os.path.dirname(weights)
    run("export", "--recipe", "edge", "--bundle", tmp_path).succeeded()
    bundle, model = Bundle.open(tmp_path), tf.SiglipModel.from_pretrained(folder).eval()
    assert bundle.encoder_key == "6d8b25752c35afed"  # As in the enrolments of release 339ac5d.
    images = [Image.open(path).rotate(180) for path in photos()]
    expected = original(model.vision_model, folder, images, 224)
    assert relative(features(bundle, images)[:, 0], expected) < 0.06

    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json", pad_token="</s>"
    )
    tokens = tokenizer(["a ripe kiwi."], padding="max_length", max_length=64, return_tensors="pt")
    with torch.no_grad(), Chain(bundle) as chain:
        expected = model.text_model(tokens.input_ids).pooler_output.numpy()
        assert relative(chain.text_encoder.encode(["a ripe kiwi."]), expected) < 0.04
