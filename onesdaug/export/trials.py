"""Each graph beside its original model: inputs from the sample images, and the original's answers.

The answers come from the model's own library, in FP32 and one image at a time. A graph shares its
networks with the original, so that one pass also shows their largest activations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.attention_processor import Attention
from PIL import Image
from spandrel import ImageModelDescriptor
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPImageProcessor

from onesdaug.bundle import Preprocessing
from onesdaug.errors import InputError
from onesdaug.export import graphs
from onesdaug.export.precision import overlook
from onesdaug.models.adapter import cross_attention_layers
from onesdaug.models.encoders import Encoder
from onesdaug.models.generator import Conditioner, Diffusion
from onesdaug.models.lookup import Generator
from onesdaug.models.pixels import Pixels
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.images import fit, square
from onesdaug.runtime.schedule import Schedule

Arrays = dict[str, np.ndarray]
Samples = Sequence[Image.Image]

# Chosen so that a wrong network cannot hide: little added noise after the VAE, and one long step.
_LOW_TIME = 51
_GUIDANCE = 3.0
_ADAPTER_SCALE = 0.8


@dataclass(frozen=True)
class Trial:
    graph: graphs.GraphModule
    inputs: Arrays
    """For all the samples, in the order of the graph's arguments."""
    original: Callable[[int], dict[str, Tensor]]
    """The outputs for one sample, and any values that the trials of later graphs start from."""
    detach: Callable[[], None] = field(default=lambda: None)
    """Changes to the networks that the graph needs and the original cannot run with."""
    fields: dict[str, object] = field(default_factory=dict)
    """More of `bundle.Graph`."""
    head: Mapping[str, np.ndarray] | None = None


def _planes(picture: np.ndarray) -> Tensor:
    return torch.tensor(picture).permute(2, 0, 1)[None] / 255


def _bytes(image: Image.Image | np.ndarray) -> Tensor:
    return torch.tensor(np.asarray(image))[None]


def encoder_images(pixels: Pixels, samples: Samples) -> np.ndarray:
    """The samples as the runtime will give them, which must be as the model's library would."""
    images = np.stack([fit(sample, pixels.preprocessing) for sample in samples])
    mean, std = _statistics(pixels)
    for sample, image in zip(samples, images, strict=True):
        if pixels.own_transform is None:
            break
        theirs, ours = pixels.own_transform(sample) * std + mean, _planes(image)[0]
        if theirs.shape != ours.shape or (theirs - ours).abs().mean() > 0.5 / 255:
            raise InputError(
                "This encoder's preprocessing is more than a resize, a centre crop and a "
                "normalisation, which is all that a bundle can carry. Give another --encoder."
            )
    return images


def _statistics(pixels: Pixels) -> list[Tensor]:
    return [torch.tensor(values).view(-1, 1, 1) for values in (pixels.mean, pixels.std)]


def encode(encoder: Encoder, samples: Samples) -> Trial:
    images, (mean, std) = encoder_images(encoder.pixels, samples), _statistics(encoder.pixels)
    return Trial(
        graphs.Encode(encoder),
        {"image": images},
        lambda i: {"features": encoder.network((_planes(images[i]) - mean) / std)},
        fields={
            "preprocessing": encoder.pixels.preprocessing,
            "temperature": encoder.temperature,
            "usage": f"{encoder.pixels}{'; with a FEAT head' if encoder.head else ''}",
        },
        head=encoder.head,
    )


def upscale(upscaler: ImageModelDescriptor, samples: Samples, side: int, size: int) -> Trial:
    images = np.stack([square(sample, side) for sample in samples])

    def original(i: int) -> dict[str, Tensor]:
        levels = (upscaler(_planes(images[i]))[0] * 255).round()
        enlarged = Image.fromarray(levels.permute(1, 2, 0).byte().numpy())
        return {"picture": _bytes(enlarged.resize((size, size), Image.Resampling.BICUBIC))}

    graph = graphs.Upscale(upscaler.model, side * upscaler.scale, size)
    return Trial(graph, {"image": images}, original)


def condition(models: Conditioner, samples: Samples, size: int, dtype: torch.dtype) -> Trial:
    clip, adapter = models.image_encoder.load(), models.adapter.load()
    adapter.check_reads(clip)
    side = clip.config.image_size
    pictures = np.stack([square(sample, size) for sample in samples])
    processor = CLIPImageProcessor(do_resize=False, do_center_crop=False)

    def original(i: int) -> dict[str, Tensor]:
        resized = Image.fromarray(pictures[i]).resize((side, side), Image.Resampling.BICUBIC)
        embedding = adapter.embed(clip, processor(resized, return_tensors="pt").pixel_values)
        # The denoise trial holds these keys and values to diffusers' own adapter layers.
        return {"image_kv": adapter(embedding), "embedding": embedding}

    return Trial(
        graphs.Condition(clip, side, adapter, size, dtype), {"picture": pictures}, original
    )


