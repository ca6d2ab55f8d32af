"""A VAE that takes the place of a generator's own, and the checks that it has the same latents."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from torch import Tensor

from onesdaug.engines.compare import relative_error
from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import square
from onesdaug.inputs.samples import photos
from onesdaug.models.diffusion.families import family_of_vae
from onesdaug.models.diffusion.single_file import load_vae
from onesdaug.models.sources import FoundModel, ModelSource
from onesdaug.models.weights import find_diffusers_model

Vae: TypeAlias = AutoencoderKL | AutoencoderTiny
_LATENT_SIDE = 16
_RECOGNISABLE = 0.5
"""The relative error up to which a decoded picture still looks like the photo."""


class OtherVae:
    """An `AutoencoderKL` or a tiny VAE from `--vae`: a hub id, a folder or a single file.

    Creating one refuses a VAE whose config does not fit `own`, the config of the generator's VAE.
    A single file has no config, and is read with that one.
    """

    def __init__(self, spec: str, own: Mapping[str, Any]) -> None:
        self._source = source = ModelSource(spec, "vae")
        self._folder, self._config = "", dict(own)
        if not (family := family_of_vae(spec, {})) and not source.is_one_file:
            # A whole pipeline keeps its VAE in a folder of that name.
            self._folder = "vae/" if source.first("model_index.json") else ""
            self._config = source.read_json(source.file(f"{self._folder}config.json"))
            family = family_of_vae(spec, self._config)
        if family:
            raise self._other_latents(f"it was made for {family}")
        self.is_tiny = "encoder_block_out_channels" in self._config
        if _latent_form(self._config) != _latent_form(own):
            channels, shrinks = _latent_form(own)
            raise self._other_latents(
                f"it must be an AutoencoderKL or an AutoencoderTiny with {channels} latent "
                f"channels at 1/{shrinks} of the picture's side"
            )

    def find(self, own: FoundModel[Vae] | None) -> FoundModel[Vae]:
        """Find its weights, and check that it decodes the latents of the generator's `own` VAE.

        A generator with random weights has no latents to agree with, and gives None.
        """
        source = self._source
        if source.is_one_file:
            file = source.weights()
            found = source.part([file], partial(load_vae, source, file, self._config))
            found = found.read_with(self._config)
        else:
            kind = AutoencoderTiny if self.is_tiny else AutoencoderKL
            found = find_diffusers_model(kind, source, self._folder)
        if own and _has_other_latents(found.load(), own.load()):
            raise self._other_latents(
                "it restores a photo from its own latents and not from the generator's, as a VAE "
                "for SDXL does"
            )
        return found

    def _other_latents(self, cause: str) -> InputError:
        return InputError(
            f"The vae {self._source.spec} does not have this generator's latents: {cause}. For "
            "Stable Diffusion 1.5, give --vae stabilityai/sd-vae-ft-mse or madebyollin/taesd."
        )


def _latent_form(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return a VAE's number of latent channels, and the factor by which it shrinks a side."""
    widths = config.get("encoder_block_out_channels") or config.get("block_out_channels", [0])
    return config.get("latent_channels", 4), 2 ** (len(widths) - 1)


def _latents(vae: Vae, pixels: Tensor) -> Tensor:
    encoded = vae.encode(pixels)
    latents = encoded.latents if isinstance(vae, AutoencoderTiny) else encoded.latent_dist.mean
    return latents * vae.config.scaling_factor


@torch.no_grad()
def _has_other_latents(vae: Vae, own: Vae) -> bool:
    """Return whether `vae` restores a photo from its own latents, and far worse from `own`'s.

    The photo is first put through `own`, which matters if that knows only some kinds of picture.
    """
    photo = square(load_image(photos()[0]), _LATENT_SIDE * _latent_form(own.config)[1])
    expected = torch.tensor(photo.astype(np.float32)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = own.decode(_latents(own, expected) / own.config.scaling_factor).sample

    def error(encoder: Vae) -> float:
        restored = vae.decode(_latents(encoder, expected) / vae.config.scaling_factor).sample
        return relative_error(restored.numpy(), expected.numpy())

    alone = error(vae)
    return alone < _RECOGNISABLE and error(own) > 2 * max(alone, _RECOGNISABLE / 2)
