"""Finding the models that generate views, and refusing those that cannot work together.

They are found together, and loaded one at a time in FP32.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DDIMScheduler, UNet2DConditionModel
from spandrel import ImageModelDescriptor, ModelLoader
from transformers import CLIPTextModel, CLIPTokenizer, CLIPVisionModelWithProjection

from onesdaug import progress
from onesdaug.bundle.recipe import (
    NONE,
    AdapterRecipe,
    LoraRecipe,
    Recipe,
    UpscalerRecipe,
    load_recipe,
)
from onesdaug.errors import InputError, require
from onesdaug.files import key_of
from onesdaug.models.diffusion import families
from onesdaug.models.diffusion.adapter import IpAdapter, fit_to, load_adapter
from onesdaug.models.diffusion.architectures import (
    FULL_SIZE,
    compact_upscaler,
    real_esrgan_state,
    tiny_vae,
)
from onesdaug.models.diffusion.configs import (
    DiffusionConfigs,
    load_tokenizer,
    read_configs,
    tokenizer_files,
)
from onesdaug.models.diffusion.lora import PEFT_CONFIG, add_lora, merge_lora
from onesdaug.models.diffusion.single_file import SingleFile
from onesdaug.models.diffusion.vaes import OtherVae
from onesdaug.models.sources import TRANSFORMERS_FILES, FoundModel, ModelSource, half_names
from onesdaug.models.weights import choose_files, find_diffusers_model, load_strictly, random_part

log = logging.getLogger(__name__)
_OTHER_LORA_FILES = ("pytorch_lora_weights.bin", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Diffusion:
    """The models of a Stable Diffusion checkpoint, found but not loaded."""

    unet: FoundModel[UNet2DConditionModel]
    vae: FoundModel[AutoencoderKL | AutoencoderTiny]
    text: FoundModel[tuple[CLIPTokenizer, CLIPTextModel]]
    scheduler: FoundModel[DDIMScheduler]


@dataclass(frozen=True)
class Conditioner:
    """The IP-Adapter and its CLIP image encoder, which condition a view on its source image."""

    adapter: FoundModel[IpAdapter]
    image_encoder: FoundModel[CLIPVisionModelWithProjection]


class GeneratorCheckpoint:
    """A diffusers folder or a single file of the Stable Diffusion 1.5 family.

    Creating one reads its `configs`, and refuses any other family. `find` fetches its weights.
    """

    def __init__(self, spec: str, config: str | None = None) -> None:
        self._source = ModelSource(spec, "generator")
        self._file = SingleFile(self._source, config) if self._source.is_one_file else None
        self.configs = self._file.configs if self._file else read_configs(self._source)
        if config and not self._file:
            raise InputError(
                f"--generator-config is for a single-file checkpoint, and {spec} has configs of "
                "its own. Leave it out."
            )

    def find(self, *, prompted: bool = True) -> Diffusion:
        """Find the models, downloading any that is not cached.

        `prompted` says whether any prompt has words, which a single file needs a vocabulary for.
        """
        source, scheduler = self._source, self.configs.scheduler
        if self._file:
            unet, vae, text = self._file.find(prompted=prompted)
            return Diffusion(unet, vae, text, scheduler)
        tokenizer = tokenizer_files(source)
        unet = find_diffusers_model(UNet2DConditionModel, source, "unet/")
        vae = find_diffusers_model(AutoencoderKL, source, "vae/")
        files = choose_files(source, "text_encoder/", TRANSFORMERS_FILES)

        def load_text() -> tuple[CLIPTokenizer, CLIPTextModel]:
            return load_tokenizer(tokenizer), load_strictly(CLIPTextModel, source, files[1])

        return Diffusion(unet, vae, source.part(files + tokenizer, load_text), scheduler)


def find_diffusion(spec: str) -> Diffusion:
    """Find a checkpoint of the Stable Diffusion 1.5 family, and refuse any other."""
    return GeneratorCheckpoint(spec).find()


def find_lora(
    recipe: LoraRecipe, unet_config: dict[str, Any]
) -> Callable[[FoundModel[UNet2DConditionModel]], FoundModel[UNet2DConditionModel]]:
    """Find the recipe's LoRA and check that it fits. Return the function that merges it."""
    require("export", "Merging a LoRA", also=("peft",))
    source = ModelSource(recipe.model, "lora")
    others = _OTHER_LORA_FILES if recipe.weights == LoraRecipe().weights else ()
    weights = source.weights(recipe.weights, *others)
    source.first(str(PurePosixPath(recipe.weights).with_name(PEFT_CONFIG)))  # Fetched beside it.
    with source.explaining():
        with torch.device("meta"):
            bare = UNet2DConditionModel.from_config(unet_config)
        configured = add_lora(bare, weights)

    def merged_into(unet: FoundModel[UNet2DConditionModel]) -> FoundModel[UNet2DConditionModel]:
        def load() -> UNet2DConditionModel:
            merge_lora(network := unet.load(), weights, recipe.scale)
            return network

        merged = source.part([weights], load)
        merged = merged.read_with(configured) if configured else merged
        return FoundModel(key_of(unet.digest, merged.digest, recipe.scale), merged.load)

    return merged_into


def find_adapter(recipe: AdapterRecipe) -> FoundModel[IpAdapter]:
    """Find the recipe's IP-Adapter weights, in a folder or as a single file."""
    source = ModelSource(recipe.model, "adapter")
    name = PurePosixPath(recipe.model if source.is_url else recipe.weights).name
    if not source.local and "sdxl" in name.lower():
        raise InputError(
            f"The adapter {name} was made for SDXL. Give one for Stable Diffusion 1.5, such as "
            "--adapter-weights models/ip-adapter_sd15.safetensors."
        )
    weights = source.weights(recipe.weights)
    return source.part([weights], partial(load_adapter, weights))


