"""The graphs, as torch modules. Those of the UNet are in `denoising`.

Pictures cross between graphs as (batch, side, side, 3) bytes and latents as FP32. Only the
networks, which are a graph's child modules, run in FP16. The arithmetic around them stays in FP32
and is elementwise, because FP32 matrix products are unreliable in TensorRT-RTX on Turing.

The last output of each graph is its health: a mean taken before any clamp or cast to bytes, either
of which would hide a NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.models.diffusion.adapter import IpAdapter
from onesdaug.models.encoders.networks import Encoder
from onesdaug.models.encoders.text_towers import TextTower

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tiling:
    """How a VAE splits a square image into overlapping tiles."""

    pixels: int = 0
    latents: int = 0
    """A tile's side in latents, as `pixels` is in pixels. At 0 the image is not split."""
    overlap: float = 0.0

    @classmethod
    def of(cls, vae: AutoencoderKL | AutoencoderTiny) -> Tiling:
        """Return the tiling that diffusers uses for this VAE, which may be no splitting at all."""
        if not vae.use_tiling:
            return cls()
        return cls(vae.tile_sample_min_size, vae.tile_latent_min_size, vae.tile_overlap_factor)

    def encode(self, network: Network, picture: Tensor) -> Tensor:
        """Run the VAE's encoder on each tile of `picture`, and blend the results."""
        return self._run(network, picture, self.pixels, self.latents)

    def decode(self, network: Network, latents: Tensor) -> Tensor:
        """Run the VAE's decoder on each tile of `latents`, and blend the results."""
        return self._run(network, latents, self.latents, self.pixels)

    def _run(self, network: Network, square: Tensor, before: int, after: int) -> Tensor:
        if not before:
            return network(square)
        starts = range(0, square.shape[2], int(before * (1 - self.overlap)))
        seam = int(after * self.overlap)
        rows: list[list[Tensor]] = []
        for top in starts:
            row: list[Tensor] = []
            for column, left in enumerate(starts):
                tile = network(square[:, :, top : top + before, left : left + before])
                tile = _faded(rows[-1][column], tile, seam, 2) if rows else tile
                row.append(_faded(row[-1], tile, seam, 3) if row else tile)
            rows.append(row)
        kept = slice(after - seam)
        return torch.cat([torch.cat([t[:, :, kept, kept] for t in row], 3) for row in rows], 2)


def _faded(earlier: Tensor, tile: Tensor, seam: int, axis: int) -> Tensor:
    """Return `tile`, with its start along `axis` faded in from the end of `earlier`."""
    length = tile.shape[axis]
    seam = min(seam, length, earlier.shape[axis])
    ramp = (torch.arange(seam) / seam).view(-1, *[1] * (3 - axis))
    ending = earlier.narrow(axis, earlier.shape[axis] - seam, seam)
    start = ending * (1 - ramp) + tile.narrow(axis, 0, seam) * ramp
    if seam == length:
        return start
    return torch.cat([start, tile.narrow(axis, seam, length - seam)], axis)


