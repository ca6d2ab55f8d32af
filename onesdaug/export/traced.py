"""The graphs that torch traces, and what each depends on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from PIL import Image

from onesdaug.bundle.manifest import (
    LARGE_BATCH,
    SHALLOW,
    SMALL_BATCH,
    Graph,
    StoredFile,
    upscale_graph,
)
from onesdaug.bundle.recipe import Recipe
from onesdaug.export import denoising_cases, reference_cases
from onesdaug.export.onnx_import.wrapping import write_imported
from onesdaug.export.store import GraphStore, Writer
from onesdaug.export.tables import compute_tables
from onesdaug.export.writing import write_case
from onesdaug.export.written import ExportRequest, WrittenGraph
from onesdaug.models.encoders import Encoder
from onesdaug.models.generator_lookup import GeneratorModels
from onesdaug.models.onnx_encoders import OnnxEncoder
from onesdaug.models.text_towers import TextTower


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
    write = writer(denoising_cases.denoise, models, table_arrays, earlier, settings)
    steps = [store.graph("denoise", step_key, batch, write)]
    if settings.feature_reuse:
        probe = store.arrays(steps[0].probe)
        write = writer(denoising_cases.shallow, models, steps[0], probe, settings)
        steps.append(store.graph(SHALLOW, step_key, batch, write))
    assert encode.preprocessing is not None
    decode = store.graph(
        "decode",
        [vae_key, settings.upsampling, encode.preprocessing.model_dump()],
        decode_batch,
        writer(reference_cases.decode, diffusion, earlier, size, encode.preprocessing),
    )
    return [*upscales, condition, perturb, *steps, decode], tables
