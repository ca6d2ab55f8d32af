"""Finding a recipe's models. All are found first, so a missing one fails before any work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from diffusers import AutoencoderKL
from spandrel import ImageModelDescriptor

from onesdaug.bundle.recipe import NONE, Recipe, load_recipe
from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.models import generator
from onesdaug.models.adapter import fit_to
from onesdaug.models.architectures import tiny_vae
from onesdaug.models.encoders import Encoder, find_encoder, random_timm_encoder
from onesdaug.models.generator import Conditioner, Diffusion
from onesdaug.models.onnx_encoders import OnnxEncoder
from onesdaug.models.sources import FoundModel
from onesdaug.progress import Progress


@dataclass(frozen=True)
class GeneratorModels:
    """The models that generate views: diffusion, image conditioning and any upscaler."""

    diffusion: Diffusion
    conditioner: Conditioner
    upscaler: FoundModel[ImageModelDescriptor] | None


@dataclass(frozen=True)
class Models:
    """Every model of a recipe, found but not loaded. An encoder-only recipe has no generator."""

    encoder: FoundModel[Encoder | OnnxEncoder]
    generator: GeneratorModels | None

    def digests(self) -> dict[str, str]:
        """Return each model's digest by name, which identifies its weights."""
        parts = {"encoder": self.encoder}
        if self.generator:
            parts |= vars(self.generator.diffusion) | vars(self.generator.conditioner)
            parts |= vars(self.generator)
        return {name: part.digest for name, part in parts.items() if isinstance(part, FoundModel)}


def find_models(recipe: Recipe, progress: Progress, *, random_weights: bool = False) -> Models:
    """Find every model that a recipe uses, downloading any that is not cached.

    With `random_weights`, each model of `paper`, `fast` or `turbo` is its bare architecture.
    """
    paper, turbo = load_recipe("paper"), load_recipe("turbo")
    used = ["encoder"]
    used += ["generator", "adapter", "vae", "lora"] if recipe.generates else []
    used += ["upscaler"] if recipe.upscaler_sides else []
    random = {
        role
        for role in used
        if random_weights
        and getattr(recipe, role).model in {getattr(r, role).model for r in (paper, turbo)} - {NONE}
    }
    if recipe.adapter.weights != paper.adapter.weights:
        random.discard("adapter")
    if random_weights and not random:
        raise InputError(
            "--random-weights stands in for the models of the paper, fast and turbo recipes, and "
            "this export uses none of them. Leave it out, or use --recipe paper."
        )

    def chosen(role: str) -> bool:
        progress.update(f"finding the {role}")
        return role in random

    found = None
    if recipe.generates:
        diffusion = _find_diffusion(recipe, chosen)
        conditioner = (
            generator.random_conditioner()
            if chosen("adapter")
            else generator.find_conditioner(recipe.adapter)
        )
        adapter, config = conditioner.adapter, diffusion.unet_config
        fitted = FoundModel(key_of(adapter.digest, config), lambda: fit_to(adapter.load(), config))
        upscaler = None
        if recipe.upscaler_sides:
            upscaler = (
                generator.random_upscaler(compact=recipe.upscaler.model == turbo.upscaler.model)
                if chosen("upscaler")
                else generator.find_upscaler(recipe.upscaler)
            )
        found = GeneratorModels(diffusion, replace(conditioner, adapter=fitted), upscaler)
    if chosen("encoder"):
        make = partial(random_timm_encoder, recipe.encoder)
        return Models(generator.random_part(recipe.encoder.model, make), found)
    return Models(find_encoder(recipe.encoder), found)


def _tiled(vae: AutoencoderKL) -> AutoencoderKL:
    vae.enable_tiling()
    return vae


def _find_diffusion(recipe: Recipe, is_random: Callable[[str], bool]) -> Diffusion:
    tiny = recipe.vae.model != NONE
    diffusion = (
        generator.random_diffusion()
        if is_random("generator")
        else generator.find_diffusion(recipe.generator.model, vae_weights=not tiny)
    )
    if recipe.generator.size % diffusion.size_multiple:
        raise InputError(
            f"This generator needs a --size that is a multiple of {diffusion.size_multiple} "
            f"(got {recipe.generator.size})."
        )
    if tiny:
        vae = (
            generator.random_part("tiny vae", tiny_vae)
            if is_random("vae")
            else generator.find_tiny_vae(recipe.vae.model, diffusion)
        )
        diffusion = replace(diffusion, vae=vae)
    if recipe.generator.tiled_vae:
        if tiny:
            raise InputError(
                "A tiny VAE needs no tiles. Leave out --tiled-vae, or give --vae none."
            )
        whole = diffusion.vae
        if recipe.generator.size <= (tile := whole.load().tile_sample_min_size):
            raise InputError(
                f"This VAE's tile has {tile} pixels, so --tiled-vae needs a larger --size. Raise "
                "that, or leave it out."
            )
        tiled = FoundModel(key_of(whole.digest, "tiled"), lambda: _tiled(whole.load()))
        diffusion = replace(diffusion, vae=tiled)
    # A merged LoRA changes no shape, so for timing there is nothing to merge.
    if recipe.lora.model != NONE and not is_random("lora"):
        diffusion = replace(diffusion, unet=generator.with_lora(diffusion.unet, recipe.lora))
    return diffusion
