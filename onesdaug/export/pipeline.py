"""A whole export: which graphs a recipe needs, what each depends on, and in what order."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from PIL import Image

import onesdaug
from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.caveats import graphs_of
from onesdaug.bundle.manifest import (
    EIGHT_BITS,
    SMALL,
    SMALL_BATCH,
    TEXT,
    Manifest,
    Precision,
    Target,
)
from onesdaug.bundle.recipe import Recipe, Role
from onesdaug.engines.build import Builder, build_engines
from onesdaug.engines.cards import fp32_advice
from onesdaug.engines.ort import ort
from onesdaug.engines.table import backend_info, choose_precision
from onesdaug.errors import InputError
from onesdaug.export.from_weights import writers as from_weights
from onesdaug.export.from_weights.small_network import write_small_network
from onesdaug.export.job import fastest_precision
from onesdaug.export.quantize.samples import (
    Samples,
    find_samples,
    sample_paths,
    spread,
    varied_samples,
)
from onesdaug.export.quantize.stage import EightBitExport
from onesdaug.export.store import ExportRequest, GraphStore, WrittenGraph
from onesdaug.files import key_of
from onesdaug.inputs.images.resizing import identity
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.samples import photos
from onesdaug.models.encoders.text_towers import PlainTextTower, TextTower
from onesdaug.models.lookup import Models, find_models
from onesdaug.models.sources import FoundModel

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "onnxscript", "diffusers", "transformers", "timm", "spandrel")
_MOST_SAMPLES = 16
_OVERFLOW_SAMPLES = 4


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
    # Samples are checked before a generator's long download. Without one, the encoder decides.
    find = cache(partial(find_models, recipe, random=random))
    on_cpu = backend_info(target).device == "cpu"
    plain = find().plain if on_cpu and not recipe.generates else None
    # The published recipes keep their precision, even without their generators.
    if plain and not precision and recipe.name not in ("encoder", "pocket"):
        precision, reason = fastest_precision(target)
        log.info(f"Precision: {precision}, because {reason}. --precision chooses another.")
    precision = choose_precision(target, precision)
    if builder:
        builder.check_takes(precision)
    range_samples = None
    if precision in EIGHT_BITS and plain:
        range_samples = varied_samples(sample_folder, reader)
    elif precision in EIGHT_BITS:
        for_timing = "encoder" in random  # Every answer depends on the encoder.
        range_samples = find_samples(
            sample_folder, reader, large=recipe.is_large, random_weights=for_timing
        )
    # The graphs are traced in FP32 or FP16, and any other precision is made from those.
    default = backend_info(target).precisions[0]
    traced: Precision = "fp16" if (default if range_samples else precision) == "fp16" else "fp32"
    if range_samples:
        samples = _overflow_samples(range_samples, traced)
    else:
        samples = _samples(sample_folder, reader)
    models = find()
    names = ["onnx-ir"] if models.plain and not recipe.generates else _LIBRARIES
    libraries = {name: version(name) for name in names}
    key = key_of(libraries, traced, [identity(sample) for sample in samples])

    with workspace.editing(folder):
        advice = builder.fp32_advice if builder else fp32_advice
        store = GraphStore(folder, traced, frozenset(keep_fp32), key, advice)
        eight_bits = None
        if range_samples:
            eight_bits = EightBitExport(
                store, target, precision, range_samples, recipe, models, plain
            )
            store = replace(store, finished=eight_bits.finished)
        encoder_key = [models.encoder.digest, recipe.encoder.of_images]
        encode = store.graph(
            "encode", encoder_key, SMALL_BATCH, partial(_write_encoder, models, samples)
        )
        if "temperature" not in recipe.defaults.model_fields_set:
            recipe = recipe.replace(defaults={"temperature": encode.temperature})
        sizing = encode.preprocessing  # If the encoder sees the whole image, so do its views.
        if sizing and (sizing.squash or sizing.pad) and sizing.resize == sizing.crop:
            recipe = recipe.replace(encoder={"fit": "squash" if sizing.squash else "pad"})
        if encode.classes and "head" not in recipe.defaults.model_fields_set:
            recipe = recipe.replace(defaults={"head": "adapted"})
        graphs, tables = [encode], None
        if models.generator:
            from onesdaug.export.from_torch.writers import generator_graphs

            more, tables = generator_graphs(store, recipe, models.generator, samples, encode)
            graphs += more
        if tower := models.text_tower:
            graphs.append(store.graph(TEXT, tower.digest, 1, partial(_write_text, tower)))
        if small := models.small_network:
            write = partial(write_small_network, small.load(), samples)
            graphs.append(store.graph(SMALL, small.digest, SMALL_BATCH, write))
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
            lowered = [graph for graph in graphs if graph.kind not in (*keep_fp32, SMALL)]
            bundle = bundle.with_graphs(g.model_copy(update={"precision": "bf16"}) for g in lowered)
        if max_batch:
            bundle = bundle.with_graphs(
                graph.model_copy(update={"max_batch": min(graph.max_batch, max_batch)})
                for graph in bundle.manifest.graphs.values()
            )
        if builder:
            bundle = build_engines(bundle, builder)
        if target == "torch":
            from onesdaug.engines.torch.translate import check_operators

            for graph in graphs:
                check_operators(bundle.path(graph.fused["gpu"]))
        workspace.commit(bundle)
    return bundle


def _write_encoder(
    models: Models, samples: Sequence[Image.Image], request: ExportRequest
) -> WrittenGraph:
    if models.plain:
        return from_weights.write_encoder(models.plain, samples, request)
    from onesdaug.export.from_torch import writers as from_torch

    return from_torch.write_encoder(models.encoder.load(), samples, request)


def _write_text(
    found: FoundModel[TextTower | PlainTextTower], request: ExportRequest
) -> WrittenGraph:
    if isinstance(tower := found.load(), PlainTextTower):
        return from_weights.write_text(tower, request)
    from onesdaug.export.from_torch import writers as from_torch

    return from_torch.write_text(tower, request)


def _overflow_samples(samples: Samples, traced: Precision) -> list[Image.Image]:
    """Return the images that an 8-bit export runs the original models on.

    That is slow, so FP32 takes only the shipped photos of the probe. FP16 adds a few of the user's,
    to look for overflow.
    """
    shipped = len(photos())
    own = spread(samples.for_ranges[shipped:], _OVERFLOW_SAMPLES) if traced == "fp16" else []
    return [sample.load() for sample in samples.for_ranges[:shipped] + own]


def _samples(folder: Path | None, reader: Reader) -> list[Image.Image]:
    return [reader.load(path) for path in photos() + sample_paths(folder, reader, _MOST_SAMPLES)]
