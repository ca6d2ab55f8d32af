"""Merging a LoRA into a UNet's weights, so that it costs nothing at run time."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import BY_CONTEXT, family_of_weights
from onesdaug.models.weights import load_metadata, load_tensors

PEFT_CONFIG = "adapter_config.json"
# kohya's names, which LCM-LoRA has, then PEFT's, then those of older diffusers.
_KEY = re.compile(
    r"(?:lora_unet_|unet\.|base_model\.model\.)?(?P<layer>.+?)\."
    r"(?:(?P<down>lora_down|lora_A|lora\.down)\.weight|(?P<up>lora_up|lora_B|lora\.up)\.weight|alpha)"
)
_PEFT_ALPHA = 8
"""The alpha of a PEFT config that states none."""


@dataclass(frozen=True)
class LoraLayer:
    """The low-rank update of one layer, which is `alpha / rank * up @ down`."""

    down: Tensor
    up: Tensor
    alpha: float
    from_config: bool
    """Whether a PEFT config gave it another alpha than its tensors alone would."""


def read_lora(unet: nn.Module, path: Path) -> dict[str, LoraLayer]:
    """Read a LoRA's update of each layer, by the layer's name. `unet` needs no weights.

    Every weight in the file must match a layer of the UNet.
    """
    layers = {
        name.replace(".", "_"): (name, layer.weight)
        for name, layer in unet.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    state = load_tensors(path)
    _refuse_other_kinds(unet, path, state)
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state.items():
        match = _KEY.fullmatch(_without_processor(key))
        name = match["layer"].replace(".", "_") if match else ""
        if match is None or name not in layers:
            raise InputError(
                f"The LoRA {path} has {key}, which is no layer of this UNet. Give a --lora that "
                "was made for this --generator, and that changes only its UNet."
            )
        found[name]["down" if match["down"] else "up" if match["up"] else "alpha"] = value
    if not found:
        raise InputError(f"The LoRA {path} holds no weights. Give another --lora.")
    config, read = _peft_config(path, state), {}
    for name, parts in found.items():
        dotted, weight = layers[name]
        up, down = parts.get("up"), parts.get("down")
        if (
            up is None
            or down is None
            or (len(up), down[0].numel(), up[0].numel()) != (*weight.flatten(1).shape, len(down))
        ):
            raise InputError(f"The LoRA {path} does not fit the layer {name}. Give another --lora.")
        plain = float(parts.get("alpha", len(down)))
        alpha = _configured_alpha(config, dotted, len(down)) if config else plain
        if "alpha" in parts and alpha != plain:
            raise InputError(
                f"The LoRA {path} gives the layer {name} an alpha of {plain:g} in its tensors and "
                f"of {alpha:g} in its config. Save it again with only one of them."
            )
        read[dotted] = LoraLayer(down, up, alpha, alpha != plain)
    return read


@torch.no_grad()
def merge_lora(unet: nn.Module, path: Path, scale: float) -> None:
    """Add a LoRA file's update, times `scale`, to the UNet's weights in place."""
    for name, layer in read_lora(unet, path).items():
        weight = unet.get_parameter(f"{name}.weight")
        change = (layer.up.float().flatten(1) @ layer.down.float().flatten(1)).view(weight.shape)
        weight.add_(scale * layer.alpha / len(layer.down) * change)


def _without_processor(key: str) -> str:
    """Rename a weight of the attention processors in which diffusers first stored LoRAs."""
    key = key.replace(".processor.to_out_lora.", ".to_out.0.lora.")
    return re.sub(r"\.processor\.(to_[qkv])_lora\.", r".\1.lora.", key)


def _refuse_other_kinds(unet: Any, path: Path, state: dict[str, Tensor]) -> None:
    reads = re.compile(r"attn2[._](processor\.)?to_k[._]lora[._](down|A)\.weight")
    contexts = {value.shape[1] for key, value in state.items() if reads.search(key)}
    others = [BY_CONTEXT.get(width) for width in contexts - {unet.config.cross_attention_dim}]
    if family := family_of_weights(state) or next(iter(others), None):
        raise InputError(
            f"The LoRA {path} was made for {family}. Give a --lora that was made for this "
            "--generator."
        )
    kinds = {"DoRA": "dora_scale|lora_magnitude_vector", "LoHa": r"\.hada_", "LoKr": r"\.lokr_"}
    for kind, mark in kinds.items():
        if any(re.search(mark, key) for key in state):
            raise InputError(f"{path} is a {kind}, which is not supported. Give a plain --lora.")


def _peft_config(path: Path, state: dict[str, Tensor]) -> dict[str, Any]:
    """Return the UNet's PEFT config: from the file's metadata, or from PEFT's file beside it."""
    if stored := load_metadata(path).get("lora_adapter_metadata"):
        # A pipeline puts each model's name before its settings, and a model saved alone does not.
        config = {key.removeprefix("unet."): value for key, value in json.loads(stored).items()}
        return {key: value for key, value in config.items() if "." not in key}
    beside = path.with_name(PEFT_CONFIG)
    by_peft = path.stem == "adapter_model" or any(key.startswith("base_model.") for key in state)
    return dict(json.loads(beside.read_bytes())) if by_peft and beside.is_file() else {}


def _configured_alpha(config: dict[str, Any], layer: str, rank: int) -> float:
    """Return the alpha that, divided by the rank, gives the strength that PEFT gives a layer."""
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    alpha = float(next(matching, config.get("lora_alpha", _PEFT_ALPHA)))
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
