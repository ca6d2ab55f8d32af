"""Loading by the paper recipe's own ids, from files in the older forms that the hub holds."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError
from onesdaug.export.from_torch.writers import compute_tables
from onesdaug.models.diffusion import lookup
from onesdaug.models.diffusion.adapter import check_fits, load_adapter
from onesdaug.models.diffusion.architectures import FULL_SIZE
from onesdaug.models.diffusion.architectures import POCKET as POCKET_SIZE
from onesdaug.models.lookup import find_models
from onesdaug.models.sources import PINS
from tests.support.pictures import POCKET

ADAPTER = POCKET / "adapter" / "models" / "ip-adapter_sd15.safetensors"


def rewrite(path, rename):
    save_file(
        {rename(key): value for key, value in load_file(path).items()}, path, {"format": "pt"}
    )


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_old(folder):
    """Stable Diffusion 1.5 was saved by the diffusers and transformers of 2022."""
    scheduler = {
        "_class_name": "PNDMScheduler",
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "num_train_timesteps": 1000,
        "set_alpha_to_one": False,
        "skip_prk_steps": True,
        "steps_offset": 1,
        "trained_betas": None,
        "clip_sample": False,
    }
    (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    rewrite(
        folder / "vae" / "diffusion_pytorch_model.fp16.safetensors",
        lambda key: re.sub("|".join(old), lambda found: old[found[0]], key),
    )
    rewrite(
        folder / "text_encoder" / "model.fp16.safetensors",
        lambda key: "text_model." + key.removeprefix("text_model."),
    )
    modern = folder / "tokenizer" / "tokenizer.json"
    modern.with_name("vocab.json").write_text(
        json.dumps(json.loads(modern.read_bytes())["model"]["vocab"])
    )
    modern.with_name("merges.txt").write_text("#version: 0.2\n")
    modern.unlink()


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The pocket's files in the hub's cache, under the ids of the real models."""
    ids = {
        "generator": "stable-diffusion-v1-5/stable-diffusion-v1-5",
        "adapter": "h94/IP-Adapter",
        "upscaler": "Comfy-Org/Real-ESRGAN_repackaged",
        "encoder": "timm/vit_small_patch16_224.augreg_in1k",
    }
    for part, name in ids.items():
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(POCKET / part, repository / "snapshots" / PINS[name].version)
        if part == "generator":
            make_old(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_the_paper_recipe_loads_from_the_hub_cache(hub_cache):
    recipe = load_recipe("paper").replace(generator={"prompt": "a coat"})
    hub, local = find_models(recipe), find_models(load_recipe("pocket"))
    assert_same_weights(*(models.generator.diffusion.vae.load() for models in (hub, local)))
    assert_same_weights(*(models.generator.upscaler.load().model for models in (hub, local)))
    assert_same_weights(*(models.encoder.load().network for models in (hub, local)))
    torch.testing.assert_close(
        *(compute_tables(m.generator, recipe.generator, torch.float32) for m in (hub, local))
    )


def test_the_bin_form_of_the_adapter_loads(tmp_path):
    nested = {"image_proj": {}, "ip_adapter": {}}
    for key, value in load_file(ADAPTER).items():
        top, rest = key.split(".", 1)
        nested[top][rest] = value
    torch.save(nested, tmp_path / "adapter.bin")
    assert_same_weights(load_adapter(tmp_path / "adapter.bin"), load_adapter(ADAPTER))


def test_the_authors_pth_form_of_the_upscaler_loads(tmp_path):
    recipe = load_recipe("pocket")
    state = load_file(POCKET / "upscaler" / recipe.upscaler.weights)
    assert "body.0.rdb3.conv5.weight" in state
    torch.save({"params_ema": state}, tmp_path / "x4.pth")
    from_file = recipe.replace(upscaler={"model": str(tmp_path / "x4.pth")})
    assert_same_weights(
        *(lookup.find_upscaler(r.upscaler).load().model for r in (recipe, from_file))
    )


def test_the_full_size_architectures_have_the_published_shapes():
    with torch.device("meta"):
        networks = (
            FULL_SIZE.unet(),
            FULL_SIZE.vae(),
            FULL_SIZE.image_encoder(),
            FULL_SIZE.upscaler(),
        )
        adapter = FULL_SIZE.adapter()
    sizes = [sum(weights.numel() for weights in network.parameters()) for network in networks]
    assert sizes == [859_520_964, 83_653_863, 632_076_800, 16_697_987]
    assert adapter.widths == [320] * 2 + [640] * 2 + [1280] * 5 + [640] * 3 + [320] * 3 + [1280]
    assert adapter.state_dict()["ip_adapter.31.to_k_ip.weight"].shape == (1280, 768)
    with pytest.raises(InputError, match="made for another UNet"):
        check_fits(adapter, POCKET_SIZE.unet())


def test_random_weights_are_the_same_every_time():
    first = POCKET_SIZE.vae()
    torch.rand(1)
    assert_same_weights(first, POCKET_SIZE.vae())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("unet/config.json", {"addition_embed_type": "text_time"}, "1.5 family"),
        ("unet/config.json", {"in_channels": 9}, "in_channels"),
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, "v_prediction"),
    ],
)
def test_generators_of_other_families_are_refused(tmp_path, file, change, message):
    folder = shutil.copytree(POCKET / "generator", tmp_path / "model")
    edit(folder / file, **change)
    with pytest.raises(InputError, match=message):
        lookup.find_diffusion(str(folder)).scheduler.load()