def find_image_encoder(recipe: AdapterRecipe) -> FoundModel[CLIPVisionModelWithProjection]:
    """Find the CLIP image encoder that feeds the recipe's IP-Adapter.

    For a single-file adapter, that is the folder beside the file, or else the published one.
    """
    source, folder = ModelSource(recipe.model, "adapter"), f"{recipe.image_encoder}/"
    given = Path(recipe.image_encoder)
    if given.is_absolute():
        source, folder = ModelSource(str(given), "image-encoder"), ""
    elif source.is_one_file:
        near = [source.local.parent / name for name in (given, given.name) if source.local]
        beside = next((str(path) for path in near if path.is_dir()), None)
        spec, folder = (beside, "") if beside else (load_recipe("paper").adapter.model, folder)
        source = ModelSource(spec, "image-encoder")
    if source.role != "adapter":
        log.info(f"adapter: image encoder from {source.spec}/{folder}")
    files = source.files(folder, *TRANSFORMERS_FILES, *half_names(TRANSFORMERS_FILES))
    return source.part(
        files, partial(load_strictly, CLIPVisionModelWithProjection, source, files[1])
    )


def find_upscaler(recipe: UpscalerRecipe) -> FoundModel[ImageModelDescriptor]:
    """Find the recipe's upscaler, which may be any RGB model that spandrel loads."""
    source = ModelSource(recipe.model, "upscaler")
    weights = source.weights(recipe.weights)

    def load() -> ImageModelDescriptor:
        upscaler = ModelLoader().load_from_file(weights)
        if not isinstance(upscaler, ImageModelDescriptor) or upscaler.input_channels != 3:
            raise ValueError("it does not take one RGB image")
        return upscaler.float().eval()

    return source.part([weights], load)


def random_configs() -> DiffusionConfigs:
    """Return the configs of `random_diffusion`."""
    scheduler = random_part("scheduler", FULL_SIZE.scheduler)
    return DiffusionConfigs(FULL_SIZE.unet_config, FULL_SIZE.vae_config, scheduler)


def random_diffusion() -> Diffusion:
    """Return Stable Diffusion 1.5's networks with random weights, which need no download."""

    def text() -> tuple[CLIPTokenizer, CLIPTextModel]:
        tokenizer, encoder = FULL_SIZE.text()
        return tokenizer, encoder.eval()

    return Diffusion(
        unet=random_part("unet", lambda: FULL_SIZE.unet().eval()),
        vae=random_part("vae", lambda: FULL_SIZE.vae().eval()),
        text=random_part("text", text),
        scheduler=random_configs().scheduler,
    )


def random_conditioner() -> Conditioner:
    """Return a full-size IP-Adapter and CLIP image encoder with random weights."""
    return Conditioner(
        random_part("adapter", FULL_SIZE.adapter),
        random_part("image encoder", lambda: FULL_SIZE.image_encoder().eval()),
    )


def random_upscaler(*, compact: bool = False) -> FoundModel[ImageModelDescriptor]:
    """Return Real-ESRGAN x4plus, or the compact general-x4v3, with random weights."""

    def load() -> Any:
        state = (
            compact_upscaler().state_dict() if compact else real_esrgan_state(FULL_SIZE.upscaler())
        )
        return ModelLoader().load_from_state_dict(state).eval()

    return random_part("compact upscaler" if compact else "upscaler", load)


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
    configs = checkpoint.configs if checkpoint else random_configs()
    _check_configs(recipe, configs, random)

    progress.update("finding the adapter")
    stand_in = random_conditioner() if "adapter" in random else None
    adapter = stand_in.adapter if stand_in else find_adapter(recipe.adapter)
    fitted = _fitted(adapter, configs)
    if not stand_in:
        fitted.load()
    merge = None
    # A merged LoRA changes no shape, so for timing there is nothing to merge.
    if recipe.lora.model != NONE and "lora" not in random:
        progress.update("finding the lora")
        merge = find_lora(recipe.lora, configs.unet)

    progress.update("finding the generator")
    diffusion = _find_diffusion(recipe, checkpoint, configs, random)
    if merge:
        diffusion = replace(diffusion, unet=merge(diffusion.unet))
    progress.update("finding the image encoder")
    clip = stand_in.image_encoder if stand_in else find_image_encoder(recipe.adapter)
    upscaler = None
    if recipe.upscaler_sides:
        progress.update("finding the upscaler")
        compact = recipe.upscaler.model == load_recipe("turbo").upscaler.model
        upscaler = (
            random_upscaler(compact=compact)
            if "upscaler" in random
            else find_upscaler(recipe.upscaler)
        )
    return GeneratorModels(diffusion, Conditioner(fitted, clip), upscaler)


def _check_configs(recipe: Recipe, configs: DiffusionConfigs, random: Collection[str]) -> None:
    """Refuse a recipe whose models cannot work with a generator of these configs."""
    context = configs.unet.get("cross_attention_dim")
    if isinstance(context, int) and (family := families.BY_CONTEXT.get(context)) == families.SD2:
        # Its noise-predicting form runs, but only with an adapter that was trained for it.
        own = recipe.adapter.model != load_recipe("paper").adapter.model
        if not own or find_adapter(recipe.adapter).load().context != context:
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
        diffusion = random_diffusion()
    if "vae" in random:
        diffusion = replace(diffusion, vae=random_part("tiny vae", tiny_vae))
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
