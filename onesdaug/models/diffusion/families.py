"""Naming the family of a model that is not for Stable Diffusion 1.5, without reading weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from onesdaug.errors import InputError

SD2, SDXL, SD3, FLUX = "Stable Diffusion 2", "SDXL", "Stable Diffusion 3", "Flux"
V_PREDICTION = "a v-prediction model (v_prediction), as Stable Diffusion 2.1 is"
BY_CONTEXT = {768: "Stable Diffusion 1.5", 1024: SD2, 1280: SDXL, 2048: SDXL}
"""Each family by the width of the text embeddings that its UNet attends to."""
_BY_CLASS = {
    "StableDiffusionXL": SDXL,
    "StableDiffusion3": SD3,
    "SD3": SD3,
    "Flux": FLUX,
}
_BY_WEIGHT_NAME = {
    r"(double|single)_blocks[._]|single_transformer_blocks[._]": FLUX,
    r"joint_blocks[._]|attn[._]add_[qkv]_proj|^transformer\.transformer_blocks\.": SD3,
    r"^conditioner\.embedders\.|label_emb[._]0[._]0|add_embedding|^lora_te[12]_|^text_encoder_2\."
    r"|^lora_unet_(input|output)_blocks_\d+_1_transformer_blocks_1": SDXL,
    r"^cond_stage_model\.model\.": SD2,
}
_BY_CHANNELS = {
    5: "a depth-to-image model",
    7: "an upscaling model",
    8: "an InstructPix2Pix model",
    9: "an inpainting model",
}
_TINY_VAES = {"taesdxl": SDXL, "taesd3": SD3, "taef1": FLUX, "taef2": FLUX}
_SDXL_SCALING = 0.13025
# Inputs or arithmetic that the denoise graph does not have.
_OTHER_OPTIONS = (
    "addition_embed_type", "center_input_sample", "class_embed_type", "dual_cross_attention",
    "encoder_hid_dim_type", "num_class_embeds", "only_cross_attention", "time_cond_proj_dim",
    "time_embedding_act_fn",
)  # fmt: skip


def other_family(spec: str, what: str) -> InputError:
    """Return the error for a generator that is `what`, such as "SDXL"."""
    return InputError(
        f"The generator {spec} is not of the Stable Diffusion 1.5 family: it is {what}. Give a "
        "--generator of that family, or leave the option out."
    )


def family_of_class(name: object) -> str | None:
    """Name the family of a diffusers pipeline or model class, if it is a well-known other one."""
    return next((what for start, what in _BY_CLASS.items() if str(name).startswith(start)), None)


def family_of_weights(names: Iterable[str]) -> str | None:
    """Name the other family that the weights of a checkpoint or a LoRA belong to, if any."""
    text = "\n".join(names)
    return next(
        (what for mark, what in _BY_WEIGHT_NAME.items() if re.search(mark, text, re.M)), None
    )


def family_of_unet(unet: Mapping[str, Any], vae: Mapping[str, Any]) -> str | None:
    """Describe a UNet that the denoise graph cannot run, from its config and its VAE's."""
    channels = unet.get("in_channels", 4)
    if unet.get("addition_embed_type") == "text_time":
        return SDXL
    if channels != vae.get("latent_channels", 4):
        return f"{_BY_CHANNELS.get(channels, 'a model')} whose UNet has {channels} in_channels"
    if options := [name for name in _OTHER_OPTIONS if unet.get(name)]:
        what = "a latent consistency model" if unet.get("time_cond_proj_dim") else "a model"
        return f"{what} whose UNet sets {', '.join(options)}"
    return None


def family_of_shapes(shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Describe a single-file checkpoint of another family, from the shapes of its weights."""
    if family := family_of_weights(shapes):
        return family
    for name, shape in shapes.items():
        if name.startswith("model.diffusion_model.") and len(shape) > 1:
            if name.endswith(".input_blocks.0.0.weight") and shape[1] in _BY_CHANNELS:
                return _BY_CHANNELS[shape[1]]
            if name.endswith("attn2.to_k.weight") and BY_CONTEXT.get(shape[1]) in (SD2, SDXL):
                return BY_CONTEXT[shape[1]]
    return V_PREDICTION if "v_pred" in shapes else None


def family_of_vae(spec: str, config: Mapping[str, Any]) -> str | None:
    """Name the other family that a VAE's name or config shows that it was made for, if any.

    TAESDXL has TAESD's config and shapes, so before its download only its name tells them apart.
    """
    for path in (PurePath(spec), PurePath(str(config.get("_name_or_path", "")))):
        names = [path.name, *(part for part in path.parts if part.startswith("models--"))]
        words = re.sub(r"[-_ ]", "", "/".join(names).lower())
        if family := next((what for name, what in _TINY_VAES.items() if name in words), None):
            return family
    if config.get("latent_channels") == 16:
        return f"{SD3} or {FLUX}"
    return SDXL if config.get("scaling_factor") == _SDXL_SCALING else None
