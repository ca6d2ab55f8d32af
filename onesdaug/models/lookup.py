"""Finding a recipe's models. All are found first, so a missing one fails before any work."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from onesdaug import progress
from onesdaug.bundle.recipe import NONE, EncoderRecipe, Recipe, Role
from onesdaug.errors import InputError
from onesdaug.models.encoders.from_weights import PlainEncoder, find_plain_encoder
from onesdaug.models.encoders.small_network import SmallNetwork, find_small_network
from onesdaug.models.encoders.text_towers import PlainTextTower, TextTower, find_text_tower
from onesdaug.models.sources import ENCODER_FILES, FoundModel, ModelSource
from onesdaug.models.torch_setup import start_torch

if TYPE_CHECKING:  # These import torch.
    from onesdaug.models.diffusion.lookup import GeneratorModels
    from onesdaug.models.encoders.adapted import TeacherRecord
    from onesdaug.models.encoders.networks import Encoder
    from onesdaug.models.encoders.onnx_models import OnnxEncoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    """Every model of a recipe, found but not loaded. An encoder-only recipe has no generator."""

    encoder: FoundModel[Encoder | OnnxEncoder]
    generator: GeneratorModels | None
    text_tower: FoundModel[TextTower | PlainTextTower] | None = None
    """Its weights are in the encoder's files, so it has no entry in `digests`."""
    teacher: TeacherRecord | None = None
    """Of an encoder from `distill`."""
    plain: PlainEncoder | None = None
    """The same encoder as weights that need no torch, if it is SigLIP or DINOv2."""
    small_network: FoundModel[SmallNetwork] | None = None
    """It decides no answer, so it has no entry in `digests` either."""

    def digests(self) -> dict[str, str]:
        """Return each model's digest by name, which identifies its weights."""
        parts = {"encoder": self.encoder}
        if self.generator:
            parts |= vars(self.generator.diffusion) | vars(self.generator.conditioner)
            parts |= vars(self.generator)
        return {name: part.digest for name, part in parts.items() if isinstance(part, FoundModel)}


def find_models(recipe: Recipe, *, random: Collection[Role] = ()) -> Models:
    """Find every model that a recipe uses, downloading any that is not cached.

    Every config is checked before any weights are fetched, and the small IP-Adapter and LoRA are
    checked before the large models. Each model in `random` is its bare architecture.
    """
    _announce_downloads(recipe, random)
    progress.update("reading the models' configs")
    found = _find_generator(recipe, random) if recipe.generates else None
    progress.update("finding the encoder")
    if "encoder" in random or not (plain := find_plain_encoder(recipe.encoder)):
        models = _with_torch_encoder(recipe, random, found)
    else:
        text = find_text_tower(recipe.encoder) if recipe.encoder.text_tower else None
        encoder = FoundModel(plain.digest, partial(_load_with_torch, recipe.encoder))
        models = Models(encoder, found, text, plain=plain.load())
    if (small := recipe.encoder.small_network or NONE) == NONE:
        return models
    return replace(models, small_network=find_small_network(small))


def _find_generator(recipe: Recipe, random: Collection[Role]) -> GeneratorModels:
    start_torch()
    from onesdaug.models.diffusion.lookup import find_generator
    from onesdaug.models.encoders.lookup import check_encoder

    if "encoder" not in random:
        check_encoder(recipe.encoder)
    return find_generator(recipe, random)


def _load_with_torch(recipe: EncoderRecipe) -> Encoder | OnnxEncoder:
    start_torch()
    from onesdaug.models.encoders.lookup import find_encoder

    return find_encoder(recipe).load()


def _with_torch_encoder(
    recipe: Recipe, random: Collection[Role], found: GeneratorModels | None
) -> Models:
    source = ModelSource(recipe.encoder.model, "encoder")
    if "encoder" not in random:
        _check_reachable(source)
    start_torch()
    from onesdaug.models.encoders.adapted import teacher_of
    from onesdaug.models.encoders.lookup import find_encoder, random_timm_encoder
    from onesdaug.models.weights import random_part

    if "encoder" in random:
        make = partial(random_timm_encoder, recipe.encoder)
        return Models(random_part(recipe.encoder.model, make), found)
    encoder = find_encoder(recipe.encoder)
    file = source.local
    teacher = teacher_of(file) if file and file.is_file() else None
    if not recipe.encoder.text_tower:
        return Models(encoder, found, None, teacher)
    reader = recipe.encoder
    if teacher and teacher.text_model:
        reader = EncoderRecipe(model=teacher.text_model)
        if find_encoder(reader).digest != teacher.text_digest:
            raise InputError(
                f"{reader.model} no longer has the weights that taught {file}, so its text tower "
                "does not fit. Restore them, or export with --no-names."
            )
    return Models(encoder, found, find_text_tower(reader), teacher)


def _check_reachable(source: ModelSource) -> None:
    """Raise the cause if an encoder's files cannot be had, since installing torch would not help.

    A hub that refuses a model, or an offline cache that lacks it, looks like one without the file.
    """
    if source.local or source.is_url:
        return
    if source.is_pinned:
        source.file("config.json")
    if source.is_one_file or not source.has(*ENCODER_FILES):
        source.weights(*ENCODER_FILES)


def _announce_downloads(recipe: Recipe, random: Collection[Role]) -> None:
    sizes = {
        role: ModelSource(spec, role).megabytes_to_download()
        for role, spec in recipe.models.items()
        if role not in random
    }
    if total := sum(sizes.values()):
        parts = ", ".join(f"{role} {size:,}" for role, size in sizes.items() if size)
        log.info(f"This export downloads about {total:,} MB, once ({parts}).")
