"""The graphs that torch traces, what each depends on, and the denoise graph's constant tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from onesdaug.bundle.manifest import (
    LARGE_BATCH,
    SHALLOW,
    SMALL_BATCH,
    Graph,
    StoredFile,
    upscale_graph,
)
from onesdaug.bundle.recipe import GeneratorRecipe, Recipe
from onesdaug.errors import InputError, NumericalError
from onesdaug.export.from_onnx.writer import write_imported
from onesdaug.export.from_torch import reference_cases
from onesdaug.export.from_torch.trace import write_case
from onesdaug.export.store import ExportRequest, GraphStore, Writer, WrittenGraph
from onesdaug.models.diffusion.adapter import cross_attention_layers
from onesdaug.models.diffusion.lookup import Diffusion, GeneratorModels
from onesdaug.models.encoders.networks import Encoder
from onesdaug.models.encoders.onnx_models import OnnxEncoder
from onesdaug.models.encoders.text_towers import TextTower


@torch.no_grad()
def write_encoder(
    encoder: Encoder | OnnxEncoder, samples: Sequence[Image.Image], request: ExportRequest
) -> WrittenGraph:
    """Write the graph that turns images into features."""
    if isinstance(encoder, OnnxEncoder):
        return write_imported(encoder, samples, request)
    return write_case(reference_cases.encode(encoder, samples), request)


def write_text(tower: TextTower, request: ExportRequest) -> WrittenGraph:
    """Write the graph that turns class names into vectors."""
    return write_case(reference_cases.encode_text(tower), request)


def generator_graphs(
    store: GraphStore,
    recipe: Recipe,
    models: GeneratorModels,
    samples: Sequence[Image.Image],
    encode: Graph,
) -> tuple[list[Graph], StoredFile]:
    """Return the graphs that generate views and the file of their tables, writing what is new."""
    diffusion, conditioner, upscaler = models.diffusion, models.conditioner, models.upscaler
    settings, size = recipe.generator, recipe.generator.size
    dtype = torch.float16 if store.precision == "fp16" else torch.float32
    batch, decode_batch = (LARGE_BATCH, 2) if recipe.is_large else (SMALL_BATCH, SMALL_BATCH)
    unet_key = [diffusion.unet.digest, conditioner.adapter.digest, diffusion.scheduler.digest]
    vae_key = [diffusion.vae.digest, diffusion.scheduler.digest, size]
    condition_key = [conditioner.adapter.digest, conditioner.image_encoder.digest, size]

    # The tables come first, since they reveal an overlong prompt or a mismatched IP-Adapter.
    tables = store.tables(
        [unet_key, condition_key, diffusion.text.digest, settings.prompt, settings.negative_prompt],
        partial(compute_tables, models, settings, dtype),
    )

    def writer(case: Callable[..., reference_cases.ReferenceCase], *given: object) -> Writer:
        transposed = settings.upsampling == "transposed"
        return torch.no_grad()(lambda r: write_case(case(*given), r, transposed=transposed))

    def upscale_case(side: int) -> reference_cases.ReferenceCase:
        assert upscaler is not None
        return reference_cases.upscale(upscaler.load(), samples, side, size)

    upscales = [
        store.graph(
            upscale_graph(side),
            [upscaler.digest, size, settings.upsampling],
            1,
            writer(upscale_case, side),
        )
        for side in recipe.upscaler_sides
        if upscaler
    ]
    condition = store.graph(
        "condition",
        condition_key,
        batch,
        writer(reference_cases.condition, conditioner, samples, size, dtype),
    )
    perturb = store.graph(
        "perturb", vae_key, batch, writer(reference_cases.perturb, diffusion, samples, size)
    )
    earlier = store.arrays(condition.probe) | store.arrays(perturb.probe)
    table_arrays = store.arrays(tables)
    forms = [settings.attention, settings.upsampling, settings.feature_reuse]
    # The prompt and the VAE are left out of this key: they change only what the graph is fed.
    fed = [earlier["clean"].shape, table_arrays["text_kv"].shape]
    step_key = [unet_key, condition_key, forms, fed]
    write = writer(reference_cases.denoise, models, table_arrays, earlier, settings)
    steps = [store.graph("denoise", step_key, batch, write)]
    if settings.feature_reuse:
        probe = store.arrays(steps[0].probe)
        write = writer(reference_cases.shallow, models, steps[0], probe, settings)
        steps.append(store.graph(SHALLOW, step_key, batch, write))
    assert encode.preprocessing is not None
    decode = store.graph(
        "decode",
        [vae_key, settings.upsampling, encode.preprocessing.model_dump()],
        decode_batch,
        writer(reference_cases.decode, diffusion, earlier, size, encode.preprocessing),
    )
    return [*upscales, condition, perturb, *steps, decode], tables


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
