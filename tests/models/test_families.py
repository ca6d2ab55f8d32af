"""What a generator's configs say: its noise levels, and whether it can be exported at all."""

import json
from types import SimpleNamespace

import diffusers
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.files import file_digest, key_of
from onesdaug.models.diffusion.configs import find_scheduler
from onesdaug.models.lookup import find_models
from onesdaug.models.sources import ModelSource
from tests.models.published import ADAPTER, SCHEDULER, copied, edit_json, pocket_with, serve_as_hub
from tests.support.commands import run
from tests.support.pictures import POCKET

SCHEDULERS = [
    f"{name}Scheduler"
    for name in "DDIM DDPM PNDM LCM TCD HeunDiscrete KDPM2Discrete KDPM2AncestralDiscrete "
    "LMSDiscrete EulerDiscrete EulerAncestralDiscrete DPMSolverMultistep UniPCMultistep".split()
]
SD2 = {"cross_attention_dim": 1024, "use_linear_projection": True}


def scheduler_in(folder, pipeline=None, **config):
    edit_json(folder / SCHEDULER, **config)
    return find_scheduler(ModelSource(str(folder), "generator"), pipeline or {})


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        *((name, {}) for name in SCHEDULERS),
        ("LCMScheduler", {"beta_end": 0.02}),
        ("DDPMScheduler", {"beta_schedule": "sigmoid"}),
    ],
)
def test_a_scheduler_config_with_no_betas_has_the_defaults_of_its_class(tmp_path, name, stated):
    ours = scheduler_in(tmp_path, _class_name=name, **stated).load()
    theirs = getattr(diffusers, name).from_pretrained(tmp_path / "scheduler")
    assert torch.equal(ours.alphas_cumprod, theirs.alphas_cumprod)
    assert ours.final_alpha_cumprod == getattr(theirs, "final_alpha_cumprod", 1)


def test_only_a_scheduler_whose_defaults_matter_gets_a_new_digest(tmp_path):
    found = scheduler_in(tmp_path, {"scheduler": ["diffusers", "LCMScheduler"]})
    assert found.load().alphas_cumprod[500] == pytest.approx(0.276, abs=1e-3)
    assert found.digest != key_of([file_digest(tmp_path / SCHEDULER)])
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    found = scheduler_in(tmp_path, _class_name="LCMScheduler", **betas)
    assert found.digest == key_of([file_digest(tmp_path / SCHEDULER)])


