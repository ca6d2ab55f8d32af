"""Merging a LoRA into a UNet's weights, so that it costs nothing at run time."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn

from onesdaug.errors import InputError
from onesdaug.models.checkpoints import load_tensors

# kohya's names, which LCM-LoRA has, then PEFT's, then those of older diffusers.
_KEY = re.compile(
    r"(?:lora_unet_|unet\.|base_model\.model\.)?(?P<layer>.+?)\."
    r"(?:(?P<down>lora_down|lora_A|lora\.down)\.weight|(?P<up>lora_up|lora_B|lora\.up)\.weight|alpha)"
)


@torch.no_grad()
def merge_lora(unet: nn.Module, path: Path, scale: float) -> None:
    """Add a LoRA file's update, times `scale`, to the UNet's weights in place.

    Every weight in the file must match a layer of the UNet.
    """
    layers = {
        name.replace(".", "_"): layer
        for name, layer in unet.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in load_tensors(path).items():
        match = _KEY.fullmatch(key)
        name = match["layer"].replace(".", "_") if match else ""
        if match is None or name not in layers:
            raise InputError(
                f"The LoRA {path} has {key}, which is no layer of this UNet. Give a --lora that "
                "was made for this --generator, and that changes only its UNet."
            )
        found[name]["down" if match["down"] else "up" if match["up"] else "alpha"] = value.float()
    if not found:
        raise InputError(f"The LoRA {path} holds no weights. Give another --lora.")
    for name, parts in found.items():
        weight = layers[name].weight
        whole = "up" in parts and "down" in parts
        if not whole or (len(parts["up"]), parts["down"][0].numel()) != weight.flatten(1).shape:
            raise InputError(f"The LoRA {path} does not fit the layer {name}. Give another --lora.")
        rank = len(parts["down"])
        change = (parts["up"].flatten(1) @ parts["down"].flatten(1)).view(weight.shape)
        weight += scale * float(parts.get("alpha", rank)) / rank * change