class GraphModule(nn.Module):
    """A torch module that is exported as one ONNX graph."""

    outputs: tuple[str, ...]
    """The names of the outputs, apart from the health, which always comes last."""
    shared: ClassVar[tuple[str, ...]] = ()
    """Inputs that have no batch axis."""
    branched: ClassVar[tuple[str, ...]] = ()
    """Tensors that have an axis of guidance branches, after that of the batch."""
    compute = torch.float32
    """The floating-point type that the networks take."""
    masked = True
    """Whether its attention may have masks that hide something."""
    dropped_tflop = 0.0
    """The TFLOP for each image that the written graph saves, compared with this module."""

    def _keep_resize(self, side: int, sizing: Preprocessing) -> None:
        """Store Pillow's resize and crop as a matrix: TensorRT refuses an antialiased `Resize`."""
        resample = Image.Resampling[sizing.filter.upper()]
        eye = Image.fromarray(np.eye(side, dtype=np.float32))
        matrix = np.array(eye.resize((side, sizing.resize), resample))
        start = sizing.offset(sizing.resize)
        unchanged = side == sizing.resize == sizing.crop
        self.register_buffer(
            "resize", None if unchanged else torch.from_numpy(matrix[start : start + sizing.crop])
        )

    def _resized(self, levels: Tensor) -> Tensor:
        """Resize as Pillow does: across and then down, rounding to grey levels after each pass."""
        if self.resize is None:
            return levels
        matrix = self.get_buffer("resize").to(self.compute)
        across = _rounded(levels.to(self.compute) @ matrix.T)
        return _rounded(matrix @ across).float()

    def _keep_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1))

    def _normalised(self, levels: Tensor) -> Tensor:
        return ((levels - self.get_buffer("mean")) / self.get_buffer("std")).to(self.compute)


def _levels(picture: Tensor) -> Tensor:
    # TensorRT accepts bytes only at the very edge of a graph, next to a cast.
    return picture.float().permute(0, 3, 1, 2)


def _picture(levels: Tensor) -> Tensor:
    return levels.permute(0, 2, 3, 1).to(torch.uint8)


def _rounded(levels: Tensor) -> Tensor:
    return (levels + 0.5).floor().clamp(0, 255)


def health(result: Tensor) -> Tensor:
    """Return each image's mean, as (batch,). It is not finite if any value of `result` is not."""
    return result.float().flatten(1).mean(1)


class Upscale(GraphModule):
    """The graph that enlarges a small image by super-resolution, to the generator's size."""

    outputs = ("picture",)

    def __init__(self, network: nn.Module, enlarged: int, size: int) -> None:
        super().__init__()
        self.network = network
        self._keep_resize(enlarged, Preprocessing(resize=size, crop=size))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, side, side, 3) bytes to (batch, size, size, 3) bytes, and health."""
        enlarged = self.network((_levels(image) / 255).to(self.compute)).float()
        return _picture(self._resized(_rounded(enlarged * 255))), health(enlarged)


class Condition(GraphModule):
    """The graph that turns a picture into IP-Adapter's keys and values, through CLIP."""

    outputs = ("image_kv",)

    def __init__(
        self, clip: nn.Module, clip_side: int, adapter: IpAdapter, size: int, kv_type: torch.dtype
    ) -> None:
        super().__init__()
        self.clip = clip
        self.adapter = adapter
        self.kv_type = kv_type
        self._keep_resize(size, Preprocessing(resize=clip_side, crop=clip_side))
        self._keep_statistics(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, size, size, 3) bytes to (batch, tokens, width), and health."""
        pixels = self._normalised(self._resized(_levels(picture)))
        image_kv = self.adapter(self.adapter.embed(self.clip, pixels)).to(self.kv_type)
        return image_kv, health(image_kv)


class _Warping(GraphModule):
    outputs = ("latents",)
    shared = ("mix",)

    def __init__(self, vae: AutoencoderKL | AutoencoderTiny, size: int) -> None:
        super().__init__()
        self.encoder = vae.encoder
        self.quant_conv = getattr(vae, "quant_conv", None) or nn.Identity()
        self.scaling = vae.config.scaling_factor
        self.tiling = Tiling.of(vae)
        self.register_buffer("centres", (torch.arange(size) * 2 + 1) / size - 1)

    def _encoded(self, picture: Tensor, warp: Tensor) -> Tensor:
        centres = self.get_buffer("centres")
        row = warp[:, None, None]
        source = row[..., 0] * centres[:, None] + row[..., 1] * centres[:, None, None] + row[..., 2]
        warped = functional.grid_sample(
            _levels(picture) / 127.5 - 1,
            source[..., :2] / source[..., 2:],
            padding_mode="reflection",
            align_corners=False,
        )
        return self.tiling.encode(
            lambda tile: self.quant_conv(self.encoder(tile.to(self.compute))).float(), warped
        )


class Perturb(_Warping):
    """The graph that warps a picture, samples its latents from the VAE, and adds noise."""

    def forward(
        self, picture: Tensor, warp: Tensor, vae_noise: Tensor, noise: Tensor, mix: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Map (batch, size, size, 3) bytes to latents (batch, channels, side, side), and health.

        `warp` is (batch, 3, 3), and both noises have the shape of the latents. `mix` holds the
        weights of the clean latents and of `noise`.
        """
        moments = self._encoded(picture, warp)
        mean, log_variance = moments.chunk(2, dim=1)
        clean = (mean + (log_variance.clamp(-30, 20) / 2).exp() * vae_noise) * self.scaling
        latents = mix[0] * clean + mix[1] * noise
        return latents, health(latents) + health(moments)


