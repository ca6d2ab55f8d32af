"""Small models in the forms in which they are published, and a hub that records its downloads."""

import json
import re
import shutil

import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from onesdaug.bundle.recipe import load_recipe
from onesdaug.models.lookup import find_models
from tests.support.pictures import POCKET

UNET = "unet/diffusion_pytorch_model.fp16.safetensors"
VAE = "vae/diffusion_pytorch_model.fp16.safetensors"
TEXT = "text_encoder/model.fp16.safetensors"
SCHEDULER = "scheduler/scheduler_config.json"
ADAPTER = POCKET / "adapter/models/ip-adapter_sd15.safetensors"


def serve_as_hub(monkeypatch, **folders):
    """Serve each folder as `owner/NAME`. Returns the list of the files that were downloaded."""
    fetched = []

    def download(repository, name, revision):
        folder = folders.get(repository.removeprefix("owner/"))
        if folder is None or not (folder / name).is_file():
            raise LocalEntryNotFoundError(name)
        fetched.append(name)
        return str(folder / name)

    monkeypatch.setattr("onesdaug.models.sources.hf_hub_download", download)
    return fetched


def pocket_with(**models):
    changes = {
        role: given if isinstance(given, dict) else {"model": str(given)}
        for role, given in models.items()
    }
    return find_models(load_recipe("pocket").replace(**changes))


def copied(part, tmp_path):
    return shutil.copytree(POCKET / part, tmp_path / part)


def edit_json(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(path, change, to=None):
    state = {name: value.clone() for name, value in change(load_file(path)).items()}
    save_file(state, to or path, {"format": "pt"})


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def _renamed(name, renames):
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def original_names(unet, vae, text, *, layers=1, levels=3):
    """One state dict with the names of the original Stable Diffusion code."""

    def place(side, block, index):
        return f"{side}_blocks.{int(block) * (layers + 1) + int(index) + (side == 'input')}"

    def upsampler(found):
        attends = any(name.startswith(f"up_blocks.{found[1]}.attentions") for name in unet)
        return f"{place('output', found[1], layers)}.{1 + attends}"

    in_unet = {
        r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
        r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
        "conv1": "in_layers.2",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
        r"down_blocks.(\d).resnets.(\d)": lambda m: f"{place('input', m[1], m[2])}.0",
        r"down_blocks.(\d).attentions.(\d)": lambda m: f"{place('input', m[1], m[2])}.1",
        r"down_blocks.(\d).downsamplers.0.conv": lambda m: f"{place('input', m[1], layers)}.0.op",
        r"up_blocks.(\d).resnets.(\d)": lambda m: f"{place('output', m[1], m[2])}.0",
        r"up_blocks.(\d).attentions.(\d)": lambda m: f"{place('output', m[1], m[2])}.1",
        r"up_blocks.(\d).upsamplers.0": upsampler,
        r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        "mid_block.attentions.0": "middle_block.1",
    }
    in_vae = {
        r"down_blocks.(\d)": r"down.\1",
        r"up_blocks.(\d)": lambda m: f"up.{levels - 1 - int(m[1])}",
        r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        "mid_block.attentions.0": "mid.attn_1",
        "resnets": "block",
        r"samplers\.0": "sample",
        "conv_shortcut": "nin_shortcut",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        "to_out.0": "proj_out",
        "to_([qkv])": r"\1",
    }
    state = {f"model.diffusion_model.{_renamed(k, in_unet)}": v for k, v in unet.items()}
    for name, value in vae.items():
        as_convolution = value[..., None, None] if value.ndim == 2 else value
        state[f"first_stage_model.{_renamed(name, in_vae)}"] = as_convolution
    prefix = "cond_stage_model.transformer.text_model."
    state |= {prefix + name.removeprefix("text_model."): value for name, value in text.items()}
    return state | {f"{prefix}embeddings.position_ids": torch.arange(16)[None]}


def pocket_as_one_state():
    return original_names(*(load_file(POCKET / "generator" / name) for name in (UNET, VAE, TEXT)))
