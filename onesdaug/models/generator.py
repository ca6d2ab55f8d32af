"""The networks that make a view, found together and loaded one at a time, in FP32."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DDIMScheduler, UNet2DConditionModel
from spandrel import ImageModelDescriptor, ModelLoader
from transformers import CLIPTextModel, CLIPTokenizer, CLIPVisionModelWithProjection

from onesdaug.bundle.recipe import AdapterRecipe, LoraRecipe, UpscalerRecipe
from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.models.adapter import IpAdapter, load_adapter
from onesdaug.models.architectures import FULL_SIZE, compact_upscaler, real_esrgan_state
from onesdaug.models.lora import merge_lora
from onesdaug.models.sources import FoundModel, ModelSource, refuse_missing

T = TypeVar("T")

# Half-precision files come first: they are half the download.
_DIFFUSERS_FILES = [
    f"diffusion_pytorch_model{ending}" for ending in (".fp16.safetensors", ".safetensors", ".bin")
]
_TRANSFORMERS_FILES = ["model.fp16.safetensors", "model.safetensors", "pytorch_model.bin"]
_TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt", "special_tokens_map.json"]
# Inputs or arithmetic that the denoise graph does not have.
_OTHER_FAMILIES = (
    "addition_embed_type", "center_input_sample", "class_embed_type", "dual_cross_attention",
    "encoder_hid_dim_type", "num_class_embeds", "only_cross_attention", "time_cond_proj_dim",
    "time_embedding_act_fn",
)  # fmt: skip


@dataclass(frozen=True)
class Diffusion:
    """The models of a Stable Diffusion checkpoint, found but not loaded."""

    unet: FoundModel[UNet2DConditionModel]
    vae: FoundModel[AutoencoderKL | AutoencoderTiny]
    text: FoundModel[tuple[CLIPTokenizer, CLIPTextModel]]
    scheduler: FoundModel[DDIMScheduler]
    unet_config: dict[str, Any]
    vae_config: dict[str, Any]

    @property
    def size_multiple(self) -> int:
        """The number that an image's side must be a multiple of, to be halved at every level."""
        configs = self.unet_config, self.vae_config
        return int(2 ** sum(len(config["block_out_channels"]) - 1 for config in configs))


@dataclass(frozen=True)
class Conditioner:
    """The IP-Adapter and its CLIP image encoder, which condition a view on its source image."""

    adapter: FoundModel[IpAdapter]
    image_encoder: FoundModel[CLIPVisionModelWithProjection]


def find_diffusion(spec: str, *, vae_weights: bool = True) -> Diffusion:
    """Find a checkpoint of the Stable Diffusion 1.5 family, and refuse any other.

    Without `vae_weights`, only the VAE's configuration is fetched, and the caller must replace it.
    """
    source = ModelSource(spec, "generator")
    scheduler = source.file("scheduler/scheduler_config.json")
    unet = source.files("unet/", *_DIFFUSERS_FILES)
    vae = (
        source.files("vae/", *_DIFFUSERS_FILES) if vae_weights else [source.file("vae/config.json")]
    )
    text = source.files("text_encoder/", *_TRANSFORMERS_FILES)
    tokenizer = [source.file("tokenizer/tokenizer_config.json")]
    tokenizer += source.optional(*(f"tokenizer/{name}" for name in _TOKENIZER_FILES))
    unet_config, vae_config = (source.part([], partial(_json, f[0])).load() for f in (unet, vae))
    foreign = [name for name in _OTHER_FAMILIES if unet_config.get(name)]
    if unet_config.get("in_channels") != vae_config.get("latent_channels"):
        foreign.append("in_channels")
    if foreign:
        raise InputError(
            f"The generator {spec} is not of the Stable Diffusion 1.5 family: its UNet sets "
            f"{', '.join(foreign)}. Give another --generator."
        )

    def load_text() -> tuple[CLIPTokenizer, CLIPTextModel]:
        names = {file.name for file in tokenizer}
        if "tokenizer.json" not in names and not names >= {"vocab.json", "merges.txt"}:
            raise ValueError("its tokenizer has no tokenizer.json, nor vocab.json and merges.txt")
        return CLIPTokenizer.from_pretrained(tokenizer[0].parent), _load(CLIPTextModel, text)

    return Diffusion(
        unet=source.part(unet, partial(_load, UNet2DConditionModel, unet)),
        vae=source.part(vae, partial(_load, AutoencoderKL, vae)),
        text=source.part(text + tokenizer, load_text),
        scheduler=source.part([scheduler], partial(_load_scheduler, scheduler)),
        unet_config=unet_config,
        vae_config=vae_config,
    )