class TinyPerturb(_Warping):
    """The perturb graph for `AutoencoderTiny`, whose encoder is deterministic."""

    def forward(
        self, picture: Tensor, warp: Tensor, noise: Tensor, mix: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return noisy latents and health, with the shapes of `Perturb.forward`."""
        latents = mix[0] * self.scaling * self._encoded(picture, warp) + mix[1] * noise
        return latents, health(latents)


class Decode(GraphModule):
    """The graph that decodes latents to a picture, and also resizes that for the encoder."""

    outputs = ("picture", "image")

    def __init__(
        self, vae: AutoencoderKL | AutoencoderTiny, size: int, for_encoder: Preprocessing
    ) -> None:
        super().__init__()
        self.post_quant_conv = getattr(vae, "post_quant_conv", None) or nn.Identity()
        self.decoder = vae.decoder
        self.scaling = vae.config.scaling_factor
        self.tiling = Tiling.of(vae)
        self._keep_resize(size, for_encoder)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map latents (batch, channels, side, side) to a picture, the encoder's image and health.

        The picture is (batch, size, size, 3) bytes, and the image (batch, crop, crop, 3) bytes.
        """
        unscaled = (latents / self.scaling).to(self.compute)
        decoded = self.tiling.decode(
            lambda tile: self.decoder(self.post_quant_conv(tile)).float(), unscaled
        )
        levels = _rounded((decoded + 1) * 127.5)
        return _picture(levels), _picture(self._resized(levels)), health(decoded)


class Encode(GraphModule):
    """The graph that normalises an image and computes its features with the few-shot encoder."""

    outputs = ("features",)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.network = encoder.network
        self._keep_statistics(encoder.pixels.mean, encoder.pixels.std)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, side, side, 3) bytes to features of (batch, width), and health."""
        features = self.network(self._normalised(_levels(image))).float()
        return features, health(features)


class EncodeText(GraphModule):
    """The graph that turns a sentence's tokens into a vector in the space of image features."""

    outputs = ("features",)

    def __init__(self, tower: TextTower, length: int) -> None:
        super().__init__()
        self.embeddings = tower.transformer.get_submodule("embeddings")
        self.encoder = tower.transformer.get_submodule("encoder")
        self.norm = tower.transformer.get_submodule("final_layer_norm")
        self.projection = tower.projection
        self.end_token = tower.end_token
        # transformers builds its causal mask from operators that some runtimes lack.
        self.register_buffer("mask", torch.full((1, 1, length, length), -1e4).triu(1))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, length) token numbers to features of (batch, width), and health."""
        mask = None if self.end_token is None else self.get_buffer("mask").to(self.compute)
        embedded = self.embeddings(input_ids=tokens)
        hidden = self.encoder(inputs_embeds=embedded, attention_mask=mask).last_hidden_state
        if self.end_token is None:
            read = hidden[:, -1]
        else:
            read = (hidden * (tokens == self.end_token)[..., None].to(hidden.dtype)).sum(1)
        features = self.projection(self.norm(read)).float()
        return features, health(features)