def test_the_betas_of_an_unknown_scheduler_are_not_guessed(tmp_path):
    with pytest.raises(InputError, match=r"no beta_end, beta_schedule .* OwnScheduler are unknown"):
        scheduler_in(tmp_path, _class_name="OwnScheduler", beta_start=0.001)


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Checks that a recipe of models on the hub is refused with only their configs downloaded."""
    folders = {part: POCKET / part for part in ("adapter", "upscaler", "encoder")}
    folders |= {"generator": copied("generator", tmp_path), "other": tmp_path / "other"}
    fetched = serve_as_hub(monkeypatch, **folders, **{"h94/IP-Adapter": POCKET / "adapter"})

    def check(message, **changes):
        served = {part: {"model": f"owner/{part}"} for part in ("generator", "upscaler", "encoder")}
        with pytest.raises(InputError, match=message):
            find_models(load_recipe("paper").replace(**served | changes))
        assert [name for name in fetched if not name.endswith(".json")] == []

    return check


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("unet/config.json", SD2, "Stable Diffusion 2"),
        (SCHEDULER, {"prediction_type": "v_prediction"}, "v-prediction .* Stable Diffusion 2.1"),
        (SCHEDULER, {"_class_name": "EDMEulerScheduler"}, "EDMEulerScheduler"),
        ("unet/config.json", {"addition_embed_type": "text_time"}, "SDXL"),
        ("model_index.json", {"_class_name": "StableDiffusionXLPipeline"}, "SDXL"),
        ("unet/config.json", {"in_channels": 9}, "inpainting"),
        ("unet/config.json", {"in_channels": 8}, "InstructPix2Pix"),
        ("unet/config.json", {"time_cond_proj_dim": 256}, "latent consistency"),
    ],
)
def test_other_generators_are_refused_by_name_before_any_weights_download(
    tmp_path, refused, file, change, name
):
    edit_json(tmp_path / "generator" / file, **change)
    refused(name)


@pytest.mark.parametrize(
    ("file", "kind", "name"),
    [
        ("model_index.json", "StableDiffusion3Pipeline", "Stable Diffusion 3"),
        ("transformer/config.json", "FluxTransformer2DModel", "it is Flux"),
        ("model_index.json", "PixArtAlphaPipeline", "PixArtAlphaPipeline, with no UNet"),
    ],
)
def test_generators_with_no_unet_are_refused_by_name(tmp_path, refused, file, kind, name):
    edit_json(tmp_path / "other" / file, _class_name=kind)
    refused(name, generator={"model": "owner/other"})


@pytest.mark.parametrize(
    ("spec", "change", "name"),
    [
        ("madebyollin/taesdxl", {}, "SDXL"),
        ("madebyollin/taesd3", {}, "Stable Diffusion 3"),
        ("madebyollin/taef1", {}, "Flux"),
        ("owner/other", {"_name_or_path": "madebyollin/taesdxl"}, "SDXL"),
        ("owner/other", {"latent_channels": 16}, "Stable Diffusion 3 or Flux"),
    ],
)
def test_tiny_vaes_of_other_families_are_refused_by_name(tmp_path, refused, spec, change, name):
    fitting = {"encoder_block_out_channels": [8, 8, 8], "latent_channels": 4}
    edit_json(tmp_path / "other/config.json", **fitting | change)
    refused(f"made for {name}", vae={"model": spec})


def test_an_sdxl_adapter_or_a_vit_mae_is_refused_before_any_weights_download(tmp_path, refused):
    refused("made for SDXL", adapter={"weights": "sdxl_models/ip-adapter_sdxl.safetensors"})
    edit_json(tmp_path / "other/config.json", model_type="vit_mae")
    (tmp_path / "other/model.safetensors").touch()
    refused("ViT-MAE, which hides patches at random", encoder={"model": "owner/other"})


def adapter_of_context(context, path):
    state = {
        name: torch.ones(len(value), context) if "_ip" in name else value
        for name, value in load_file(ADAPTER).items()
    }
    shapes = {"proj.weight": (4 * context, 16), "proj.bias": 4 * context}
    shapes |= {"norm.weight": context, "norm.bias": context}
    save_file(state | {f"image_proj.{k}": torch.ones(shape) for k, shape in shapes.items()}, path)
    return path


@pytest.mark.parametrize(("context", "name"), [(2048, "SDXL"), (4096, "Flux")])
def test_an_adapter_file_of_another_family_is_refused_by_name(tmp_path, context, name):
    with pytest.raises(InputError, match=f"made for .*{name}"):
        pocket_with(adapter=adapter_of_context(context, tmp_path / "own.safetensors"))


def test_a_noise_predicting_stable_diffusion_2_passes_only_with_its_own_adapter(tmp_path):
    edit_json((folder := copied("generator", tmp_path)) / "unet/config.json", **SD2)
    with pytest.raises(InputError, match="it is Stable Diffusion 2"):
        pocket_with(generator=folder)
    models = pocket_with(
        generator=folder, adapter=adapter_of_context(1024, tmp_path / "own.safetensors")
    )
    assert models.generator.conditioner.adapter.load().context == 1024


@pytest.fixture
def hub_raises(monkeypatch):
    def install(kind):
        def download(*_, revision):
            raise kind("401", response=SimpleNamespace(headers={}, request=None))

        monkeypatch.setattr("onesdaug.models.sources.hf_hub_download", download)

    return install


@pytest.mark.parametrize("role", ["encoder", "generator", "adapter", "lora"])
def test_a_gated_model_asks_to_accept_its_terms_and_log_in(hub_raises, tmp_path, role):
    hub_raises(GatedRepoError)
    options = ("--recipe", "pocket", f"--{role}", "owner/name", "--bundle", tmp_path / "bundle")
    run("export", "--target", "cpu", *options).failed(1, "gated", "Accept the terms", "auth login")


def test_a_model_that_the_hub_lacks_is_not_blamed_on_the_network(hub_raises):
    hub_raises(RepositoryNotFoundError)
    with pytest.raises(OnesdaugError, match="no such model, or it is private"):
        pocket_with(encoder="owner/name")


def test_a_config_that_is_not_an_object_is_named(tmp_path):
    (copied("generator", tmp_path) / "unet/config.json").write_text(json.dumps([1]))
    with pytest.raises(InputError, match="Cannot load the generator"):
        pocket_with(generator=tmp_path / "generator")
