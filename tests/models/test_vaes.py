"""`--vae`, in every form in which a VAE is published."""

import re

import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

from onesdaug.errors import InputError
from onesdaug.models.diffusion.architectures import FULL_SIZE, tiny_vae
from tests.models.published import (
    VAE,
    assert_same_weights,
    edit_json,
    pocket_as_one_state,
    pocket_with,
    serve_as_hub,
)
from tests.support.commands import run
from tests.support.pictures import POCKET, garment, view

GENERATOR = POCKET / "generator"


def own():
    return AutoencoderKL.from_pretrained(GENERATOR / "vae", variant="fp16")


def write_file(form, folder):
    state, whole = load_file(GENERATOR / VAE), pocket_as_one_state()
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    prefix = "first_stage_model."
    original = {k.removeprefix(prefix): v for k, v in whole.items() if k.startswith(prefix)}
    if form == "ckpt":
        training = {"loss.logvar": torch.zeros(()), "model_ema.decay": torch.ones(())}
        torch.save({"state_dict": original | training}, folder / "vae.ckpt")
        return folder / "vae.ckpt"
    forms = {
        "diffusers": state,
        "2022": {re.sub("|".join(old), lambda m: old[m[0]], k): v for k, v in state.items()},
        "original": original,
        "whole": whole,
    }
    save_file(forms[form], folder / "vae.safetensors")
    return folder / "vae.safetensors"


@pytest.mark.parametrize("form", ["diffusers", "2022", "original", "ckpt", "whole"])
def test_a_single_file_gives_the_weights_that_diffusers_loads(tmp_path, form):
    found = pocket_with(vae=write_file(form, tmp_path)).generator.diffusion.vae.load()
    assert_same_weights(found, own())


@pytest.mark.parametrize("spec", [GENERATOR / "vae", GENERATOR, "owner/vae", "owner/pipeline"])
def test_so_does_a_folder_or_a_hub_id(spec, monkeypatch):
    serve_as_hub(monkeypatch, vae=GENERATOR / "vae", pipeline=GENERATOR)
    assert_same_weights(pocket_with(vae=spec).generator.diffusion.vae.load(), own())


def test_a_fine_tuned_vae_makes_the_views(cpu_bundle, copy_of, tmp_path):
    vae, bundle = own(), copy_of(cpu_bundle)
    vae.decoder.conv_out.bias.data += 10 / 127.5
    vae.save_pretrained(tmp_path / "brighter")
    options = ("--recipe", "pocket", "--vae", tmp_path / "brighter", "--bundle", bundle.folder)
    assert "denoise: up to date" in run("export", "--target", "cpu", *options).succeeded().err
    before, after = (
        view(one, garment(), noise=0).astype(int)
        for one in (cpu_bundle, bundle.open(bundle.folder))
    )
    unclipped = (before > 0) & (before < 245)
    assert (after - before)[unclipped].mean() == pytest.approx(10, abs=0.05)


def test_a_working_vae_with_other_latents_is_refused_under_any_name(tmp_path):
    """As TAESDXL is to TAESD: the same config, and pictures as good, from other channels."""
    vae, order = own(), [2, 3, 1, 0]
    for weights in vae.quant_conv.parameters():
        weights.data = weights.data[[*order, *(4 + n for n in order)]]
    vae.post_quant_conv.weight.data = vae.post_quant_conv.weight.data[:, order].contiguous()
    vae.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not from the generator's"):
        pocket_with(vae=tmp_path)


def test_a_vae_whose_config_shows_other_latents_is_refused(tmp_path):
    tiny_vae().save_pretrained(tmp_path / "tiny")
    edit_json(tmp_path / "deeper/config.json", **FULL_SIZE.vae_config)
    edit_json(tmp_path / "xl/config.json", scaling_factor=0.13025)
    for name, cause in (("tiny", "at 1/4"), ("deeper", "at 1/4"), ("xl", "made for SDXL")):
        with pytest.raises(InputError, match=cause):
            pocket_with(vae=tmp_path / name)
