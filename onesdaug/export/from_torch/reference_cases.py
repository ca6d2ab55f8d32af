"""Reference cases: each graph with sample inputs, and its original model to compare it with.

The expected outputs come from the model's own library, in FP32 and one image at a time. A graph
shares its networks with the original, so that one pass also shows their largest activations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from diffusers import AutoencoderTiny
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.attention_processor import Attention
from PIL import Image
from spandrel import ImageModelDescriptor
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPImageProcessor

from onesdaug.bundle.manifest import Graph, Preprocessing
from onesdaug.bundle.recipe import GeneratorRecipe
from onesdaug.engines.compare import UNGUIDED
from onesdaug.export.from_torch import graphs
from onesdaug.export.from_torch.denoising import Denoise, Shallow
from onesdaug.export.from_torch.fp16 import overlook
from onesdaug.export.store import SENTENCES, Arrays
from onesdaug.inputs.images.resizing import fit, square
from onesdaug.models.diffusion.adapter import cross_attention_layers
from onesdaug.models.diffusion.families import V_PREDICTION, other_family
from onesdaug.models.diffusion.lookup import Conditioner, Diffusion, GeneratorModels
from onesdaug.models.encoders.networks import Encoder
from onesdaug.models.encoders.pixels import PixelFormat
from onesdaug.models.encoders.text_towers import TextTower
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.schedule import Schedule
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


_GUIDANCE = 3.0
_ADAPTER_SCALE = 0.8
_CARRY = 0.25
_RELATED = 0.4
"""A cosine similarity that no two unrelated sets of latents reach."""


class _JointAttention(nn.Module):
    """The paper's joint attention over text and image, built from IP-Adapter's own weights.

    diffusers has no such processor to compare with.
    """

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


def predicts_velocity(predicted: Tensor, clean: Tensor, noise: Tensor, alpha: float) -> bool:
    """Return whether a UNet's output follows the velocity, and more closely than the noise.

    Its input was `clean` and `noise`, mixed at this ᾱ. Nothing in a single-file checkpoint need say
    which of the two it was trained to give. The output of an untrained UNet follows neither.
    """
    velocity = alpha**0.5 * noise - (1 - alpha) ** 0.5 * clean
    to_velocity, to_noise = (
        float(functional.cosine_similarity(predicted.flatten(), target.flatten(), 0))
        for target in (velocity, noise)
    )
    return to_velocity > max(to_noise, _RELATED)


def denoise(
    models: GeneratorModels, tables: Arrays, earlier: Arrays, recipe: GeneratorRecipe
) -> ReferenceCase:
    """Build the reference case of the denoise graph: one step, with and without guidance.

    `earlier` holds the inputs and outputs of the condition and perturb cases.
    """
    unet, scheduler = models.diffusion.unet.load(), models.diffusion.scheduler.load()
    joint = recipe.attention == "joint"
    unet._load_ip_adapter_weights(
        [models.conditioner.adapter.load().nested_state()], low_cpu_mem_usage=False
    )
    for layer in cross_attention_layers(unet):
        layer.processor.scale = [_ADAPTER_SCALE]
        if joint:
            layer.set_processor(_JointAttention(layer.processor))
    seen: dict[str, Tensor] = {}
    hook = (
        unet.up_blocks[-1]
        .resnets[-1]
        .register_forward_pre_hook(
            lambda _, args: seen.update(deep=args[0][None, :, : -unet.conv_in.out_channels])
        )
    )

    overlook(unet.time_proj)  # Or the timestep itself would count as an activation.
    scheduler.set_timesteps(2)  # One long step, in which a wrong network cannot hide.
    time, next_time = scheduler.timesteps.tolist()
    step = replace(Schedule.from_tables(tables).step(time, next_time), carry=_CARRY)
    clean, noise, embeddings = (torch.tensor(earlier[n]) for n in ("clean", "noise", "embedding"))

    def predict(i: int, time: int) -> tuple[Tensor, Tensor]:
        latents = scheduler.add_noise(clean[i, None], noise[i, None], torch.tensor([time]))
        both = torch.stack([torch.tensor(tables["blank_embedding"]), embeddings[i]])
        return latents, unet(
            torch.cat([latents, latents]),
            time,
            torch.tensor(tables["prompts"]),
            added_cond_kwargs={"image_embeds": [both[:, None]]},
        ).sample

    def original(i: int) -> dict[str, Tensor]:
        predict(i, len(tables["alphas"]) - 1 if i % 2 else 1)  # Only for its activations.
        latents, (blank, conditioned) = predict(i, time)
        if predicts_velocity(conditioned, clean[i], noise[i], float(tables["alphas"][time])):
            raise other_family(recipe.model, V_PREDICTION)
        answers = dict(seen) if recipe.feature_reuse else {}
        for prefix, guidance in (("", _GUIDANCE), (UNGUIDED, 1)):
            taken = scheduler.step((blank + guidance * (conditioned - blank))[None], time, latents)
            answers[f"{prefix}next_latents"] = taken.prev_sample + _CARRY * clean[i]
            answers[f"{prefix}estimate"] = taken.pred_original_sample
        return answers

    def detach() -> None:
        hook.remove()
        graph.specialise(joint=joint)

    inputs = {
        "latents": scheduler.add_noise(clean, noise, torch.tensor([time])).numpy(),
        "carried": earlier["clean"],
        "image_kv": earlier["image_kv"].astype(tables["text_kv"].dtype),
        "text_kv": tables["text_kv"],
        "blank_kv": tables["blank_kv"],
        "conditioned": np.array([0, 1], np.float32),
        "time": tables["time"][time],
        "step": step.constants(_GUIDANCE, _ADAPTER_SCALE),
    }
    graph = Denoise(unet, gives_deep=recipe.feature_reuse)
    return ReferenceCase(graph, inputs, original, detach)


def shallow(
    models: GeneratorModels, whole: Graph, probe: Arrays, recipe: GeneratorRecipe
) -> ReferenceCase:
    """Build the reference case of the shallow graph, from the denoise graph's probe.

    Given the deep features of the same step, it must give the outputs of the whole UNet.
    """
    graph = Shallow(models.diffusion.unet.load())
    inputs = {"deep": probe["deep"].astype(whole.outputs["deep"].dtype)}
    names = [prefix + name for prefix in ("", UNGUIDED) for name in graph.outputs]
    return ReferenceCase(
        graph,
        inputs | {name: probe[name] for name in whole.inputs},
        lambda i: {name: torch.tensor(probe[name][i, None]) for name in names},
        lambda: graph.specialise(joint=recipe.attention == "joint"),
        fields={"largest_activation": whole.largest_activation},
        fp32_parts=whole.fp32_parts,
    )
