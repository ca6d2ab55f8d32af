"""diffusers' pipeline with IP-Adapter, whose networks run in OpenVINO at its defaults."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from onesdaug.bench.peers.diffusers import (
    DiffusersPeer,
    embedding_shape,
    find_generator,
    is_plus,
    load_pipeline,
)
from onesdaug.bench.peers.openvino import compile_converted, convert, describe
from onesdaug.bench.timing import BenchJob
from onesdaug.bundle import Bundle


class _TensorsOnly(nn.Module):
    """A network with tensors alone as its arguments and its result, as the converter needs."""

    def __init__(self, network: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._call = network, call

    def forward(self, *tensors: Tensor) -> Tensor:
        """Call the network on these tensors, whose shapes are the network's own."""
        return self._call(self.network, *tensors)


@torch.no_grad()
def convert_pipeline(bundle: Bundle, job: BenchJob) -> None:
    """Convert the networks that the job needs to OpenVINO, into its scratch folder."""
    models = find_generator(bundle, baseline=job.baseline)
    pipeline = load_pipeline(models, adapter=True, denoises=job.denoises)
    vae, side = pipeline.vae, job.side // pipeline.vae_scale_factor
    latents = torch.zeros(2, vae.config.latent_channels, side, side)
    convert(job, "encoder", vae.encoder, torch.zeros(1, 3, job.side, job.side))
    convert(job, "decoder", vae.decoder, latents[:1])
    if models.upscaler and not job.baseline:
        small = bundle.manifest.recipe.upscaler_sides[0]
        convert(job, "upscaler", models.upscaler.load().model, torch.zeros(1, 3, small, small))
    if not job.denoises:
        return
    pipeline.set_ip_adapter_scale(job.levels[0].settings.adapter_scale)
    unet, clip, tokens = pipeline.unet, pipeline.image_encoder, pipeline.tokenizer.model_max_length

    def denoise(unet: Any, latents: Tensor, time: Tensor, text: Tensor, image: Tensor) -> Tensor:
        return unet(latents, time, text, added_cond_kwargs={"image_embeds": [image]}).sample

    def embed(clip: Any, pixels: Tensor) -> Tensor:
        found = clip(pixels, output_hidden_states=is_plus(pipeline))
        return found.hidden_states[-2] if is_plus(pipeline) else found.image_embeds

    text = torch.zeros(2, tokens, unet.config.cross_attention_dim)
    image = torch.zeros(2, 1, *embedding_shape(pipeline))
    prompt = _TensorsOnly(pipeline.text_encoder, lambda encoder, ids: encoder(ids)[0])
    convert(job, "text", prompt, torch.zeros(1, tokens, dtype=torch.long))
    convert(
        job, "image", _TensorsOnly(clip, embed), torch.zeros(1, 3, *[clip.config.image_size] * 2)
    )
    convert(job, "unet", _TensorsOnly(unet, denoise), latents, torch.tensor(1), text, image)


class OpenVinoPipelinePeer(DiffusersPeer):
    """diffusers' pipeline, with each network replaced by its `convert_pipeline` model."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        super().__init__(bundle, job)
        torch.set_num_threads(1)  # Or its idle threads would spin on OpenVINO's cores.
        pipeline, vae = self.pipeline, self.pipeline.vae
        networks = {
            "text": pipeline.text_encoder,
            "image": pipeline.image_encoder,
            "encoder": vae.encoder,
            "unet": pipeline.unet,
            "decoder": vae.decoder,
        }
        networks = {name: network for name, network in networks.items() if network is not None}
        for network in networks.values():  # The pipeline still reads their configurations.
            for weight in network.parameters():
                weight.data = torch.empty(0)
        compiled = {name: compile_converted(job, name) for name in networks}
        self.about = describe(compiled["decoder"], self.about.note)

        def run(name: str, *tensors: Tensor) -> Tensor:
            return torch.from_numpy(compiled[name]([tensor.numpy() for tensor in tensors])[0])

        def embed(pixels: Tensor, **_: object) -> SimpleNamespace:
            found = run("image", pixels)
            return SimpleNamespace(image_embeds=found, hidden_states=[found, None])

        def denoise(latents: Tensor, time: Tensor, **given: Any) -> tuple[Tensor]:
            (image,) = given["added_cond_kwargs"]["image_embeds"]
            return (run("unet", latents, time, given["encoder_hidden_states"], image),)

        if self.upscaler:
            compiled["upscaler"] = compile_converted(job, "upscaler")
            self.upscaler = lambda planes: run("upscaler", planes)
        if job.denoises:
            pipeline.text_encoder.forward = lambda ids, **_: (run("text", ids),)
            pipeline.image_encoder.forward = embed
            pipeline.unet.forward = denoise
        vae.encoder.forward = lambda pixels: run("encoder", pixels)
        vae.decoder.forward = lambda latents: run("decoder", latents)
