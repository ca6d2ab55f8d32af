"""Driving a diffusers image-to-image pipeline with onesdaug's warp and noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from typing_extensions import override

from onesdaug.bench.peers.common import TorchDevice
from onesdaug.bench.timing import BenchJob, Lap, NoiseLevel, System, SystemInfo, versions
from onesdaug.bundle import Bundle
from onesdaug.inputs.images.resizing import identity
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.schedule import Schedule
from onesdaug.schema import Schema

_NOISE_SOURCES = {
    "vae_noise": "diffusers.models.autoencoders.vae",
    "noise": "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_img2img",
}
_STAGE_ENDS = {
    "encode_prompt": "condition",
    "prepare_ip_adapter_image_embeds": "condition",
    "prepare_latents": "perturb",
}


class OperationCounts(Schema):
    """A pipeline's work in TFLOP: once for each image, and for each denoising step."""

    vae: float
    conditioning: float = 0
    """The text encoder and CLIP, which only an image that is denoised needs."""
    step: float = 0
    """A full UNet step, on both guidance branches."""
    shallow: float = 0
    """A step that reuses deep features, also on both branches."""


class PipelinePeer(System):
    """A peer that runs a diffusers-style pipeline. A subclass loads `pipeline` and sets `work`."""

    pipeline: Any
    work: OperationCounts
    takes_image: bool = True

    def __init__(
        self, bundle: Bundle, job: BenchJob, library: str, note: str | None = None
    ) -> None:
        self._device = TorchDevice(job)
        self._recipe = bundle.manifest.recipe.generator
        channels, side, _ = bundle.manifest.graphs["denoise"].inputs["latents"].shape
        self._latent_shape = (channels, *[side * job.side // self._recipe.size] * 2)
        assert bundle.manifest.tables is not None
        self.schedule = Schedule.from_tables(bundle.arrays(bundle.manifest.tables))
        if job.baseline:
            plain = f"It runs the paper's chain at {job.side} pixels, with no speed-up."
            note = f"{plain} {note}" if note else plain
        self.place, self.dtype = self._device.place, self._device.dtype
        libraries = versions(
            *("torch", "diffusers", "transformers"),
            *(("optimum-onnx", "onnxruntime", "onnxruntime-gpu") if library == "optimum" else ()),
        )
        self.about = SystemInfo(
            backend=library,
            version=versions(library)[library],
            **self._device.about(),
            libraries=libraries,
            note=note,
        )

    @override
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        pipeline, settings, count = self.pipeline, level.settings, len(images)
        pixels = [np.asarray(image) for image in images]
        draws = [
            draw_view(
                settings.seed,
                identity(p),
                0,
                self._latent_shape,
                level.steps,
                shape_tweak=settings.shape_tweak,
            )
            for p in pixels
        ]

        def drawn(name: str) -> Tensor:
            return torch.from_numpy(np.stack([getattr(d, name) for d in draws])).to(self.place)

        def after_step(_pipeline: object, _index: int, _time: object, tensors: Any) -> Any:
            lap("denoise")
            return tensors

        warped = _warp(torch.from_numpy(np.stack(pixels)).to(self.place), drawn("warp"))
        lap("perturb")
        if not level.steps:
            return self._through_vae(warped, drawn("vae_noise"), lap)
        with ExitStack() as stack:
            for name, module in _NOISE_SOURCES.items():
                given = _returning(drawn(name).to(self.dtype))
                stack.enter_context(patch(f"{module}.randn_tensor", given))
            for method, stage in _STAGE_ENDS.items():
                lapped = _lapped(getattr(pipeline, method), lap, stage)
                stack.enter_context(patch.object(pipeline, method, lapped))
            pictures = pipeline(
                [self._recipe.prompt] * count,
                negative_prompt=[self._recipe.negative_prompt] * count,
                image=warped,
                **self.sampling(level, drawn("step_noises"), stack),
                callback_on_step_end=after_step,
                **({"ip_adapter_image": list(images)} if self.takes_image else {}),
            ).images
        lap("decode")
        return np.stack(pictures)

    @torch.no_grad()
    def _through_vae(self, warped: Tensor, noise: Tensor, lap: Lap) -> np.ndarray:
        """Make the views of noise 0 with the pipeline's parts, since it refuses to take no step."""
        vae, processor = self.pipeline.vae, self.pipeline.image_processor
        encoded = vae.encode(processor.preprocess(warped).to(self.dtype))
        if posterior := getattr(encoded, "latent_dist", None):
            latents = posterior.mean + posterior.std * noise.to(self.dtype)
        else:
            latents = encoded.latents
        lap("perturb")
        pictures = processor.postprocess(vae.decode(latents).sample)
        lap("decode")
        return np.stack(pictures)

    def sampling(self, level: NoiseLevel, step_noises: Tensor, stack: ExitStack) -> dict[str, Any]:
        """Return the pipeline's arguments for a level. Any patches last as long as `stack`."""
        settings = level.settings
        return {
            "strength": min(1, (level.steps + 0.5) / settings.schedule_steps),
            "num_inference_steps": settings.schedule_steps,
            "guidance_scale": settings.guidance,
        }

    @override
    def synchronize(self) -> None:
        if self.about.on_gpu:
            torch.cuda.synchronize()

    @override
    def in_use(self) -> int:
        return self._device.in_use()

    @override
    def tflop(self, level: NoiseLevel) -> float:
        work, steps = self.work, self.schedule.plan(level.settings).steps
        conditioning = work.conditioning if steps else 0
        return (
            work.vae
            + conditioning
            + sum((work.shallow if s.shallow else work.step) / (2 - s.guided) for s in steps)
        )


def _returning(value: Tensor) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: value


def _lapped(method: Callable[..., Any], lap: Lap, stage: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        result = method(*args, **kwargs)
        lap(stage)
        return result

    return call


def _warp(pictures: Tensor, matrices: Tensor) -> Tensor:
    planes = pictures.permute(0, 3, 1, 2) / 255
    source = functional.affine_grid(matrices[:, :2], list(planes.shape), align_corners=False)
    depth = functional.affine_grid(matrices[:, [2, 2]], list(planes.shape), align_corners=False)
    return functional.grid_sample(planes, source / depth, "bilinear", "reflection", False)