def find_tiny_vae(spec: str, diffusion: Diffusion) -> FoundModel[AutoencoderTiny]:
    """Find a tiny VAE such as TAESD, and check that its latents are the generator's shape."""
    source = ModelSource(spec, "vae")
    files = source.files("", *_DIFFUSERS_FILES)
    config, own = source.part([], partial(_json, files[0])).load(), diffusion.vae_config
    shape = len(config.get("encoder_block_out_channels", ())), config.get("latent_channels")
    if shape != (len(own["block_out_channels"]), own.get("latent_channels", 4)):
        raise InputError(
            f"The vae {spec} is not an AutoencoderTiny with this generator's latents. For Stable "
            "Diffusion 1.5, give --vae madebyollin/taesd."
        )
    return source.part(files, partial(_load, AutoencoderTiny, files))


def with_lora(
    unet: FoundModel[UNet2DConditionModel], recipe: LoraRecipe
) -> FoundModel[UNet2DConditionModel]:
    """Find the recipe's LoRA, and return a UNet that has it merged in when loaded."""
    source = ModelSource(recipe.model, "lora")
    weights = source.weights(recipe.weights)

    def load() -> UNet2DConditionModel:
        merge_lora(network := unet.load(), weights, recipe.scale)
        return network

    merged = source.part([weights], load)
    return FoundModel(key_of(unet.digest, merged.digest, recipe.scale), merged.load)


def find_conditioner(recipe: AdapterRecipe) -> Conditioner:
    """Find the recipe's IP-Adapter weights and CLIP image encoder."""
    source = ModelSource(recipe.model, "adapter")
    weights = source.file(recipe.weights)
    encoder = source.files(f"{recipe.image_encoder}/", *_TRANSFORMERS_FILES[1:])
    return Conditioner(
        source.part([weights], partial(load_adapter, weights)),
        source.part(encoder, partial(_load, CLIPVisionModelWithProjection, encoder)),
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


def random_diffusion() -> Diffusion:
    """Return Stable Diffusion 1.5's networks with random weights, which need no download."""

    def text() -> tuple[CLIPTokenizer, CLIPTextModel]:
        tokenizer, encoder = FULL_SIZE.text()
        return tokenizer, encoder.eval()

    return Diffusion(
        unet=random_part("unet", lambda: FULL_SIZE.unet().eval()),
        vae=random_part("vae", lambda: FULL_SIZE.vae().eval()),
        text=random_part("text", text),
        scheduler=random_part("scheduler", FULL_SIZE.scheduler),
        unet_config=FULL_SIZE.unet_config,
        vae_config=FULL_SIZE.vae_config,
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


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _load(kind: Any, files: list[Path]) -> Any:
    """Load exactly the weights file that was digested, in FP32, whatever lies beside it."""
    weights = files[1]
    model, info = kind.from_pretrained(
        weights.parent,
        variant="fp16" if ".fp16." in weights.name else None,
        use_safetensors=weights.suffix == ".safetensors",
        output_loading_info=True,
        dtype=torch.float32,
    )
    refuse_missing(info["missing_keys"])
    return model.eval()


def _load_scheduler(path: Path) -> DDIMScheduler:
    """Load DDIM on the checkpoint's noise levels, whichever sampler the checkpoint names."""
    scheduler = DDIMScheduler.from_config(
        _json(path),
        clip_sample=False,
        thresholding=False,
        steps_offset=1,
        timestep_spacing="leading",
    )
    if scheduler.config.prediction_type != "epsilon":
        raise ValueError(f"its UNet predicts {scheduler.config.prediction_type}, and not the noise")
    return scheduler
