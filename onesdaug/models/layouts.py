"""Writing networks in the file layouts of the published checkpoints, in half precision."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, StableDiffusionImg2ImgPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import CLIPImageProcessor, CLIPVisionModelWithProjection

from onesdaug.models.adapter import IpAdapter
from onesdaug.models.architectures import Architecture, real_esrgan_state


def _save_half(state: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: (v.half() if v.is_floating_point() else v).contiguous() for k, v in state.items()}, path
    )


def _clip_processor(size: int) -> CLIPImageProcessor:
    return CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size)


def write_generator(
    folder: Path, architecture: Architecture, unet: UNet2DConditionModel, vae: AutoencoderKL
) -> None:
    """Write a diffusers pipeline folder of `fp16` files. Casts `unet` and `vae` in place."""
    tokenizer, text_encoder = architecture.text()
    StableDiffusionImg2ImgPipeline(
        vae=vae.half(),
        text_encoder=text_encoder.half(),
        tokenizer=tokenizer,
        unet=unet.half(),
        scheduler=architecture.scheduler(),
        feature_extractor=_clip_processor(architecture.vision_config["image_size"]),
        safety_checker=None,
        requires_safety_checker=False,
    ).save_pretrained(folder, variant="fp16")


def write_adapter(
    folder: Path, adapter: IpAdapter, image_encoder: CLIPVisionModelWithProjection
) -> None:
    """Write an adapter in the layout of h94/IP-Adapter. Casts `image_encoder` to FP16 in place."""
    _save_half(adapter.state_dict(), folder / "models" / "ip-adapter_sd15.safetensors")
    encoder_folder = folder / "models" / "image_encoder"
    image_encoder.half().save_pretrained(encoder_folder)
    _clip_processor(image_encoder.config.image_size).save_pretrained(encoder_folder)


def write_upscaler(folder: Path, network: nn.Module) -> None:
    """Write an RRDB network as `RealESRGAN_x4plus.safetensors`, with Real-ESRGAN's names."""
    _save_half(real_esrgan_state(network), folder / "RealESRGAN_x4plus.safetensors")


def write_timm_encoder(folder: Path, network: nn.Module, config: dict[str, Any]) -> None:
    """Write an encoder in the layout of a timm hub repository."""
    _save_half(network.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
