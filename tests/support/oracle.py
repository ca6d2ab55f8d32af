"""diffusers' own img2img pipeline, loaded by its own loaders and given our warp and noise."""

from unittest.mock import patch

import numpy as np
import torch
from diffusers import DDIMScheduler, StableDiffusionImg2ImgPipeline
from scipy.ndimage import map_coordinates
from transformers import CLIPImageProcessorPil

from onesdaug.engines.device import Engine
from onesdaug.inputs.images.resizing import identity
from onesdaug.runtime.draws import draw_view
from tests.support.pictures import view


def load_pipeline(folder, *, adapter=True):
    pipeline = StableDiffusionImg2ImgPipeline.from_pretrained(
        folder / "generator", variant="fp16", dtype=torch.float32
    )
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    # transformers' other backend resizes with coarser coefficients than Pillow's.
    pipeline.feature_extractor = CLIPImageProcessorPil.from_pretrained(
        folder / "generator" / "feature_extractor"
    )
    if adapter:
        pipeline.load_ip_adapter(folder / "adapter", "models", "ip-adapter_sd15.safetensors")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def warp_with_scipy(image, matrix):
    side = image.width
    y, x = (np.mgrid[:side, :side] * 2 + 1) / side - 1
    u, v, w = np.tensordot(matrix.astype(np.float64), np.stack([x, y, np.ones_like(x)]), 1)
    places = [((axis / w + 1) * side - 1) / 2 for axis in (v, u)]
    planes = np.asarray(image).transpose(2, 0, 1) / 255
    return np.stack([map_coordinates(plane, places, order=1, mode="reflect") for plane in planes])


def diffusers_view(pipeline, image, settings, steps, prompt="", negative_prompt="", **call):
    """The last latents and the picture. `image` has the generator's size."""
    side = image.width // pipeline.vae_scale_factor
    draw = draw_view(
        settings.seed, identity(image), 0, (4, side, side), shape_tweak=settings.shape_tweak
    )
    conditioning = {"strength": min(1, (steps + 0.5) / settings.schedule_steps)} | call
    if pipeline.image_encoder is not None:
        pipeline.set_ip_adapter_scale(settings.adapter_scale)
        conditioning["ip_adapter_image"] = image
    latents = []

    def record(_pipeline, _index, _time, tensors):
        latents.append(tensors["latents"][0].numpy())
        return tensors

    def giving(module, noise):
        return patch(f"diffusers.{module}.randn_tensor", return_value=torch.tensor(noise)[None])

    with (
        giving("models.autoencoders.vae", draw.vae_noise),
        giving("pipelines.stable_diffusion.pipeline_stable_diffusion_img2img", draw.noise),
    ):
        (picture,) = pipeline(
            prompt,
            negative_prompt=negative_prompt,
            image=torch.tensor(warp_with_scipy(image, draw.warp)).float()[None],
            num_inference_steps=settings.schedule_steps,
            guidance_scale=settings.guidance,
            callback_on_step_end=record,
            **conditioning,
        ).images
    assert len(latents) == steps
    return latents[-1], np.asarray(picture)


def our_view(bundle, image, target="cpu", **settings):
    """The same two things from our chain."""
    latents = []
    run = Engine.run

    def recording(engine, **buffers):
        if engine.graph.name == "decode":
            latents.append(engine._device.download(buffers["latents"]))
        run(engine, **buffers)

    with patch.object(Engine, "run", recording):
        picture = view(bundle, image, target, **settings)
    return latents[-1][0], picture
