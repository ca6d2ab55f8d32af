"""A Stable Diffusion checkpoint's configs and noise schedule, checked before any download."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
from diffusers import DDIMScheduler
from transformers import CLIPTokenizer

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import (
    V_PREDICTION,
    family_of_class,
    family_of_unet,
    other_family,
)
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


SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
_BETAS = ("beta_start", "beta_end", "beta_schedule")
_LEVELS = ("num_train_timesteps", "prediction_type", "rescale_betas_zero_snr", "set_alpha_to_one")
_DDIM_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")


def find_scheduler(source: ModelSource, pipeline: dict[str, Any]) -> FoundModel[DDIMScheduler]:
    """Find DDIM on the checkpoint's noise levels, whichever sampler the checkpoint names.

    `pipeline` is its `model_index.json`, which names the class if the scheduler's config does not.
    """
    file = source.file(SCHEDULER_CONFIG)
    config = source.read_json(file)
    with source.explaining():
        name = config.get("_class_name") or pipeline.get("scheduler", [None])[-1]
        implied = _implied(source.spec, config, name or DDIMScheduler.__name__)
        scheduler = DDIMScheduler.from_config(
            config,
            **implied,
            clip_sample=False,
            thresholding=False,
            steps_offset=1,
            timestep_spacing="leading",
        )
    if (predicts := scheduler.config.prediction_type) != "epsilon":
        other = f"a model that predicts {predicts}, and not the noise"
        raise other_family(source.spec, V_PREDICTION if predicts == "v_prediction" else other)
    found = source.part([file], lambda: scheduler)
    return found.read_with(implied) if implied else found


def _implied(spec: str, config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the settings that the named class implies, and that DDIM would not assume."""
    kind = getattr(diffusers, name.removeprefix("Flax"), None)
    own, ddim = _defaults(kind) if kind else {}, _defaults(DDIMScheduler)
    unset = config.get("_use_default_values", ())
    stated = {key: value for key, value in config.items() if key not in unset}
    needed = _BETAS if stated.get("trained_betas") is None else ()
    if own and "beta_start" not in own:
        raise other_family(spec, f"a model whose {name} has no schedule of betas")
    if lacking := [key for key in needed if key not in stated | own]:
        raise InputError(
            f"The generator {spec} has no {', '.join(lacking)} in {SCHEDULER_CONFIG}, and the "
            f"defaults of {name} are unknown here. Add them to that file."
        )
    implied = {
        key: own[key]
        for key in (*needed, *_LEVELS)
        if key not in stated and own.get(key, ddim[key]) != ddim[key]
    }
    if needed and kind and (own | stated)["beta_schedule"] not in _DDIM_SCHEDULES:
        betas = kind.from_config(config, rescale_betas_zero_snr=False).betas
        implied["trained_betas"] = betas.tolist()
    return implied


def _defaults(kind: Any) -> dict[str, Any]:
    """Return a class's default arguments. One whose package is not installed shows none."""
    arguments = inspect.signature(kind.__init__).parameters.values()
    return {one.name: one.default for one in arguments if one.default is not one.empty}
