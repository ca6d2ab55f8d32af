"""A whole Stable Diffusion 1.5 checkpoint in one file, with the weight names of the original code.

Such a file has no configs and no tokenizer. diffusers' converters rename its weights.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders.single_file_utils import (
    convert_ldm_clip_checkpoint,
    convert_ldm_unet_checkpoint,
    convert_ldm_vae_checkpoint,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.models.diffusion.architectures import FULL_SIZE
from onesdaug.models.diffusion.configs import (
    DiffusionConfigs,
    load_tokenizer,
    read_configs,
    tokenizer_files,
)
from onesdaug.models.diffusion.families import V_PREDICTION, family_of_shapes, other_family
from onesdaug.models.sources import FoundModel, ModelSource
from onesdaug.models.weights import STABLE_DIFFUSION, LoadReport, load_metadata, load_tensors

log = logging.getLogger(__name__)
_FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
_SPECIAL_TOKENS = {"<|startoftext|>": 49406, "<|endoftext|>": 49407}


class SingleFile:
    """A single-file checkpoint, with the configs of a diffusers folder or of the published model.

    Creating one refuses any other family, from the file's header where it has one.
    """

    def __init__(self, source: ModelSource, config: str | None) -> None:
        self._source = source
        self._folder = ModelSource(config or STABLE_DIFFUSION, "generator-config")
        if header := source.remote_header():
            metadata = header.pop("__metadata__", {})
            self._check({name: entry["shape"] for name, entry in header.items()}, metadata)
        self._path = source.weights()
        with source.explaining():
            shapes = {name: value.shape for name, value in _state(self._path).items()}
            self._check(shapes, load_metadata(self._path))
        self._check_original_config(self._path.with_suffix(".yaml"))
        self._published = self._folder.spec == STABLE_DIFFUSION and not self._folder.local
        if not self._published:
            self.configs = read_configs(self._folder)
        elif shapes[_FIRST_LAYER][0] == FULL_SIZE.unet_config["block_out_channels"][0]:
            scheduler = FoundModel(key_of(STABLE_DIFFUSION), FULL_SIZE.scheduler)
            self.configs = DiffusionConfigs(FULL_SIZE.unet_config, FULL_SIZE.vae_config, scheduler)
        else:
            raise InputError(
                f"The generator {source.spec} does not have the sizes of Stable Diffusion 1.5, and "
                "a single file does not record its architecture. Give --generator-config a "
                "diffusers folder or hub id of the same architecture. Its weights are not read."
            )
        log.info(f"generator: weights from {self._path.name}, configs from {self._folder.spec}")

    def find(
        self, *, prompted: bool
    ) -> tuple[
        FoundModel[UNet2DConditionModel],
        FoundModel[AutoencoderKL],
        FoundModel[tuple[CLIPTokenizer, CLIPTextModel]],
    ]:
        """Return the UNet, the VAE and the text model. `prompted` says if any prompt has words."""
        source, configs = self._source, self.configs
        tokenizer = tokenizer_files(self._folder) if prompted or not self._published else []
        text_config, own_files = FULL_SIZE.text_config, []
        if not self._published:
            own_files = [self._folder.file("text_encoder/config.json"), *tokenizer]
            text_config = self._folder.read_json(own_files[0])

        def unet() -> UNet2DConditionModel:
            with init_empty_weights():
                network = UNet2DConditionModel.from_config(configs.unet)
            state = convert_ldm_unet_checkpoint(_state(self._path), network.config)
            return _filled(network, state, source, self._path)

        def vae() -> AutoencoderKL:
            return load_vae(source, self._path, configs.vae)

        def text() -> tuple[CLIPTokenizer, CLIPTextModel]:
            with init_empty_weights():
                network = CLIPTextModel(CLIPTextConfig.from_dict(dict(text_config)))
            # Both the checkpoints and the versions of transformers differ in having this prefix.
            prefix = "text_model." if hasattr(network, "text_model") else ""
            state = convert_ldm_clip_checkpoint(_state(self._path))
            state = {prefix + name.removeprefix("text_model."): v for name, v in state.items()}
            state.pop(f"{prefix}text_projection.weight", None)
            words = load_tokenizer(tokenizer) if tokenizer else _tokenizer_without_words()
            return words, _filled(network, state, source, self._path)

        whole = source.part([self._path, *own_files], lambda: None).digest
        explained = source.explaining()
        return (
            FoundModel(key_of(whole, "unet", configs.unet), explained(unet)),
            FoundModel(key_of(whole, "vae", configs.vae), explained(vae)),
            FoundModel(key_of(whole, "text"), explained(text)),
        )

    def _check(self, shapes: Mapping[str, Sequence[int]], metadata: Mapping[str, str]) -> None:
        spec = self._source.spec
        if any(re.search(r"lora[._](down|A)\b", name) for name in shapes):
            raise InputError(f"The generator {spec} is a LoRA. Give it to --lora.")
        if family := family_of_shapes(shapes):
            raise other_family(spec, family)
        if metadata.get("modelspec.prediction_type") == "v":
            raise other_family(spec, V_PREDICTION)
        if _FIRST_LAYER not in shapes:
            raise InputError(
                f"The generator {spec} is not a whole Stable Diffusion checkpoint: it has no "
                f"{_FIRST_LAYER}. For a model in diffusers' layout, give --generator the folder "
                "that holds unet, vae and text_encoder."
            )

    def _check_original_config(self, file: Path) -> None:
        """Refuse v-prediction, which many checkpoints state only in a YAML file beside them."""
        text = file.read_text("utf-8", "replace") if file.is_file() else ""
        if re.search(r"""(?m)^\s*parameterization:\s*["']?v\b""", text):
            raise other_family(self._source.spec, V_PREDICTION)


def load_vae(source: ModelSource, path: Path, config: Mapping[str, Any]) -> AutoencoderKL:
    """Load the VAE of a whole checkpoint, or a file that is one, in either layout of names."""
    levels, state = len(config["block_out_channels"]), _state(path)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
    }
    with init_empty_weights():
        network = AutoencoderKL.from_config(blocks | dict(config))
    if any(name.endswith("encoder.mid.block_1.conv1.weight") for name in state):
        state = convert_ldm_vae_checkpoint(state, network.config)
    else:  # The attention's weights may have the names of 2022, as those of sd-vae-ft-mse do.
        network._fix_state_dict_keys_on_load(state)
    return _filled(network, state, source, path)


def _state(path: Path) -> dict[str, torch.Tensor]:
    state = load_tensors(path, lazily=True)
    while "state_dict" in state:
        state = state["state_dict"]
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _filled(
    network: Any, state: Mapping[str, torch.Tensor], source: ModelSource, path: Path
) -> Any:
    wanted = {name: value.shape for name, value in network.state_dict().items()}
    mismatched = [
        (name, state[name].shape, shape)
        for name, shape in wanted.items()
        if name in state and state[name].shape != shape
    ]
    report = LoadReport(wanted.keys() - state.keys(), state.keys() - wanted.keys(), mismatched)
    report.check(source, path, allow_extra=False)
    copies = {name: state[name].to(torch.float32, copy=True) for name in wanted}
    network.load_state_dict(copies, assign=True)
    return network.eval()


def _tokenizer_without_words() -> CLIPTokenizer:
    """Return CLIP's tokenizer for the empty prompt alone, which needs no download."""
    return CLIPTokenizer(vocab=dict(_SPECIAL_TOKENS), merges=[], model_max_length=77)
