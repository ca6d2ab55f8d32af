"""diffusers' own pipeline, on the weights that a bundle was exported from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, LCMScheduler, StableDiffusionImg2ImgPipeline
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import CLIPImageProcessorPil
from typing_extensions import override

from onesdaug.bench.peers.common import check_weights
from onesdaug.bench.peers.pipeline import OperationCounts, PipelinePeer
from onesdaug.bench.timing import BenchJob, NoiseLevel, Repeats, repeat, sample_images
from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import NONE
from onesdaug.models.counting import count_tflop
from onesdaug.models.diffusion.lookup import GeneratorModels
from onesdaug.models.lookup import find_models
from onesdaug.runtime.schedule import Step


def find_generator(bundle: Bundle, *, baseline: bool = False) -> GeneratorModels:
    """Find the models of the bundle's generator. `baseline` leaves out a tiny VAE and the LoRA."""
    manifest = bundle.manifest
    models = find_models(manifest.recipe, random=manifest.random_models)
    check_weights(bundle, models, [name for name in manifest.weight_digests if name != "encoder"])
    if baseline:
        vae = {"model": NONE} if manifest.has_tiny_vae else {}
        recipe = manifest.recipe.replace(vae=vae, lora={"model": NONE})
        random = recipe.models.keys() & set(manifest.random_models)
        models = find_models(recipe, random=random)
    assert models.generator is not None
    return models.generator


def load_pipeline(models: GeneratorModels, *, adapter: bool, denoises: bool = True) -> Any:
    """Build diffusers' image-to-image pipeline from the models, in FP32 on the CPU.

    Like a bundle, it has no safety checker. Unless it `denoises`, its only network is the VAE.
    """
    diffusion, conditioner = models.diffusion, models.conditioner
    tokenizer, text_encoder = diffusion.text.load() if denoises else (None, None)
    clip = conditioner.image_encoder.load() if adapter and denoises else None
    side = clip.config.image_size if clip else 224
    pipeline = StableDiffusionImg2ImgPipeline(
        vae=diffusion.vae.load(),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=diffusion.unet.load() if denoises else None,
        scheduler=diffusion.scheduler.load(),
        image_encoder=clip,
        feature_extractor=CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side),
        safety_checker=None,
        requires_safety_checker=False,
    )
    if clip:
        pipeline.load_ip_adapter(conditioner.adapter.load().nested_state(), "", "", None)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def is_plus(pipeline: Any) -> bool:
    """Return whether the pipeline's IP-Adapter is the plus variant, which reads patch tokens."""
    return hasattr(pipeline.unet.encoder_hid_proj.image_projection_layers[0], "latents")


