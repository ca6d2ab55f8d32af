"""A Stable Diffusion checkpoint or an IP-Adapter that is one file."""

import functools
import http.server
import shutil
import sys
import threading
from types import ModuleType

import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline
from safetensors.torch import save_file

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError
from onesdaug.export.from_torch.writers import compute_tables
from onesdaug.models.diffusion.architectures import FULL_SIZE
from onesdaug.models.diffusion.lookup import GeneratorCheckpoint, find_image_encoder
from tests.models.published import (
    ADAPTER,
    assert_same_weights,
    copied,
    edit_weights,
    pocket_as_one_state,
    pocket_with,
    serve_as_hub,
)
from tests.support.commands import run
from tests.support.pictures import POCKET

FIRST = "model.diffusion_model.input_blocks.0.0.weight"
KEYS = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight"


@pytest.fixture
def single(tmp_path):
    save_file(pocket_as_one_state(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_single_file_checkpoint_gives_the_networks_of_diffusers(single):
    ours = pocket_with(generator=single).generator.diffusion
    theirs = StableDiffusionImg2ImgPipeline.from_single_file(
        str(single), config=str(POCKET / "generator"), local_files_only=True
    ).to(torch.float32)
    assert_same_weights(ours.unet.load(), theirs.unet)
    assert_same_weights(ours.vae.load(), theirs.vae)
    assert_same_weights(ours.text.load()[1], theirs.text_encoder)


def test_a_lightning_ckpt_and_a_single_file_adapter_give_the_tables_of_their_folders(
    tmp_path, monkeypatch
):
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", name):
            patch.setitem(sys.modules, module, ModuleType(module))
        sys.modules[name].ModelCheckpoint = callback
        saved = {"state_dict": pocket_as_one_state(), "callbacks": {callback: {}}}
        torch.save(saved, tmp_path / "model.ckpt")
    files = pocket_with(generator=tmp_path / "model.ckpt", adapter=shutil.copy(ADAPTER, tmp_path))
    folders, recipe = pocket_with(), load_recipe("pocket").replace(generator={"prompt": "a coat"})
    torch.testing.assert_close(
        *(compute_tables(m.generator, recipe.generator, torch.float32) for m in (files, folders))
    )
    assert files.digests()["image_encoder"] == folders.digests()["image_encoder"]


def test_the_command_line_passes_on_the_configs_and_the_image_encoder(single, tmp_path):
    adapter = shutil.copy(ADAPTER, tmp_path)
    given = ("export", "--target", "cpu", "--generator", single, "--adapter", adapter)
    given += ("--encoder", POCKET / "encoder", "--bundle", tmp_path / "bundle")
    run(*given).failed(2, "does not have the sizes", "--generator-config")
    given += ("--generator-config", POCKET / "generator", "--image-encoder", tmp_path)
    run(*given).failed(2, f"The image-encoder {tmp_path} has no config.json")


def test_a_recipe_without_a_single_file_stores_no_config_field(single):
    pocket = load_recipe("pocket")
    assert "config" not in pocket.model_dump()["generator"]
    changed = pocket.replace(generator={"model": str(single)})
    assert changed.model_dump()["generator"]["config"] == pocket.generator.model
    assert changed.replace(generator={"model": "none"}).generator.config is None


def test_a_single_file_adapter_takes_the_image_encoder_beside_it_or_the_published_one(
    tmp_path, monkeypatch
):
    beside = copied("adapter", tmp_path) / "models"
    edit_weights(beside / "image_encoder/model.safetensors", lambda s: {k: -s[k] for k in s})
    serve_as_hub(monkeypatch, **{"h94/IP-Adapter": POCKET / "adapter"})

    def digest(adapter):
        recipe = load_recipe("paper").replace(adapter={"model": str(adapter)})
        return find_image_encoder(recipe.adapter).digest

    assert digest(shutil.copy(ADAPTER, tmp_path)) == digest(POCKET / "adapter")
    assert digest(beside / ADAPTER.name) == digest(beside.parent) != digest(POCKET / "adapter")


def test_a_checkpoint_of_the_published_sizes_needs_no_download(tmp_path):
    save_file({FIRST: torch.ones(320, 4, 3, 3)}, tmp_path / "model.safetensors")
    checkpoint = GeneratorCheckpoint(str(tmp_path / "model.safetensors"))
    assert checkpoint.configs.unet == FULL_SIZE.unet_config
    found = checkpoint.find(prompted=False)
    assert found.scheduler.load().alphas_cumprod[500] == pytest.approx(0.276, abs=1e-3)
    with pytest.raises(InputError, match="lacks 196 weights"):
        found.text.load()


def test_a_single_file_that_lacks_a_weight_is_refused(single):
    edit_weights(single, lambda s: {k: v for k, v in s.items() if k != KEYS and "stage_m" not in k})
    diffusion = pocket_with(generator=single).generator.diffusion
    for part in (diffusion.unet, diffusion.vae, diffusion.text):
        with pytest.raises(InputError, match=r"model\.safetensors lacks"):
            part.load()


@pytest.mark.parametrize(
    ("shapes", "name"),
    [
        ({KEYS: (8, 1024)}, "it is Stable Diffusion 2"),
        ({"conditioner.embedders.1.model.ln_final.bias": (8,)}, "it is SDXL"),
        ({"model.diffusion_model.joint_blocks.0.x_block.mlp.fc1.bias": (8,)}, "Diffusion 3"),
        ({"double_blocks.0.img_attn.qkv.bias": (8,)}, "it is Flux"),
        ({FIRST: (320, 9, 3, 3)}, "inpainting"),
        ({FIRST: (320, 4, 3, 3), "v_pred": (0,)}, "v-prediction"),
        ({"lora_unet_conv_in.lora_down.weight": (4, 4)}, "Give it to --lora"),
        ({"conv_in.weight": (320, 4, 3, 3)}, "not a whole Stable Diffusion checkpoint"),
    ],
)
def test_a_single_file_of_another_family_is_refused_by_name(tmp_path, shapes, name):
    save_file({k: torch.ones(shape) for k, shape in shapes.items()}, tmp_path / "x.safetensors")
    with pytest.raises(InputError, match=name):
        GeneratorCheckpoint(str(tmp_path / "x.safetensors"))


def test_v_prediction_in_the_yaml_beside_a_single_file_is_refused(single):
    single.with_suffix(".yaml").write_text('model:\n  params:\n    parameterization: "v"\n')
    with pytest.raises(InputError, match="v-prediction"):
        pocket_with(generator=single)


def test_a_folder_of_single_files_names_them(single):
    with pytest.raises(InputError, match=r"one checkpoint in it: model\.safetensors"):
        pocket_with(generator=single.parent)


def test_a_url_of_another_family_is_refused_from_its_header(single, tmp_path, monkeypatch):
    save_file({KEYS: torch.ones(8, 2048)}, tmp_path / "other.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache" / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(InputError, match="it is SDXL"):
                pocket_with(generator=f"http://127.0.0.1:{server.server_port}/other.safetensors")
            assert not (tmp_path / "cache").exists()
            fetched = pocket_with(generator=f"http://127.0.0.1:{server.server_port}/{single.name}")
        finally:
            server.shutdown()
    assert fetched.digests() == pocket_with(generator=single).digests()
