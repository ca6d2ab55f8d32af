"""Reference cases: each graph with sample inputs, and its original model to compare it with.

The expected outputs come from the model's own library, in FP32 and one image at a time. A graph
shares its networks with the original, so that one pass also shows their largest activations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from diffusers import AutoencoderTiny
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from spandrel import ImageModelDescriptor
from torch import Tensor
from torch.nn import functional
from transformers import CLIPImageProcessor

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.export import graphs
from onesdaug.export.written import SENTENCES, Arrays
from onesdaug.inputs.images import fit, square
from onesdaug.models.encoders import Encoder
from onesdaug.models.generator import Conditioner, Diffusion
from onesdaug.models.pixels import PixelFormat
from onesdaug.models.text_towers import TextTower
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.text import tokenize

Samples = Sequence[Image.Image]

_LOW_TIME = 51
"""A timestep that adds so little noise after the VAE that a wrong VAE still shows."""


@dataclass(frozen=True)
class ReferenceCase:
    """A graph to export, its sample inputs, and the original model that it must agree with."""

    graph: graphs.GraphModule
    inputs: Arrays
    """The inputs for all the samples, in the order of the graph's arguments."""
    original: Callable[[int], dict[str, Tensor]]
    """Runs the original on sample `i`, giving its outputs and any values that later cases need."""
    detach: Callable[[], None] = field(default=lambda: None)
    """Makes the changes to the networks that the graph needs and the original cannot run with."""
    fields: dict[str, object] = field(default_factory=dict)
    """Extra fields for the graph's `bundle.Graph` record."""
    head: Mapping[str, np.ndarray] | None = None
    tokenizer: str | None = None
    fp32_parts: tuple[str, ...] = ()
    """The modules that must stay in FP32, if known beforehand. Otherwise they are measured."""


def _planes(picture: np.ndarray) -> Tensor:
    return torch.tensor(picture).permute(2, 0, 1)[None] / 255


def _bytes(image: Image.Image | np.ndarray) -> Tensor:
    return torch.tensor(np.asarray(image))[None]


def encoder_images(pixels: PixelFormat, samples: Samples) -> np.ndarray:
    """Resize and crop the samples as the runtime will, giving (samples, side, side, 3) bytes.

    Raises `InputError` if the model's own library would preprocess them differently.
    """
    pixels.check(samples)
    return np.stack([fit(sample, pixels.preprocessing) for sample in samples])


def _statistics(pixels: PixelFormat) -> list[Tensor]:
    return [torch.tensor(values).view(-1, 1, 1) for values in (pixels.mean, pixels.std)]


def encode(encoder: Encoder, samples: Samples) -> ReferenceCase:
    """Build the reference case of the encode graph, which turns images into features."""
    images, (mean, std) = encoder_images(encoder.pixels, samples), _statistics(encoder.pixels)
    head = "linear" if encoder.classes else "FEAT"
    return ReferenceCase(
        graphs.Encode(encoder),
        {"image": images},
        lambda i: {"features": encoder.network((_planes(images[i]) - mean) / std)},
        fields={
            "preprocessing": encoder.pixels.preprocessing,
            "temperature": encoder.temperature,
            "classes": encoder.classes,
            "usage": f"{encoder.pixels}{f'; with a {head} head' if encoder.head else ''}",
        },
        head=encoder.head,
    )


def encode_text(tower: TextTower) -> ReferenceCase:
    """Build the reference case of the text graph, which turns class names into vectors."""
    tokens = tokenize(tower.tokenizer, SENTENCES)
    return ReferenceCase(
        graphs.EncodeText(tower, tokens.shape[1]),
        {"tokens": tokens},
        lambda i: {"features": tower.original(torch.tensor(tokens[i, None]).long())},
        tokenizer=tower.tokenizer,
    )


def upscale(
    upscaler: ImageModelDescriptor, samples: Samples, side: int, size: int
) -> ReferenceCase:
    """Build the reference case of the graph that enlarges images from `side` to `size` pixels."""
    images = np.stack([square(sample, side) for sample in samples])

    def original(i: int) -> dict[str, Tensor]:
        levels = (upscaler(_planes(images[i]))[0] * 255).round()
        enlarged = Image.fromarray(levels.permute(1, 2, 0).byte().numpy())
        return {"picture": _bytes(enlarged.resize((size, size), Image.Resampling.BICUBIC))}

    graph = graphs.Upscale(upscaler.model, side * upscaler.scale, size)
    return ReferenceCase(graph, {"image": images}, original)


