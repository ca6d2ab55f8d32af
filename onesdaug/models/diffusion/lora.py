"""Merging a LoRA into a UNet's weights, so that it costs nothing at run time."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from diffusers.loaders import StableDiffusionLoraLoaderMixin
from diffusers.utils import convert_unet_state_dict_to_peft
from torch import Tensor, nn

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import BY_CONTEXT, family_of_weights
from onesdaug.models.weights import load_metadata, load_tensors

PEFT_CONFIG = "adapter_config.json"
_KEY = re.compile(
    r"(?:unet\.|base_model\.model\.)?(?P<layer>.+?)\."
    r"(?:(?P<matrix>lora_[AB])\.weight|(?:lora_A\.weight\.)?alpha)"
)
"""A weight or an alpha, once diffusers has given it PEFT's name."""
_STRENGTH = ("lora_alpha", "alpha_pattern", "use_rslora")
"""The only fields taken from a PEFT config. Some of the others would import a module."""


def add_lora(unet: Any, path: Path) -> dict[str, float]:
    """Have diffusers load a LoRA into the UNet as PEFT layers. `unet` needs no weights.

    Returns the alpha of each layer to which a PEFT config gives another than its tensors would.
    """
    state = load_tensors(path)
    _refuse_other_kinds(unet, path, state)
    config, layers = _peft_config(path, state), _read_layers(unet, path, state)
    ranks = {name: len(parts["lora_A"]) for name, parts in layers.items()}
    alphas = {name: float(parts.get("alpha", ranks[name])) for name, parts in layers.items()}
    # Left to infer these, diffusers gives the commonest alpha to some layers that have their own.
    settings = {"target_modules": list(layers), "rank_pattern": ranks}
    if config:
        settings |= {key: config[key] for key in _STRENGTH if config.get(key) is not None}
    else:
        settings["alpha_pattern"] = alphas
    weights = {
        f"{name}.{matrix}.weight": parts[matrix].float()
        for name, parts in layers.items()
        for matrix in ("lora_A", "lora_B")
    }
    unet.load_lora_adapter(
        weights, None, metadata=settings, adapter_name="lora", low_cpu_mem_usage=True
    )
    changed = {}
    for name, plain in alphas.items():
        alpha = float(unet.get_submodule(name).lora_alpha["lora"])
        alpha *= math.sqrt(ranks[name]) if config.get("use_rslora") else 1
        if alpha != plain and "alpha" in layers[name]:
            raise InputError(
                f"The LoRA {path} gives the layer {name} an alpha of {plain:g} in its tensors and "
                f"of {alpha:g} in its config. Save it again with only one of them."
            )
        if alpha != plain:
            changed[name] = alpha
    return changed


def merge_lora(unet: Any, path: Path, scale: float) -> None:
    """Add a LoRA file's update, times `scale`, to the UNet's weights in place."""
    add_lora(unet, path)
    unet.fuse_lora(scale)
    unet.unload_lora()


def _read_layers(unet: Any, path: Path, state: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return each layer's tensors. Refuse any that does not fit, which diffusers would skip."""
    shapes = {
        name: layer.weight.flatten(1).shape
        for name, layer in unet.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    if of_text := [key for key in state if key.startswith("lora_te")]:
        raise _no_layer(path, of_text[0])
    renamed, alphas = StableDiffusionLoraLoaderMixin.lora_state_dict(dict(state))
    state = convert_unet_state_dict_to_peft(renamed | (alphas or {}))
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state.items():
        if not (match := _KEY.fullmatch(key)) or match["layer"] not in shapes:
            raise _no_layer(path, key)
        layers[match["layer"]][match["matrix"] or "alpha"] = value
    for name, parts in layers.items():
        down, up = parts.get("lora_A"), parts.get("lora_B")
        if (
            up is None
            or down is None
            or (len(up), down[0].numel(), up[0].numel()) != (*shapes[name], len(down))
        ):
            raise InputError(f"The LoRA {path} does not fit the layer {name}. Give another --lora.")
    return layers


def _no_layer(path: Path, key: str) -> InputError:
    return InputError(
        f"The LoRA {path} has {key}, which is no layer of this UNet. Give a --lora that was made "
        "for this --generator, and that changes only its UNet."
    )


def _refuse_other_kinds(unet: Any, path: Path, state: dict[str, Tensor]) -> None:
    if not state:
        raise InputError(f"The LoRA {path} holds no weights. Give another --lora.")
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