def embedding_shape(pipeline: Any) -> tuple[int, ...]:
    """Return the shape of one image's CLIP embedding, as the pipeline's IP-Adapter takes it."""
    clip = pipeline.image_encoder.config
    tokens = 1 + (clip.image_size // clip.patch_size) ** 2
    return (tokens, clip.hidden_size) if is_plus(pipeline) else (clip.projection_dim,)


def count_work(pipeline: Any, size: int) -> OperationCounts:
    """Count the TFLOP of each network as the pipeline calls it, with export's own counter."""

    def count(call: Callable[[], object]) -> float:
        return count_tflop(call)[1]

    latent = (pipeline.vae.config.latent_channels, *[size // pipeline.vae_scale_factor] * 2)
    vae = count(lambda: pipeline.vae.encode(torch.zeros(1, 3, size, size)))
    vae += count(lambda: pipeline.vae.decode(torch.zeros(1, *latent)))
    if pipeline.unet is None:
        return OperationCounts(vae=vae)
    unet, clip, tokens = pipeline.unet, pipeline.image_encoder, pipeline.tokenizer.model_max_length
    once = 2 * count(lambda: pipeline.text_encoder(torch.zeros(1, tokens, dtype=torch.long)))
    if clip:
        once += count(lambda: clip(torch.zeros(1, 3, *[clip.config.image_size] * 2)))

    def step() -> object:
        image = {"image_embeds": [torch.zeros(2, 1, *embedding_shape(pipeline))]} if clip else None
        text = torch.zeros(2, tokens, unet.config.cross_attention_dim)
        return unet(torch.zeros(2, *latent), 1, encoder_hidden_states=text, added_cond_kwargs=image)

    def with_shallow() -> None:
        whole = Step(1, 0, 0, (0, 0))
        with _following(unet, [whole, replace(whole, shallow=True)]):
            step(), step()

    one = count(step)
    return OperationCounts(vae=vae, conditioning=once, step=one, shallow=count(with_shallow) - one)


class DiffusersPeer(PipelinePeer):
    """diffusers' pipeline with IP-Adapter: plain, with sliced attention, or compiled."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        joint = bundle.manifest.recipe.generator.attention == "joint"
        note = "It has no joint attention, so its pictures differ." if joint else None
        super().__init__(bundle, job, "diffusers", note)
        models = find_generator(bundle, baseline=job.baseline)
        self.pipeline = pipeline = load_pipeline(models, adapter=True, denoises=job.denoises)
        self.work = count_work(pipeline, job.side)
        pipeline.to(self.place, self.dtype)
        self._size, self._small_sides = job.side, bundle.manifest.recipe.upscaler_sides
        self.upscaler: Callable[[Tensor], Tensor] | None = None
        if models.upscaler and not job.baseline:
            self.upscaler = models.upscaler.load().to(self.place, self.dtype)
        if job.denoises:
            pipeline.set_ip_adapter_scale(job.levels[0].settings.adapter_scale)
            pipeline.prepare_ip_adapter_image_embeds = self._embed_each
        if job.system == "diffusers-sliced" and job.denoises:
            # `enable_attention_slicing` would also replace the adapter's layers, and then fail.
            for name, layer in pipeline.unet.named_modules():
                if name.endswith("attn1"):
                    layer.set_attention_slice(max(1, layer.sliceable_head_dim // 2))
        if job.system == "diffusers-compiled":
            mode = "reduce-overhead" if job.on_gpu else None
            for network in filter(None, (pipeline.unet, pipeline.vae.decoder)):
                network.to(memory_format=torch.channels_last)
                network.compile(mode=mode, dynamic=False)

    def upscale(self, image: Image.Image) -> Image.Image:
        """Enlarge a small, square image to the generator's size, as spandrel's users do."""
        assert self.upscaler is not None
        planes = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255
        levels = self.upscaler(planes.to(self.place, self.dtype))[0].clamp(0, 1) * 255
        enlarged = Image.fromarray(levels.round().permute(1, 2, 0).byte().cpu().numpy())
        return enlarged.resize((self._size, self._size), Image.Resampling.BICUBIC)

    @override
    def time_other_work(self, repeats: Repeats) -> dict[str, float]:
        """Time the upscaler on each of the bundle's input sides."""
        found = {}
        for side in self._small_sides if self.upscaler else ():
            run = partial(self.upscale, sample_images(side, 1)[0])
            run()
            found[str(side)] = median(repeat(run, repeats))
        return found

    def _embed_each(
        self, images: object, _embeds: None, device: object, _count: int, guided: bool
    ) -> list[Tensor]:
        """Embed one image for each picture of a batch. The pipeline would give all to each."""
        conditioned, blank = self.pipeline.encode_image(images, device, 1, is_plus(self.pipeline))
        return [(torch.cat([blank, conditioned]) if guided else conditioned)[:, None]]


class SpedUpPeer(DiffusersPeer):
    """diffusers with the bundle's speed-ups: VAE, LoRA, size, sampler, guidance and reuse."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        super().__init__(bundle, job)
        sampler = job.levels[0].settings.sampler
        self.pipeline.scheduler = _scheduler_for(self.pipeline.scheduler, sampler)

    @override
    def sampling(self, level: NoiseLevel, step_noises: Tensor, stack: ExitStack) -> dict[str, Any]:
        steps = list(self.schedule.plan(level.settings).steps)
        noises = step_noises.to(self.dtype).unbind(1)
        stack.enter_context(_following(self.pipeline.unet, steps))
        stack.enter_context(
            patch("diffusers.schedulers.scheduling_lcm.randn_tensor", side_effect=noises)
        )
        return {
            "strength": 1,
            "timesteps": [step.time for step in steps],
            "guidance_scale": level.settings.guidance if steps[0].guided else 1,
        }


def _scheduler_for(ddim: Any, sampler: str) -> Any:
    """Return a scheduler for `sampler` that takes any timesteps.

    DDIM is run as first-order DPM-Solver++, which is the same method.
    """
    if sampler == "lcm":
        return LCMScheduler.from_config(ddim.config)
    order, final = (2, "zero") if sampler == "dpm++" else (1, "sigma_min")
    return DPMSolverMultistepScheduler.from_config(
        ddim.config, solver_order=order, final_sigmas_type=final
    )


@contextmanager
def _following(unet: Any, steps: list[Step]) -> Iterator[None]:
    """Patch the UNet so that its next calls follow `steps`.

    An unguided step runs one branch, and a shallow step reuses deep features as DeepCache does.
    """
    last = unet.up_blocks[-1]
    deep = [*unet.down_blocks, unet.mid_block, *unet.up_blocks[:-1]]
    deep += [*last.resnets[:-1], *getattr(last, "attentions", [])[:-1]]
    whole, remaining, current = unet.forward, iter(steps), steps[0]

    def remembering(forward: Callable[..., Any]) -> Callable[..., Any]:
        kept: list[Any] = []

        def call(*args: object, **kwargs: object) -> Any:
            if not current.shallow:
                kept[:] = [forward(*args, **kwargs)]
            return kept[0]

        return call

    def one_step(sample: torch.Tensor, time: object, **given: Any) -> Any:
        nonlocal current
        current = next(remaining)
        if current.guided or not steps[0].guided:
            return whole(sample, time, **given)
        sample, given = tree_map_only(torch.Tensor, lambda t: t.chunk(2)[1], (sample, given))
        return (whole(sample, time, **given)[0].repeat(2, 1, 1, 1),)

    with ExitStack() as stack:
        stack.enter_context(patch.object(unet, "forward", one_step))
        for module in deep if any(step.shallow for step in steps) else ():
            if module is not None:
                stack.enter_context(patch.object(module, "forward", remembering(module.forward)))
        yield
