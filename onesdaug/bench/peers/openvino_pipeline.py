"""diffusers' pipeline with IP-Adapter, whose five networks run in OpenVINO at its defaults."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from onesdaug.bench.peers.diffusers import DiffusersPeer, embedding_shape, is_plus, load_pipeline
from onesdaug.bench.peers.openvino import compile_converted, convert, describe
from onesdaug.bench.timing import BenchJob
from onesdaug.bundle import Bundle


class _Call(nn.Module):
    """A network with tensors alone as its arguments and its result, as the converter needs."""

    def __init__(self, network: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._call = network, call

    def forward(self, *tensors: Tensor) -> Tensor:
        """Call the network on these tensors, whose shapes are the network's own."""
        return self._call(self.network, *tensors)


def convert_pipeline(bundle: Bundle, job: BenchJob) -> None:
    """Convert the pipeline's five networks to OpenVINO, into the job's scratch folder."""
    pipeline = load_pipeline(bundle, adapter=True, baseline=job.baseline)
    pipeline.set_ip_adapter_scale(job.levels[0].settings.adapter_scale)
    unet, clip, tokens = pipeline.unet, pipeline.image_encoder, pipeline.tokenizer.model_max_length
    latents = torch.zeros(2, unet.config.in_channels, *[job.side // pipeline.vae_scale_factor] * 2)

    def denoise(unet: Any, latents: Tensor, time: Tensor, text: Tensor, image: Tensor) -> Tensor:
        return unet(latents, time, text, added_cond_kwargs={"image_embeds": [image]}).sample

    def embed(clip: Any, pixels: Tensor) -> Tensor:
        found = clip(pixels, output_hidden_states=is_plus(pipeline))
        return found.hidden_states[-2] if is_plus(pipeline) else found.image_embeds

    text = torch.zeros(2, tokens, unet.config.cross_attention_dim)
    image = torch.zeros(2, 1, *embedding_shape(pipeline))
    prompt = _Call(pipeline.text_encoder, lambda encoder, ids: encoder(ids)[0])
    with torch.no_grad():
        convert(job, "text", prompt, torch.zeros(1, tokens, dtype=torch.long))
        convert(job, "image", _Call(clip, embed), torch.zeros(1, 3, *[clip.config.image_size] * 2))
        convert(job, "encoder", pipeline.vae.encoder, torch.zeros(1, 3, job.side, job.side))
        convert(job, "unet", _Call(unet, denoise), latents, torch.tensor(1), text, image)
        convert(job, "decoder", pipeline.vae.decoder, latents[:1])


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
        for network in networks.values():  # The pipeline still reads their configurations.
            for weight in network.parameters():
                weight.data = torch.empty(0)
        compiled = {name: compile_converted(job, name) for name in networks}
        self.about = describe(compiled["unet"], self.about.note)

        def run(name: str, *tensors: Tensor) -> Tensor:
            return torch.from_numpy(compiled[name]([tensor.numpy() for tensor in tensors])[0])

        def embed(pixels: Tensor, **_: object) -> SimpleNamespace:
            found = run("image", pixels)
            return SimpleNamespace(image_embeds=found, hidden_states=[found, None])

        def denoise(latents: Tensor, time: Tensor, **given: Any) -> tuple[Tensor]:
            (image,) = given["added_cond_kwargs"]["image_embeds"]
            return (run("unet", latents, time, given["encoder_hidden_states"], image),)

        pipeline.text_encoder.forward = lambda ids, **_: (run("text", ids),)
        pipeline.image_encoder.forward = embed
        pipeline.unet.forward = denoise
        vae.encoder.forward = lambda pixels: run("encoder", pixels)
        vae.decoder.forward = lambda latents: run("decoder", latents)
