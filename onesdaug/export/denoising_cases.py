"""Reference cases of the denoising graphs: diffusers' UNet, IP-Adapter layers and scheduler."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn import functional

from onesdaug.bundle.manifest import Graph
from onesdaug.bundle.recipe import GeneratorRecipe
from onesdaug.engines.compare import UNGUIDED
from onesdaug.export.denoising import Denoise, Shallow
from onesdaug.export.precision.half import overlook
from onesdaug.export.reference_cases import Arrays, ReferenceCase
from onesdaug.models.adapter import cross_attention_layers
from onesdaug.models.diffusion.families import V_PREDICTION, other_family
from onesdaug.models.generator_lookup import GeneratorModels
from onesdaug.runtime.schedule import Schedule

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
