"""The configuration of a Stable Diffusion checkpoint, which is checked before any download."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import DDIMScheduler
from transformers import CLIPTokenizer

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import family_of_class, family_of_unet, other_family
from onesdaug.models.diffusion.schedules import SCHEDULER_CONFIG, find_scheduler
from onesdaug.models.sources import FoundModel, ModelSource

_TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt", "special_tokens_map.json"]


@dataclass(frozen=True)
class DiffusionConfigs:
    """What a checkpoint is apart from its weights: its UNet's and VAE's configs, and its noise."""

    unet: dict[str, Any]
    vae: dict[str, Any]
    scheduler: FoundModel[DDIMScheduler]

    @property
    def size_multiple(self) -> int:
        """The number that an image's side must be a multiple of, to be halved at every level."""
        return int(2 ** sum(len(one["block_out_channels"]) - 1 for one in (self.unet, self.vae)))


def read_configs(source: ModelSource) -> DiffusionConfigs:
    """Read the configs of a diffusers folder, and refuse one that the denoise graph cannot run."""
    index = source.first("model_index.json")
    pipeline = source.read_json(index) if index else {}
    kind, unet_file = pipeline.get("_class_name"), source.first("unet/config.json")
    if family := family_of_class(kind):
        raise other_family(source.spec, family)
    if not unet_file:
        if transformer := source.first("transformer/config.json"):
            kind = source.read_json(transformer).get("_class_name", kind)
        if kind and "unet" not in pipeline:
            raise other_family(source.spec, family_of_class(kind) or f"a {kind}, with no UNet")
        _refuse_loose_files(source)
        source.file(SCHEDULER_CONFIG)
    unet = source.read_json(unet_file or source.file("unet/config.json"))
    vae_file = source.first("vae/config.json")
    if family := family_of_unet(unet, source.read_json(vae_file) if vae_file else {}):
        raise other_family(source.spec, family)
    scheduler = find_scheduler(source, pipeline)
    vae = source.read_json(vae_file or source.file("vae/config.json"))
    return DiffusionConfigs(unet, vae, scheduler)


def _refuse_loose_files(source: ModelSource) -> None:
    """Refuse a folder of single-file checkpoints, naming those that could be given."""
    if source.local and not (source.local / "config.json").exists():
        loose = [f.name for f in source.local.iterdir() if f.suffix in (".safetensors", ".ckpt")]
        if loose:
            raise InputError(
                f"The generator {source.spec} is not a diffusers folder. Give --generator the "
                f"path of one checkpoint in it: {', '.join(sorted(loose)[:10])}."
            )


def tokenizer_files(source: ModelSource) -> list[Path]:
    """Return the files of a diffusers folder's tokenizer, with its config first."""
    files = [source.file("tokenizer/tokenizer_config.json")]
    return files + source.optional(*(f"tokenizer/{name}" for name in _TOKENIZER_FILES))


def load_tokenizer(files: list[Path]) -> CLIPTokenizer:
    """Load a tokenizer. Without its vocabulary, transformers would build an empty one."""
    names = {file.name for file in files}
    if "tokenizer.json" not in names and not names >= {"vocab.json", "merges.txt"}:
        raise ValueError("its tokenizer has no tokenizer.json, nor vocab.json and merges.txt")
    return CLIPTokenizer.from_pretrained(files[0].parent)
