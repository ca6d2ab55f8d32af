"""A whole export: which graphs a recipe needs, what each depends on, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from PIL import Image

import onesdaug
from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.manifest import (
    EIGHT_BITS,
    LARGE_BATCH,
    SHALLOW,
    TEXT,
    Graph,
    Manifest,
    Precision,
    StoredFile,
    Target,
    upscale_graph,
)
from onesdaug.bundle.random_weights import graphs_of
from onesdaug.bundle.recipe import Recipe, Role
from onesdaug.engines.build import Builder, build_engines
from onesdaug.engines.cards import fp32_advice
from onesdaug.engines.ort import ort
from onesdaug.engines.table import backend_info, choose_precision
from onesdaug.engines.torch.translate import check_operators
from onesdaug.errors import InputError
from onesdaug.export import denoising_cases, reference_cases
from onesdaug.export.eight_bits import EightBitExport
from onesdaug.export.onnx_import.wrapping import write_imported
from onesdaug.export.precision.samples import Samples, find_samples, spread
from onesdaug.export.store import GraphStore, Writer
from onesdaug.export.tables import compute_tables
from onesdaug.export.writing import ExportRequest, WrittenGraph, write_case
from onesdaug.files import key_of
from onesdaug.inputs.folders import walk
from onesdaug.inputs.images import identity
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.samples import photos
from onesdaug.models.lookup import GeneratorModels, find_models
from onesdaug.models.onnx_encoders import OnnxEncoder
from onesdaug.models.sources import FoundModel
from onesdaug.models.text_towers import TextTower

_LIBRARIES = ("torch", "onnxscript", "diffusers", "transformers", "timm", "spandrel")
_MOST_SAMPLES = 16
_OVERFLOW_SAMPLES = 4
_MOST_IMAGES = 32
_SMALL_SIDE = 128
"""The largest generator size that counts as small. Above it, one image fills a device."""


def export(
    recipe: Recipe,
    target: Target,
    folder: Path,
    *,
    builder: Builder | None = None,
    precision: Precision | None = None,
    keep_fp32: Collection[str] = (),
    max_batch: int | None = None,
    random: Collection[Role] = (),
    sample_folder: Path | None = None,
    reader: Reader = DEFAULT_READER,
) -> Bundle:
    """Export the recipe's models as a bundle in `folder`, reusing graphs that are up to date.

    The `trt` target needs a `builder`.
    """
    if (target == "trt") != (builder is not None):
        raise ValueError("a builder goes with the trt target, and with no other")
    if not recipe.generates:
        recipe = recipe.replace(defaults={"views": 0})
        recipe = recipe.model_copy(update={"name": recipe.title})
    elif recipe.defaults.reuse_interval > 1 and not recipe.generator.feature_reuse:
        raise InputError(
            "The recipe's reuse_interval is above 1, and that needs feature_reuse. Add "
            "--feature-reuse, or set reuse_interval = 1."
        )
    precision = choose_precision(target, precision)
    if builder:
        builder.check_takes(precision)
    range_samples = None
    if precision in EIGHT_BITS:
        large = recipe.generates and recipe.generator.size > _SMALL_SIDE
        for_timing = "encoder" in random  # Every answer depends on the encoder.
        range_samples = find_samples(sample_folder, reader, large=large, random_weights=for_timing)
    # The graphs are traced in FP32 or FP16, and any other precision is made from those.
    default = backend_info(target).precisions[0]
    traced: Precision = "fp16" if (default if range_samples else precision) == "fp16" else "fp32"
    if range_samples:
        samples = _overflow_samples(range_samples, traced)
    else:
        samples = _samples(sample_folder, reader)
    models = find_models(recipe, random=random)
    libraries = {name: version(name) for name in _LIBRARIES}
    key = key_of(libraries, traced, [identity(sample) for sample in samples])

    def write_encode(request: ExportRequest) -> WrittenGraph:
        encoder = models.encoder.load()
        if isinstance(encoder, OnnxEncoder):
            return write_imported(encoder, samples, request)
        return write_case(reference_cases.encode(encoder, samples), request)

    with workspace.editing(folder):
        advice = builder.fp32_advice if builder else fp32_advice
        store = GraphStore(folder, traced, frozenset(keep_fp32), key, advice)
        eight_bits = None
        if range_samples:
            eight_bits = EightBitExport(store, target, precision, range_samples, recipe, models)
            store = replace(store, finished=eight_bits.finished)
        encoder_key = [models.encoder.digest, recipe.encoder.of_images]
        encode = store.graph("encode", encoder_key, _MOST_IMAGES, write_encode)
        if "temperature" not in recipe.defaults.model_fields_set:
            recipe = recipe.replace(defaults={"temperature": encode.temperature})
        sizing = encode.preprocessing  # If the encoder sees the whole image, so do its views.
        if sizing and (sizing.squash or sizing.pad) and sizing.resize == sizing.crop:
            recipe = recipe.replace(encoder={"fit": "squash" if sizing.squash else "pad"})
        if encode.classes and "head" not in recipe.defaults.model_fields_set:
            recipe = recipe.replace(defaults={"head": "adapted"})
        graphs, tables = [encode], None
        if models.generator:
            more, tables = _generator_graphs(store, recipe, models.generator, samples, encode)
            graphs += more
        if tower := models.text_tower:
            graphs.append(store.graph(TEXT, tower.digest, 1, partial(_write_text, tower)))
        teacher = models.teacher
        untrained: set[Role] = {"encoder"} if teacher and teacher.random_weights else set()
        untrained.update(random)
        manifest = Manifest(
            target=target,
            weights="random" if untrained else "trained",
            random_models=tuple(sorted(random)),
            random_graphs=graphs_of(recipe, untrained),
            teacher_caveat=teacher.caveat if teacher else None,
            recipe=recipe,
            graphs={graph.name: graph for graph in graphs},
            tables=tables,
            weight_digests=models.digests(),
            libraries=libraries
            | {"onnxruntime": ort.__version__, "onesdaug": onesdaug.__version__},
        )
        bundle = Bundle(folder, manifest)
        if eight_bits:
            bundle = bundle.with_graphs(eight_bits.graphs(bundle))
        elif precision == "bf16":
            narrowed = [graph for graph in graphs if graph.kind not in keep_fp32]
            bundle = bundle.with_graphs(
                g.model_copy(update={"precision": "bf16"}) for g in narrowed
            )
        if max_batch:
            bundle = bundle.with_graphs(
                graph.model_copy(update={"max_batch": min(graph.max_batch, max_batch)})
                for graph in bundle.manifest.graphs.values()
            )
        if builder:
            bundle = build_engines(bundle, builder)
        if target == "torch":
            for graph in graphs:
                check_operators(bundle.path(graph.fused["gpu"]))
        workspace.commit(bundle)
    return bundle


def _write_text(tower: FoundModel[TextTower], request: ExportRequest) -> WrittenGraph:
    return write_case(reference_cases.encode_text(tower.load()), request)


def _overflow_samples(samples: Samples, traced: Precision) -> list[Image.Image]:
    """Return the images that an 8-bit export runs the original models on.

    That is slow, so FP32 takes only the shipped photos of the probe. FP16 adds a few of the user's,
    to look for overflow.
    """
    shipped = len(photos())
    own = spread(samples.for_ranges[shipped:], _OVERFLOW_SAMPLES) if traced == "fp16" else []
    return [sample.load() for sample in samples.for_ranges[:shipped] + own]


def _samples(folder: Path | None, reader: Reader) -> list[Image.Image]:
    paths = photos()
    if folder is not None:
        if not (own := list(walk(folder, reader)) if folder.is_dir() else []):
            raise InputError(f"--samples needs a folder with images in it, and {folder} has none.")
        paths += spread(own, _MOST_SAMPLES)
    return [reader.load(path) for path in paths]


def _generator_graphs(
    store: GraphStore,
    recipe: Recipe,
    models: GeneratorModels,
    samples: Sequence[Image.Image],
    encode: Graph,
) -> tuple[list[Graph], StoredFile]:
    diffusion, conditioner, upscaler = models.diffusion, models.conditioner, models.upscaler
    settings, size = recipe.generator, recipe.generator.size
    dtype = torch.float16 if store.precision == "fp16" else torch.float32
    batch, decode_batch = (LARGE_BATCH, 2) if size > _SMALL_SIDE else (_MOST_IMAGES, _MOST_IMAGES)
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
        return lambda request: write_case(case(*given), request, transposed=transposed)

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
