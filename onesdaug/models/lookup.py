"""From a recipe to its models. All are found first, so a missing one fails before any work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from spandrel import ImageModelDescriptor

from onesdaug.errors import InputError
from onesdaug.models import generator
from onesdaug.models.encoders import Encoder, find_encoder, random_timm_encoder
from onesdaug.models.generator import Conditioner, Diffusion
from onesdaug.models.onnx_encoders import OnnxEncoder
from onesdaug.models.sources import Part
from onesdaug.progress import Progress
from onesdaug.recipe import Recipe, load_recipe


@dataclass(frozen=True)
class Generator:
    diffusion: Diffusion
    conditioner: Conditioner
    upscaler: Part[ImageModelDescriptor] | None


@dataclass(frozen=True)
class Models:
    encoder: Part[Encoder | OnnxEncoder]
    generator: Generator | None

    def digests(self) -> dict[str, str]:
        parts = {"encoder": self.encoder}
        if self.generator:
            parts |= vars(self.generator.diffusion) | vars(self.generator.conditioner)
            parts |= vars(self.generator)
        return {name: part.digest for name, part in parts.items() if isinstance(part, Part)}


def find_models(recipe: Recipe, progress: Progress, *, random_weights: bool = False) -> Models:
    """With `random_weights`, each of the paper's models is replaced by its bare architecture."""
    paper = load_recipe("paper")
    used = ["encoder"]
    used += ["generator", "adapter"] if recipe.generates else []
    used += ["upscaler"] if recipe.upscaler_sides else []
    random = {
        role
        for role in used
        if random_weights and getattr(recipe, role).model == getattr(paper, role).model
    }
    if recipe.adapter.weights != paper.adapter.weights:
        random.discard("adapter")
    if random_weights and not random:
        raise InputError(
            "--random-weights stands in for the models of the paper recipe, and this export uses "
            "none of them. Leave it out, or use --recipe paper."
        )

    def chosen(role: str) -> bool:
        progress.update(f"finding the {role}")
        return role in random

    found = None
    if recipe.generates:
        diffusion = (
            generator.random_diffusion()
            if chosen("generator")
            else generator.find_diffusion(recipe.generator.model)
        )
        if recipe.generator.size % diffusion.size_multiple:
            raise InputError(
                f"This generator needs a --size that is a multiple of {diffusion.size_multiple} "
                f"(got {recipe.generator.size})."
            )
        conditioner = (
            generator.random_conditioner()
            if chosen("adapter")
            else generator.find_conditioner(recipe.adapter)
        )
        upscaler = None
        if recipe.upscaler_sides:
            upscaler = (
                generator.random_upscaler()
                if chosen("upscaler")
                else generator.find_upscaler(recipe.upscaler)
            )
        found = Generator(diffusion, conditioner, upscaler)
    if chosen("encoder"):
        make = partial(random_timm_encoder, recipe.encoder)
        return Models(generator.random_part(recipe.encoder.model, make), found)
    return Models(find_encoder(recipe.encoder), found)
