"""Every weight of a network comes from its checkpoint, and from the file that its library reads."""

import pytest
import timm
import torch
import transformers as tf
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file, save_file

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.files import file_digest, key_of
from onesdaug.models.diffusion.lookup import GeneratorCheckpoint, find_diffusion
from onesdaug.models.encoders.lookup import find_encoder
from tests.models.published import (
    TEXT,
    UNET,
    VAE,
    assert_same_weights,
    copied,
    edit_json,
    edit_weights,
    pocket_with,
    serve_as_hub,
)
from tests.models.test_encoders import saved, vit_classifier
from tests.support.pictures import POCKET

PLAIN_UNET = UNET.replace(".fp16", "")


def first_matrix(state):
    return min(name for name, value in state.items() if value.ndim > 1 and "weight" in name)


FAULTS = {
    "missing": (lambda s: {k: v for k, v in s.items() if k != first_matrix(s)}, "lacks 1 weights"),
    "prefixed": (lambda s: {f"net.{k}": v for k, v in s.items()}, "lacks .* such as net"),
    "mismatched": (lambda s: s | {first_matrix(s): s[first_matrix(s)][:-1]}, "of shape .* needs"),
}
PARTS = {
    "timm": ("encoder", "model.safetensors", lambda m: m.encoder),
    "transformers": (None, "model.safetensors", lambda m: m.encoder),
    "unet": ("generator", UNET, lambda m: m.generator.diffusion.unet),
    "vae": ("generator", VAE, lambda m: m.generator.diffusion.vae),
    "text": ("generator", TEXT, lambda m: m.generator.diffusion.text),
    "clip": (
        "adapter",
        "models/image_encoder/model.safetensors",
        lambda m: m.generator.conditioner.image_encoder,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("part", PARTS)
def test_missing_prefixed_or_mismatched_weights_are_refused(tmp_path, part, fault):
    (role, file, pick), (change, message) = PARTS[part], FAULTS[fault]
    if role:
        folder = copied(role, tmp_path)
    else:
        saved(vit_classifier, folder := tmp_path / "vit")
        edit_weights(folder / file, lambda s: {k: v for k, v in s.items() if "vit." in k})
    edit_weights(folder / file, change)
    with pytest.raises(InputError, match=f"{file} .*{message}"):
        pick(pocket_with(**{role or "encoder": folder})).load()


def test_an_adapter_that_lacks_a_weight_is_refused(tmp_path):
    file = copied("adapter", tmp_path) / "models/ip-adapter_sd15.safetensors"
    for name in ("ip_adapter.3.to_v_ip.weight", "image_proj.norm.weight"):
        edit_weights(file, lambda s, name=name: {k: v for k, v in s.items() if k != name})
        with pytest.raises(InputError, match=f"lacks {name}"):
            pocket_with(adapter=tmp_path / "adapter")


def test_an_adapter_whose_projection_lacks_a_bias_is_refused(tmp_path):
    file = copied("adapter", tmp_path) / "models/ip-adapter_sd15.safetensors"
    edit_weights(file, lambda s: {k: v for k, v in s.items() if k != "image_proj.norm.bias"})
    with pytest.raises(InputError, match=r"Missing key.*norm\.bias"):
        pocket_with(adapter=tmp_path / "adapter")


def timm_folder(folder, name, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **arguments).eval()
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def assert_timms_features(found, model):
    encoder = found.load()
    pixels = torch.randn(2, 3, *[encoder.pixels.preprocessing.crop] * 2)
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(encoder.network(pixels), expected)
    encoder.blueprint.build().load_state_dict(encoder.network.state_dict())


def test_a_timm_checkpoint_with_the_prefix_of_transformers_loads_under_a_new_digest(tmp_path):
    model, weights = timm_folder(tmp_path, "test_vit"), tmp_path / "model.safetensors"

    def digest_of_the_files():
        return key_of([file_digest(tmp_path / "config.json"), file_digest(weights)])

    assert find_encoder(EncoderRecipe(model=str(tmp_path))).digest == digest_of_the_files()
    edit_weights(weights, lambda state: {f"timm_model.{k}": v for k, v in state.items()})
    found = find_encoder(EncoderRecipe(model=str(tmp_path)))
    assert_timms_features(found, model)
    assert found.digest != digest_of_the_files()


@pytest.mark.parametrize("shard", ["1GB", "500KB"])
def test_a_timm_model_that_transformers_saved_loads(tmp_path, shard):
    model = timm_folder(tmp_path / "timm", "test_resnet")
    edit_json(tmp_path / "timm/config.json", model_args=None)
    wrapper = tf.AutoModelForImageClassification.from_pretrained(tmp_path / "timm")
    wrapper.save_pretrained(tmp_path / "saved", max_shard_size=shard)
    assert_timms_features(find_encoder(EncoderRecipe(model=str(tmp_path / "saved"))), model)


def test_a_timm_model_that_records_no_preprocessing_needs_it_stated(tmp_path):
    wrapper = tf.TimmWrapperModel(tf.TimmWrapperConfig(architecture="test_resnet")).eval()
    wrapper.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--crop, --mean and --std"):
        find_encoder(EncoderRecipe(model=str(tmp_path)))
    recipe = EncoderRecipe(model=str(tmp_path), crop=32, mean=(0.5,) * 3, std=(0.2,) * 3)
    assert_timms_features(find_encoder(recipe), wrapper.timm_model)


def test_a_timm_checkpoint_deeper_than_its_config_is_refused(tmp_path):
    timm_folder(tmp_path, "test_vit", depth=2)
    edit_json(tmp_path / "config.json", model_args={"depth": 1})
    with pytest.raises(InputError, match=r"that its config does not, such as blocks\.1"):
        find_encoder(EncoderRecipe(model=str(tmp_path))).load()


def test_layers_that_transformers_passes_over_get_one_warning_and_a_head_none(heard, tmp_path):
    saved(vit_classifier, tmp_path / "vit")
    adapter = copied("adapter", tmp_path)
    edit_json(adapter / "models/image_encoder/config.json", num_hidden_layers=2)
    models = pocket_with(adapter=adapter, encoder=tmp_path / "vit")
    for part in (models.encoder, *[models.generator.conditioner.image_encoder] * 2):
        part.load()
    (warning,) = heard.warnings
    assert "unused, such as vision_model.encoder.layers.2" in warning


@pytest.mark.parametrize("form", ["safetensors", "bin", "shards", "hub"])
def test_a_fine_tuned_unet_beside_an_older_fp16_file_is_the_one_loaded(
    heard, tmp_path, monkeypatch, form
):
    folder = copied("generator", tmp_path)
    unet = UNet2DConditionModel.from_pretrained(folder / "unet", variant="fp16")
    unet.conv_out.bias.data += 0.01
    size = "2MB" if form == "shards" else "1GB"
    unet.save_pretrained(tmp_path / "new", safe_serialization=form != "bin", max_shard_size=size)
    for file in (tmp_path / "new").glob("diffusion*"):
        file.rename(folder / "unet" / file.name)
    serve_as_hub(monkeypatch, tuned=folder)
    spec = "owner/tuned" if form == "hub" else str(folder)
    found = GeneratorCheckpoint(spec).find().unet
    assert_same_weights(found.load(), UNet2DConditionModel.from_pretrained(folder / "unet"))
    assert "diffusion_pytorch_model.fp16.safetensors holds other weights" in heard.warnings[0]
    assert "diffusion_pytorch_model." in heard.notes[0]
    assert "fp16" not in heard.notes[0]
    assert found.digest != find_diffusion(str(POCKET / "generator")).unet.digest


def test_an_fp16_file_of_the_same_weights_keeps_its_digest(heard, tmp_path):
    folder = copied("generator", tmp_path)
    for name in (UNET, TEXT):
        finer = {k: v.float() * (1 + 1e-5) for k, v in load_file(folder / name).items()}
        finer[f"text_model.{min(finer)}"] = finer.pop(min(finer))
        save_file(finer, folder / name.replace(".fp16", ""))
    found = GeneratorCheckpoint(str(folder)).find()
    files = [folder / "unet/config.json", folder / UNET]
    assert found.unet.digest == key_of([file_digest(file) for file in files])
    assert (heard.warnings, UNET in heard.notes[0]) == ([], True)


def test_the_published_generator_downloads_only_its_fp16_files(tmp_path, monkeypatch):
    folder, name = copied("generator", tmp_path), "stable-diffusion-v1-5/stable-diffusion-v1-5"
    (folder / PLAIN_UNET).write_text("never read")
    fetched = serve_as_hub(monkeypatch, **{name: folder})
    find_diffusion(name)
    assert {file for file in fetched if "safetensors" in file} == {UNET, VAE, TEXT}
