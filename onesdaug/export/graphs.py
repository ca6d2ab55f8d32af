"""The six graphs, as torch modules.

Pictures cross between graphs as (batch, side, side, 3) bytes and latents as FP32. Only the
networks, which are a graph's child modules, run in FP16. The arithmetic around them stays in FP32
and is elementwise, because FP32 matrix products are unreliable in TensorRT-RTX on Turing.

The last output of each graph is its health: a mean taken before any clamp or cast to bytes, either
of which would hide a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from onesdaug.bundle import Preprocessing
from onesdaug.export import rewrites
from onesdaug.export.attention import Context, TabledAttention
from onesdaug.models.adapter import Adapter, cross_attention_layers
from onesdaug.models.encoders import Encoder


class GraphModule(nn.Module):
    outputs: ClassVar[tuple[str, ...]]
    """Without the health."""
    shared: ClassVar[tuple[str, ...]] = ()
    """Inputs that have no batch axis."""
    compute = torch.float32
    """The type that the networks take."""

    def _keep_resize(self, side: int, how: Preprocessing) -> None:
        """Pillow's resize and crop as a matrix, since TensorRT refuses an antialiased `Resize`."""
        resample = Image.Resampling[how.filter.upper()]
        eye = Image.fromarray(np.eye(side, dtype=np.float32))
        matrix = np.array(eye.resize((side, how.resize), resample))
        start = how.offset(how.resize)
        unchanged = side == how.resize == how.crop
        self.register_buffer(
            "resize", None if unchanged else torch.from_numpy(matrix[start : start + how.crop])
        )

    def _resized(self, levels: Tensor) -> Tensor:
        """Pillow goes across and then down, and rounds to grey levels after each pass."""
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


def _health(result: Tensor) -> Tensor:
    return result.float().flatten(1).mean(1)


class Upscale(GraphModule):
    outputs = ("picture",)

    def __init__(self, network: nn.Module, enlarged: int, size: int) -> None:
        super().__init__()
        self.network = network
        self._keep_resize(enlarged, Preprocessing(resize=size, crop=size))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        enlarged = self.network((_levels(image) / 255).to(self.compute)).float()
        return _picture(self._resized(_rounded(enlarged * 255))), _health(enlarged)


class Condition(GraphModule):
    outputs = ("image_kv",)

    def __init__(
        self, clip: nn.Module, clip_side: int, adapter: Adapter, size: int, kv_type: torch.dtype
    ) -> None:
        super().__init__()
        self.clip = clip
        self.adapter = adapter
        self.kv_type = kv_type
        self._keep_resize(size, Preprocessing(resize=clip_side, crop=clip_side))
        self._keep_statistics(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self._normalised(self._resized(_levels(picture)))
        image_kv = self.adapter(self.adapter.embed(self.clip, pixels)).to(self.kv_type)
        return image_kv, _health(image_kv)


class Perturb(GraphModule):
    outputs = ("latents",)
    shared = ("mix",)

    def __init__(self, vae: AutoencoderKL, size: int) -> None:
        super().__init__()
        self.encoder = vae.encoder
        self.quant_conv = vae.quant_conv or nn.Identity()
        self.scaling = vae.config.scaling_factor
        self.register_buffer("centres", (torch.arange(size) * 2 + 1) / size - 1)

    def forward(
        self, picture: Tensor, warp: Tensor, vae_noise: Tensor, noise: Tensor, mix: Tensor
    ) -> tuple[Tensor, Tensor]:
        centres = self.get_buffer("centres")
        row = warp[:, None, None]
        source = row[..., 0] * centres[:, None] + row[..., 1] * centres[:, None, None] + row[..., 2]
        warped = functional.grid_sample(
            _levels(picture) / 127.5 - 1,
            source[..., :2] / source[..., 2:],
            padding_mode="reflection",
            align_corners=False,
        )
        moments = self.quant_conv(self.encoder(warped.to(self.compute))).float()
        mean, log_variance = moments.chunk(2, dim=1)
        clean = (mean + (log_variance.clamp(-30, 20) / 2).exp() * vae_noise) * self.scaling
        latents = mix[0] * clean + mix[1] * noise
        return latents, _health(latents) + _health(moments)


class Denoise(GraphModule):
    outputs = ("next_latents",)
    shared = ("text_kv", "blank_kv", "time", "step")

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet
        self.widths = [layer.inner_dim for layer in cross_attention_layers(unet)]

    def specialise(self, *, joint: bool) -> None:
        """From here on the UNet takes ready keys and values, and only this graph can call it."""
        rewrites.share_start(self.unet)
        rewrites.fuse_projections(self.unet)
        for index, layer in enumerate(cross_attention_layers(self.unet)):
            layer.set_processor(TabledAttention(index, joint=joint))

    def forward(
        self,
        latents: Tensor,
        image_kv: Tensor,
        text_kv: Tensor,
        blank_kv: Tensor,
        time: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The unconditional branch is the first half of the UNet's batch."""
        keep, add, guidance, adapter_scale = step.unbind()
        sizes = [width for width in self.widths for _ in ("key", "value")]
        image_kv = torch.cat([blank_kv.expand_as(image_kv), image_kv])
        context = Context(text_kv.split(sizes, -1), image_kv.split(sizes, -1), adapter_scale)
        both = torch.cat([latents, latents]).to(self.compute)
        noise = self._predict(both, time[None].to(self.compute), context).float()
        blank, conditioned = noise.unflatten(0, (2, -1)).unbind()
        next_latents = keep * latents + add * (blank + guidance * (conditioned - blank))
        return next_latents, _health(next_latents)

    def _predict(self, hidden: Tensor, time: Tensor, context: Context) -> Tensor:
        def given(block: nn.Module) -> dict[str, object]:
            attends = getattr(block, "has_cross_attention", False)
            return {"temb": time} | ({"encoder_hidden_states": context} if attends else {})

        unet = self.unet
        hidden = unet.conv_in(hidden)
        skips: tuple[Tensor, ...] = (hidden,)
        for block in unet.down_blocks:
            hidden, more = block(hidden, **given(block))
            skips += more
        if unet.mid_block is not None:
            hidden = unet.mid_block(hidden, **given(unet.mid_block))
        for block in unet.up_blocks:
            count = len(block.resnets)
            hidden = block(hidden, skips[-count:], **given(block))
            skips = skips[:-count]
        return unet.conv_out(unet.conv_act(unet.conv_norm_out(hidden)))


class Decode(GraphModule):
    outputs = ("picture", "image")

    def __init__(self, vae: AutoencoderKL, size: int, for_encoder: Preprocessing) -> None:
        super().__init__()
        self.post_quant_conv = vae.post_quant_conv or nn.Identity()
        self.decoder = vae.decoder
        self.scaling = vae.config.scaling_factor
        self._keep_resize(size, for_encoder)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unscaled = (latents / self.scaling).to(self.compute)
        decoded = self.decoder(self.post_quant_conv(unscaled)).float()
        levels = _rounded((decoded + 1) * 127.5)
        return _picture(levels), _picture(self._resized(levels)), _health(decoded)


class Encode(GraphModule):
    outputs = ("features",)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.network = encoder.network
        self._keep_statistics(encoder.pixels.mean, encoder.pixels.std)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network(self._normalised(_levels(image))).float()
        return features, _health(features)
