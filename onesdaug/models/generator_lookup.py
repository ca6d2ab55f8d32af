"""Finding the models that generate views, and refusing those that cannot work together."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from diffusers import AutoencoderKL
from spandrel import ImageModelDescriptor

from onesdaug import progress
from onesdaug.bundle.recipe import NONE, Recipe, load_recipe
from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.models import generator
from onesdaug.models.adapter import IpAdapter, fit_to
from onesdaug.models.architectures import tiny_vae
from onesdaug.models.diffusion import families
from onesdaug.models.diffusion.configs import DiffusionConfigs
from onesdaug.models.diffusion.vaes import OtherVae
from onesdaug.models.generator import Conditioner, Diffusion, GeneratorCheckpoint
from onesdaug.models.sources import FoundModel


@dataclass(frozen=True)
class GeneratorModels:
    """The models that generate views: diffusion, image conditioning and any upscaler."""

    diffusion: Diffusion
    conditioner: Conditioner
    upscaler: FoundModel[ImageModelDescriptor] | None


def find_generator(recipe: Recipe, random: Collection[str]) -> GeneratorModels:
    """Find the models that generate views. Those whose roles are in `random` are stand-ins."""
    settings, checkpoint = recipe.generator, None
    if "generator" not in random:
        checkpoint = GeneratorCheckpoint(settings.model, settings.config)
    configs = checkpoint.configs if checkpoint else generator.random_configs()
    _check_configs(recipe, configs, random)

    progress.update("finding the adapter")
    stand_in = generator.random_conditioner() if "adapter" in random else None
    adapter = stand_in.adapter if stand_in else generator.find_adapter(recipe.adapter)
    fitted = _fitted(adapter, configs)
    if not stand_in:
        fitted.load()
    merge = None
    # A merged LoRA changes no shape, so for timing there is nothing to merge.
    if recipe.lora.model != NONE and "lora" not in random:
        progress.update("finding the lora")
        merge = generator.find_lora(recipe.lora, configs.unet)

    progress.update("finding the generator")
    diffusion = _find_diffusion(recipe, checkpoint, configs, random)
    if merge:
        diffusion = replace(diffusion, unet=merge(diffusion.unet))
    progress.update("finding the image encoder")
    clip = stand_in.image_encoder if stand_in else generator.find_image_encoder(recipe.adapter)
    upscaler = None
    if recipe.upscaler_sides:
        progress.update("finding the upscaler")
        compact = recipe.upscaler.model == load_recipe("turbo").upscaler.model
        upscaler = (
            generator.random_upscaler(compact=compact)
            if "upscaler" in random
            else generator.find_upscaler(recipe.upscaler)
        )
    return GeneratorModels(diffusion, Conditioner(fitted, clip), upscaler)


def _check_configs(recipe: Recipe, configs: DiffusionConfigs, random: Collection[str]) -> None:
    """Refuse a recipe whose models cannot work with a generator of these configs."""
    context = configs.unet.get("cross_attention_dim")
    if isinstance(context, int) and (family := families.BY_CONTEXT.get(context)) == families.SD2:
        # Its noise-predicting form runs, but only with an adapter that was trained for it.
        own = recipe.adapter.model != load_recipe("paper").adapter.model
        if not own or generator.find_adapter(recipe.adapter).load().context != context:
            what = f"{family}, which the adapter was not made for"
            raise families.other_family(recipe.generator.model, what)
    if recipe.generator.size % configs.size_multiple:
        raise InputError(
            f"This generator needs a --size that is a multiple of {configs.size_multiple} "
            f"(got {recipe.generator.size})."
        )
    if recipe.vae.model != NONE:
        is_tiny = "vae" in random or OtherVae(recipe.vae.model, configs.vae).is_tiny
        if is_tiny and recipe.generator.tiled_vae:
            raise InputError(
                "A tiny VAE needs no tiles. Leave out --tiled-vae, or give --vae none."
            )


def _fitted(adapter: FoundModel[IpAdapter], configs: DiffusionConfigs) -> FoundModel[IpAdapter]:
    digest = key_of(adapter.digest, configs.unet)
    return FoundModel(digest, lambda: fit_to(adapter.load(), configs.unet))


def _tiled(vae: AutoencoderKL) -> AutoencoderKL:
    vae.enable_tiling()
    return vae


def _find_diffusion(
    recipe: Recipe,
    checkpoint: GeneratorCheckpoint | None,
    configs: DiffusionConfigs,
    random: Collection[str],
) -> Diffusion:
    settings = recipe.generator
    if checkpoint:
        diffusion = checkpoint.find(prompted=bool(settings.prompt + settings.negative_prompt))
    else:
        diffusion = generator.random_diffusion()
    if "vae" in random:
        diffusion = replace(diffusion, vae=generator.random_part("tiny vae", tiny_vae))
    elif recipe.vae.model != NONE:
        other = OtherVae(recipe.vae.model, configs.vae)
        diffusion = replace(diffusion, vae=other.find(diffusion.vae if checkpoint else None))
    if settings.tiled_vae:
        whole = diffusion.vae
        if settings.size <= (tile := whole.load().tile_sample_min_size):
            raise InputError(
                f"This VAE's tile has {tile} pixels, so --tiled-vae needs a larger --size. Raise "
                "that, or leave it out."
            )
        tiled = FoundModel(key_of(whole.digest, "tiled"), lambda: _tiled(whole.load()))
        diffusion = replace(diffusion, vae=tiled)
    return diffusion
