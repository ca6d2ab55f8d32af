"""The shapes of the generator's networks, for building them without a checkpoint."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DDIMScheduler, UNet2DConditionModel
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
)

from onesdaug.models.diffusion.adapter import IMAGE_TOKENS, IpAdapter, cross_attention_layers
from onesdaug.models.weights import seeded


@dataclass(frozen=True)
class Architecture:
    """Constructor arguments for each network. Each method gives the same weights every time."""

    unet_config: dict[str, Any]
    vae_config: dict[str, Any]
    text_config: dict[str, Any]
    vision_config: dict[str, Any]
    upscaler_config: dict[str, Any]

    @seeded(1)
    def unet(self) -> UNet2DConditionModel:
        """Build the denoising UNet, with random weights."""
        return UNet2DConditionModel(**self.unet_config)

    @seeded(2)
    def vae(self) -> AutoencoderKL:
        """Build the VAE, with random weights."""
        levels = len(self.vae_config["block_out_channels"])
        return AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * levels,
            up_block_types=("UpDecoderBlock2D",) * levels,
            **self.vae_config,
        )

    @seeded(3)
    def text(self) -> tuple[CLIPTokenizer, CLIPTextModel]:
        """Build a tokenizer that spells words byte by byte, and a random text encoder."""
        letters = sorted(ByteLevel.alphabet())
        words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = CLIPTokenizer(
            vocab={word: index for index, word in enumerate(words)},
            merges=[],
            model_max_length=self.text_config["max_position_embeddings"],
        )
        special = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
        return tokenizer, CLIPTextModel(CLIPTextConfig(**self.text_config | special))

    @seeded(4)
    def image_encoder(self) -> CLIPVisionModelWithProjection:
        """Build the CLIP image encoder that feeds the IP-Adapter, with random weights."""
        return CLIPVisionModelWithProjection(CLIPVisionConfig(**self.vision_config))

    @seeded(5)
    def adapter(self) -> IpAdapter:
        """Build a plain IP-Adapter that fits the UNet, with random weights."""
        with torch.device("meta"):
            layers = cross_attention_layers(UNet2DConditionModel(**self.unet_config))
        context = self.unet_config["cross_attention_dim"]
        linear = nn.Linear(self.vision_config["projection_dim"], IMAGE_TOKENS * context)
        projection = nn.ModuleDict({"proj": linear, "norm": nn.LayerNorm(context)})
        return IpAdapter(projection.state_dict(), [layer.inner_dim for layer in layers])

    @seeded(6)
    def upscaler(self) -> nn.Module:
        """Build the ESRGAN upscaler, with random weights."""
        network = ESRGAN(**self.upscaler_config)
        # Centred on grey: around zero the clamp would leave a black picture, equal for any input.
        nn.init.constant_(network.model[-1].bias, 0.5)
        return network

    @staticmethod
    def scheduler() -> DDIMScheduler:
        """Build a DDIM scheduler with Stable Diffusion 1.5's noise schedule."""
        return DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
        )


@seeded(7)
def tiny_vae() -> AutoencoderTiny:
    """Build the tiny VAE (TAESD), with random weights."""
    vae = AutoencoderTiny()
    nn.init.constant_(vae.decoder.layers[-1].bias, 0.5)  # Centred on grey, as the upscaler is.
    return vae.eval()


@seeded(8)
def compact_upscaler() -> nn.Module:
    """Build the compact upscaler (Real-ESRGAN general-x4v3), with random weights."""
    return Compact(num_conv=32)


def real_esrgan_state(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return the weights of spandrel's x4 RRDB network under Real-ESRGAN's names."""
    renames = {
        r"^model\.1\.sub\.(\d+)\.RDB(\d)\.conv(\d)\.0\.": r"body.\1.rdb\2.conv\3.",
        r"^model\.1\.sub\.\d+\.": "conv_body.",
        r"^model\.0\.": "conv_first.",
        r"^model\.3\.": "conv_up1.",
        r"^model\.6\.": "conv_up2.",
        r"^model\.8\.": "conv_hr.",
        r"^model\.10\.": "conv_last.",
    }
    state = {}
    for key, value in network.state_dict().items():
        for pattern, name in renames.items():
            key = re.sub(pattern, name, key)
        state[key] = value
    return state


FULL_SIZE = Architecture(
    unet_config={
        "sample_size": 64,
        "block_out_channels": (320, 640, 1280, 1280),
        "layers_per_block": 2,
        "cross_attention_dim": 768,
        "attention_head_dim": 8,
    },
    vae_config={
        "sample_size": 512,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
    },
    text_config={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 77,
        "vocab_size": 49408,
    },
    vision_config={
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 14,
        "projection_dim": 1024,
        "hidden_act": "gelu",
    },
    upscaler_config={"num_filters": 64, "num_blocks": 23},
)
"""Stable Diffusion 1.5, CLIP ViT-H/14 and Real-ESRGAN x4plus."""

POCKET = Architecture(
    unet_config={
        "sample_size": 8,
        "block_out_channels": (48, 64),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "cross_attention_dim": 32,
        "attention_head_dim": 2,
        "norm_num_groups": 8,
    },
    vae_config={
        "sample_size": 32,
        "block_out_channels": (16, 16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    },
    text_config={
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 16,
        "vocab_size": 514,
    },
    vision_config={
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "image_size": 28,
        "patch_size": 7,
        "projection_dim": 16,
        "hidden_act": "gelu",
    },
    upscaler_config={"num_filters": 16, "num_blocks": 1},
)
"""The same families at 32 pixels, small enough to ship."""
