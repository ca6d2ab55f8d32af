"""The pocket model with every lever that needs an export, in the files that users would bring."""

import json
import shutil

import torch
from diffusers import AutoencoderTiny, UNet2DConditionModel
from safetensors.torch import load_file, save_file

from onesdaug.models.diffusion.architectures import POCKET as SIZES
from tests.support.pictures import POCKET

ADAPTER = "models/ip-adapter_sd15.safetensors"


def lora_weights(unet, rank=2):
    """In kohya's names, on the kinds of layer that LCM-LoRA changes."""
    state, kinds = {}, ("to_q", "to_k", "to_v", "proj_in", "conv1", "time_emb_proj", "conv")
    for name, layer in unet.named_modules():
        if name.rpartition(".")[2] in kinds:
            key, shape = f"lora_unet_{name.replace('.', '_')}", layer.weight.shape
            state[f"{key}.lora_down.weight"] = (
                torch.randn(rank, *shape[1:]) / shape[1:].numel() ** 0.5
            )
            state[f"{key}.lora_up.weight"] = torch.randn(shape[0], rank, *[1] * len(shape[2:])) / 4
            state[f"{key}.alpha"] = torch.tensor(1.0)
    return state


def write_levers(folder):
    """A UNet with its middle block pruned, a tiny VAE and a LoRA. Returns their recipe."""
    torch.manual_seed(0)
    unet = shutil.copytree(POCKET / "generator", folder / "generator") / "unet"
    config = json.loads((unet / "config.json").read_bytes()) | {"mid_block_type": None}
    (unet / "config.json").write_text(json.dumps(config))
    weights = unet / "diffusion_pytorch_model.fp16.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "mid_block" not in k}, weights)
    # For diffusers, which takes no adapter with layers to spare.
    adapter = shutil.copytree(POCKET / "adapter", folder / "adapter") / ADAPTER
    save_file({k: v for k, v in load_file(adapter).items() if "adapter.7." not in k}, adapter)

    pruned = UNet2DConditionModel(**SIZES.unet_config, mid_block_type=None)
    save_file(lora_weights(pruned), folder / "lora.safetensors")
    widths = {f"{side}_block_out_channels": (8, 8, 8) for side in ("encoder", "decoder")}
    vae = AutoencoderTiny(**widths, num_encoder_blocks=(1, 1, 1), num_decoder_blocks=(1, 1, 1))
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    vae.save_pretrained(folder / "vae")
    (folder / "levers.toml").write_text(
        'extends = "pocket"\n[generator]\nmodel = "./generator"\nfeature_reuse = true\n'
        '[vae]\nmodel = "./vae"\n[lora]\nmodel = "./lora.safetensors"\nscale = 0.7\n'
        '[upscaler]\nmodel = "none"\n'
    )
    return folder / "levers.toml"