def perturb(models: Diffusion, samples: Samples, size: int) -> Trial:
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
        posterior = vae.encode(warped * 2 - 1).latent_dist
        sampled = posterior.mean + posterior.std * torch.tensor(draws[i].vae_noise)
        clean, noise = sampled * vae.config.scaling_factor, torch.tensor(draws[i].noise)[None]
        latents = scheduler.add_noise(clean, noise, torch.tensor([_LOW_TIME]))
        return {"latents": latents, "clean": clean}

    return Trial(graphs.Perturb(vae, size), inputs, original)


class _JointAttention(nn.Module):
    """The paper's equation, which diffusers does not have, from the adapter's own weights."""

    def __init__(self, decoupled: nn.Module) -> None:
        super().__init__()
        self.to_k_ip, self.to_v_ip = (
            decoupled.get_submodule("to_k_ip.0"),
            decoupled.get_submodule("to_v_ip.0"),
        )

    def __call__(  # diffusers reads this signature.
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: tuple[Tensor, list[Tensor]],
        attention_mask: None = None,
    ) -> Tensor:
        text, image = encoder_hidden_states[0], encoder_hidden_states[1][0][:, 0]
        key = torch.cat([attn.to_k(text), _ADAPTER_SCALE * self.to_k_ip(image)], 1)
        value = torch.cat([attn.to_v(text), _ADAPTER_SCALE * self.to_v_ip(image)], 1)
        query, key, value = map(attn.head_to_batch_dim, (attn.to_q(hidden_states), key, value))
        return attn.to_out[0](attn.batch_to_head_dim(attn.get_attention_scores(query, key) @ value))


def denoise(models: Generator, tables: Arrays, earlier: Arrays, *, joint: bool) -> Trial:
    """`earlier` holds what the condition and perturb trials found."""
    unet, scheduler = models.diffusion.unet.load(), models.diffusion.scheduler.load()
    adapter = models.conditioner.adapter.load()
    unet._load_ip_adapter_weights([adapter.nested_state()], low_cpu_mem_usage=False)
    for layer in cross_attention_layers(unet):
        layer.processor.scale = [_ADAPTER_SCALE]
        if joint:
            layer.set_processor(_JointAttention(layer.processor))

    overlook(unet.time_proj)  # Or the timestep itself would count as an activation.
    scheduler.set_timesteps(2)
    time, next_time = scheduler.timesteps.tolist()
    step = Schedule.from_tables(tables).step(time, next_time)
    clean, noise, embeddings = (torch.tensor(earlier[n]) for n in ("clean", "noise", "embedding"))

    def predict(i: int, time: int) -> tuple[Tensor, Tensor]:
        latents = scheduler.add_noise(clean[i, None], noise[i, None], torch.tensor([time]))
        both = torch.stack([torch.tensor(tables["blank_embedding"]), embeddings[i]])
        blank, conditioned = unet(
            torch.cat([latents, latents]),
            time,
            torch.tensor(tables["prompts"]),
            added_cond_kwargs={"image_embeds": [both[:, None]]},
        ).sample
        return latents, (blank + _GUIDANCE * (conditioned - blank))[None]

    def original(i: int) -> dict[str, Tensor]:
        predict(i, len(tables["alphas"]) - 1 if i % 2 else 1)  # Only for its activations.
        latents, guided = predict(i, time)
        return {"next_latents": scheduler.step(guided, time, latents).prev_sample}

    inputs = {
        "latents": scheduler.add_noise(clean, noise, torch.tensor([time])).numpy(),
        "image_kv": earlier["image_kv"].astype(tables["text_kv"].dtype),
        "text_kv": tables["text_kv"],
        "blank_kv": tables["blank_kv"],
        "time": tables["time"][time],
        "step": np.array([step.keep, step.add, _GUIDANCE, _ADAPTER_SCALE], np.float32),
    }
    graph = graphs.Denoise(unet)
    return Trial(graph, inputs, original, detach=lambda: graph.specialise(joint=joint))


def decode(models: Diffusion, earlier: Arrays, size: int, for_encoder: Preprocessing) -> Trial:
    vae, latents = models.vae.load(), earlier["clean"]

    def original(i: int) -> dict[str, Tensor]:
        decoded = vae.decode(torch.tensor(latents[i, None]) / vae.config.scaling_factor).sample
        (picture,) = VaeImageProcessor().postprocess(decoded, output_type="pil")
        return {"picture": _bytes(picture), "image": _bytes(fit(picture, for_encoder))}

    return Trial(graphs.Decode(vae, size, for_encoder), {"latents": latents}, original)