def condition(
    models: Conditioner, samples: Samples, size: int, dtype: torch.dtype
) -> ReferenceCase:
    """Build the reference case of the condition graph: CLIP, then IP-Adapter's keys and values."""
    clip, adapter = models.image_encoder.load(), models.adapter.load()
    adapter.check_reads(clip)
    side = clip.config.image_size
    pictures = np.stack([square(sample, size) for sample in samples])
    processor = CLIPImageProcessor(do_resize=False, do_center_crop=False)

    def original(i: int) -> dict[str, Tensor]:
        resized = Image.fromarray(pictures[i]).resize((side, side), Image.Resampling.BICUBIC)
        embedding = adapter.embed(clip, processor(resized, return_tensors="pt").pixel_values)
        # The denoise case checks these keys and values against diffusers' own IP-Adapter layers.
        return {"image_kv": adapter(embedding), "embedding": embedding}

    return ReferenceCase(
        graphs.Condition(clip, side, adapter, size, dtype), {"picture": pictures}, original
    )


def perturb(models: Diffusion, samples: Samples, size: int) -> ReferenceCase:
    """Build the reference case of the perturb graph: warp, encode with the VAE, and add noise."""
    vae, scheduler = models.vae.load(), models.scheduler.load()
    side = size // 2 ** (len(vae.config.block_out_channels) - 1)
    shape = (vae.config.latent_channels, side, side)
    draws = [draw_view(0, i, 0, shape, shape_tweak=True) for i in range(len(samples))]
    alpha = scheduler.alphas_cumprod[_LOW_TIME].item()
    inputs = {
        "picture": np.stack([square(sample, size) for sample in samples]),
        **{n: np.stack([getattr(d, n) for d in draws]) for n in ("warp", "vae_noise", "noise")},
        "mix": np.sqrt([alpha, 1 - alpha], dtype=np.float32),
    }

    def original(i: int) -> dict[str, Tensor]:
        plain = functional.affine_grid(torch.eye(2, 3)[None], [1, 3, size, size], False)
        source = functional.pad(plain, (0, 1), value=1) @ torch.tensor(draws[i].warp).T
        grid = source[..., :2] / source[..., 2:]
        warped = functional.grid_sample(
            _planes(inputs["picture"][i]), grid, "bilinear", "reflection", align_corners=False
        )
        if isinstance(vae, AutoencoderTiny):
            sampled = vae.encode(warped * 2 - 1).latents
        else:
            posterior = vae.encode(warped * 2 - 1).latent_dist
            sampled = posterior.mean + posterior.std * torch.tensor(draws[i].vae_noise)
        clean, noise = sampled * vae.config.scaling_factor, torch.tensor(draws[i].noise)[None]
        latents = scheduler.add_noise(clean, noise, torch.tensor([_LOW_TIME]))
        return {"latents": latents, "clean": clean}

    if isinstance(vae, AutoencoderTiny):
        del inputs["vae_noise"]
        return ReferenceCase(graphs.TinyPerturb(vae, size), inputs, original)
    return ReferenceCase(graphs.Perturb(vae, size), inputs, original)


def decode(
    models: Diffusion, earlier: Arrays, size: int, for_encoder: Preprocessing
) -> ReferenceCase:
    """Build the reference case of the decode graph, on the perturb case's latents in `earlier`."""
    vae, latents = models.vae.load(), earlier["clean"]

    def original(i: int) -> dict[str, Tensor]:
        decoded = vae.decode(torch.tensor(latents[i, None]) / vae.config.scaling_factor).sample
        (picture,) = VaeImageProcessor().postprocess(decoded, output_type="pil")
        return {"picture": _bytes(picture), "image": _bytes(fit(picture, for_encoder))}

    return ReferenceCase(graphs.Decode(vae, size, for_encoder), {"latents": latents}, original)
