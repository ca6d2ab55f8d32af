"""The denoise graph's constant inputs. They are computed once, so no text encoder ships."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from onesdaug.bundle.recipe import GeneratorRecipe
from onesdaug.errors import InputError, NumericalError
from onesdaug.models.adapter import cross_attention_layers
from onesdaug.models.generator import Diffusion
from onesdaug.models.generator_lookup import GeneratorModels


@torch.no_grad()
def compute_tables(
    models: GeneratorModels, recipe: GeneratorRecipe, dtype: torch.dtype
) -> dict[str, np.ndarray]:
    """Return the text and blank-image keys and values, time embeddings and noise schedule."""
    prompts = _encode_prompts(models.diffusion, [recipe.negative_prompt, recipe.prompt])
    scheduler = models.diffusion.scheduler.load()
    unet, adapter = models.diffusion.unet.load(), models.conditioner.adapter.load()
    blank = adapter.blank(models.conditioner.image_encoder.load)
    layers = cross_attention_layers(unet)
    fed = {
        "text_kv": torch.cat([to(prompts) for x in layers for to in (x.to_k, x.to_v)], -1),
        "blank_kv": adapter(blank)[0],
        "time": unet.time_embedding(unet.time_proj(torch.arange(len(scheduler.alphas_cumprod)))),
    }
    tables = {name: table.to(dtype) for name, table in fed.items()}
    for name, table in tables.items():
        if not table.isfinite().all():
            raise NumericalError(
                f"The generator's {name} table is not finite in {dtype}. Check its weights, or "
                "export with --precision fp32."
            )
    tables |= {
        "alphas": scheduler.alphas_cumprod.double(),
        "final_alpha": scheduler.final_alpha_cumprod.double(),
        # For checking the denoise graph against the original UNet.
        "prompts": prompts,
        "blank_embedding": blank[0],
    }
    return {name: table.numpy() for name, table in tables.items()}


def _encode_prompts(diffusion: Diffusion, prompts: list[str]) -> Tensor:
    tokenizer, encoder = diffusion.text.load()
    limit = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    for prompt in prompts:
        length = len(tokenizer(prompt).input_ids)
        if length > limit:
            raise InputError(
                f"The prompt {prompt!r} has {length} tokens, and this generator reads {limit}. "
                "Shorten it."
            )
    tokens = tokenizer(prompts, padding="max_length", max_length=limit, return_tensors="pt")
    return encoder(tokens.input_ids)[0]
