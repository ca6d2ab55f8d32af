"""The networks that make a view, found together and loaded one at a time, in FP32."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DDIMScheduler, UNet2DConditionModel
from spandrel import ImageModelDescriptor, ModelLoader
from transformers import CLIPTextModel, CLIPTokenizer, CLIPVisionModelWithProjection

from onesdaug.bundle.recipe import AdapterRecipe, LoraRecipe, UpscalerRecipe, load_recipe
from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.models.adapter import IpAdapter, load_adapter
from onesdaug.models.architectures import FULL_SIZE, compact_upscaler, real_esrgan_state
from onesdaug.models.diffusion.configs import (
    DiffusionConfigs,
    load_tokenizer,
    read_configs,
    tokenizer_files,
)
from onesdaug.models.diffusion.single_file import SingleFile
from onesdaug.models.file_names import TRANSFORMERS_FILES, half_names
from onesdaug.models.lora import PEFT_CONFIG, merge_lora, read_lora
from onesdaug.models.pretrained.strict import load_strictly
from onesdaug.models.pretrained.variants import choose_files, find_diffusers_model
from onesdaug.models.sources import FoundModel, ModelSource

log = logging.getLogger(__name__)
T = TypeVar("T")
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
    source = ModelSource(recipe.model, "lora")
    others = _OTHER_LORA_FILES if recipe.weights == LoraRecipe().weights else ()
    weights = source.weights(recipe.weights, *others)
    source.first(str(PurePosixPath(recipe.weights).with_name(PEFT_CONFIG)))  # Fetched beside it.
    with source.explaining():
        with torch.device("meta"):
            bare = UNet2DConditionModel.from_config(unet_config)
        layers = read_lora(bare, weights)
    configured = {name: layer.alpha for name, layer in layers.items() if layer.from_config}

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


def random_part(name: str, make: Callable[[], T]) -> FoundModel[T]:
    """Return a `FoundModel` of random weights, whose digest is of its name and torch's version."""
    return FoundModel(f"random-{key_of(name, torch.__version__)}", make)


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
