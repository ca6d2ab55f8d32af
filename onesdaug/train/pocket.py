"""Training the pocket model: the whole chain in miniature, on Fashion-MNIST."""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from diffusers import AutoencoderKL, StableDiffusionImg2ImgPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPImageProcessor, CLIPVisionModelWithProjection
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from onesdaug import progress
from onesdaug.errors import InputError
from onesdaug.files import write_atomically
from onesdaug.models.diffusion.adapter import IpAdapter, cross_attention_layers, flattened
from onesdaug.models.diffusion.architectures import POCKET, Architecture, real_esrgan_state
from onesdaug.models.weights import seeded
from onesdaug.train import fashion

log = logging.getLogger(__name__)
ENCODER_CONFIG: dict[str, Any] = {
    "architecture": "test_resnet",
    "num_classes": len(fashion.SEEN),
    "pretrained_cfg": {
        "input_size": [3, 32, 32],
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "center",
        "mean": [0.5, 0.5, 0.5],
        "std": [0.5, 0.5, 0.5],
        "num_classes": len(fashion.SEEN),
        "first_conv": "conv1.0",
        "classifier": "fc",
    },
}
CONDITION_DROPOUT = 0.1


@dataclass(frozen=True)
class _Trainer:
    """Fits one network after another, keeping each finished one as a checkpoint."""

    checkpoints: Path
    effort: float

    def fit(
        self, name: str, model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float
    ) -> None:
        """Train `model`, or load its checkpoint if it has been trained already, and freeze it."""
        steps = max(1, round(steps * self.effort))
        checkpoint = self.checkpoints / f"{name}-{steps}.pt"
        if checkpoint.exists():
            model.load_state_dict(torch.load(checkpoint, weights_only=True))
            log.info(f"{name}: already trained")
        else:
            with seeded(0):
                last = self._optimise(name, model, loss, steps, rate)
            saved = io.BytesIO()
            torch.save(model.state_dict(), saved)
            write_atomically(checkpoint, saved.getvalue())
            log.info(f"{name}: {steps} steps, loss {last:.4f}")
        model.eval().requires_grad_(False)

    def _optimise(
        self, name: str, model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float
    ) -> float:
        optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.02, fused=True)
        history = []
        model.train()
        for step in range(steps):
            progress.update(f"training the {name}", step, steps)
            warm_up = min(1.0, (step + 1) / 100)
            optimiser.param_groups[0]["lr"] = rate * warm_up * (1 - step / steps)
            optimiser.zero_grad()
            value = loss()
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            history.append(value.item())
        return float(np.mean(history[-100:]))


def train_pocket(grey: np.ndarray, labels: np.ndarray, out: Path, effort: float = 1.0) -> Path:
    """Train every network on (n, 28, 28) images, and return the path of their recipe.

    `effort` scales the number of steps.
    """
    trainer = _Trainer(out / "checkpoints", effort)
    if out.exists() and any(out.iterdir()) and not trainer.checkpoints.is_dir():
        raise InputError(f"{out} holds other files. Give --out a new or empty folder.")
    resized = [
        np.asarray(Image.fromarray(g).resize((32, 32), Image.Resampling.BICUBIC)) for g in grey
    ]
    images, classes = torch.from_numpy(np.stack(resized)), torch.from_numpy(labels).long()

    encoder = _train_encoder(trainer, images, classes)
    upscaler = _train_upscaler(trainer, images)
    conditioner = _train_conditioner(trainer, images, classes)
    vae = _train_vae(trainer, images)

    progress.update("encoding the training images")
    with torch.no_grad():
        chunks = images.split(250)
        latents = torch.cat([vae.encode(_rgb(c) * 2 - 1).latent_dist.mean for c in chunks])
        embeddings = torch.cat([conditioner(_clip_input(_rgb(c))).image_embeds for c in chunks])
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    unet, adapter = _train_unet(trainer, latents * vae.config.scaling_factor, embeddings)

    recipe = out / "recipe.toml"
    recipe.unlink(missing_ok=True)
    write_timm_encoder(out / "encoder", encoder, ENCODER_CONFIG)
    write_upscaler(out / "upscaler", upscaler)
    write_adapter(out / "adapter", adapter, conditioner)
    write_generator(out / "generator", POCKET, unet, vae)
    # The recipe comes last, so it never names models that are half written.
    parts = ("encoder", "generator", "adapter", "upscaler")
    sections = "".join(f'\n[{part}]\nmodel = "./{part}"\n' for part in parts)
    write_atomically(recipe, f'version = 1\nextends = "pocket"\nname = "pocket"\n{sections}')
    return recipe


def _rgb(grey: Tensor) -> Tensor:
    """Convert (n, side, side) bytes to (n, 3, side, side) in [0, 1]."""
    return (grey[:, None].float() / 255).expand(-1, 3, -1, -1).contiguous()


def _draw(items: Tensor, count: int) -> Tensor:
    return torch.randint(len(items), (count,))


def _flip_half(pictures: Tensor) -> Tensor:
    return torch.where(torch.rand(len(pictures), 1, 1, 1) < 0.5, pictures.flip(-1), pictures)


def _clip_input(pictures: Tensor) -> Tensor:
    side = POCKET.vision_config["image_size"]
    pictures = functional.interpolate(pictures, side, mode="bicubic", antialias=True).clamp(0, 1)
    mean, std = (torch.tensor(x)[:, None, None] for x in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
    return (pictures - mean) / std


def _train_encoder(trainer: _Trainer, images: Tensor, classes: Tensor) -> nn.Module:
    """Train a classifier of the seen classes only. Few-shot episodes use its pooled features."""
    seen = torch.tensor(list(fashion.SEEN))
    keep = torch.isin(classes, seen)
    images, targets = images[keep], torch.searchsorted(seen, classes[keep])
    with seeded(7):
        encoder = timm.create_model(ENCODER_CONFIG["architecture"], num_classes=len(seen))

    def loss() -> Tensor:
        rows = _draw(images, 128)
        logits = encoder(_flip_half(_rgb(images[rows])) * 2 - 1)
        return functional.cross_entropy(logits, targets[rows])

    trainer.fit("encoder", encoder, loss, steps=1000, rate=2e-3)
    return encoder


def _train_upscaler(trainer: _Trainer, images: Tensor) -> nn.Module:
    upscaler = POCKET.upscaler()

    def loss() -> Tensor:
        sharp = _rgb(images[_draw(images, 32)])
        small = functional.interpolate(sharp, 8, mode="bicubic", antialias=True).clamp(0, 1)
        return functional.l1_loss(upscaler(small), sharp)

    trainer.fit("upscaler", upscaler, loss, steps=500, rate=2e-3)
    return upscaler


def _train_conditioner(trainer: _Trainer, images: Tensor, classes: Tensor) -> Any:
    """Train CLIP's stand-in on the labels of all ten classes, as CLIP knows most classes."""
    conditioner = POCKET.image_encoder()
    with seeded(8):
        head = nn.Linear(POCKET.vision_config["projection_dim"], 10)

    def loss() -> Tensor:
        rows = _draw(images, 128)
        embedding = conditioner(_clip_input(_flip_half(_rgb(images[rows])))).image_embeds
        return functional.cross_entropy(head(embedding), classes[rows], label_smoothing=0.1)

    trainer.fit("conditioner", nn.ModuleList([conditioner, head]), loss, steps=6000, rate=2e-3)
    return conditioner


def _train_vae(trainer: _Trainer, images: Tensor) -> AutoencoderKL:
    vae = POCKET.vae()

    def loss() -> Tensor:
        pictures = _flip_half(_rgb(images[_draw(images, 32)])) * 2 - 1
        posterior = vae.encode(pictures).latent_dist
        error = functional.l1_loss(vae.decode(posterior.sample()).sample, pictures)
        return error + 1e-5 * posterior.kl().mean()

    trainer.fit("vae", vae, loss, steps=2500, rate=3e-3)
    return vae


def _train_unet(
    trainer: _Trainer, latents: Tensor, embeddings: Tensor
) -> tuple[UNet2DConditionModel, IpAdapter]:
    """Train the UNet and the IP-Adapter together, through diffusers' own IP-Adapter layers."""
    unet, adapter, scheduler = POCKET.unet(), POCKET.adapter(), POCKET.scheduler()
    unet._load_ip_adapter_weights([adapter.nested_state()], low_cpu_mem_usage=False)
    tokenizer, text_encoder = POCKET.text()
    with torch.no_grad():
        tokens = tokenizer("", padding="max_length", return_tensors="pt").input_ids
        prompt = text_encoder.eval()(tokens)[0]

    def loss() -> Tensor:
        rows = _draw(latents, 64)
        noise = torch.randn_like(latents[rows])
        times = torch.randint(scheduler.config.num_train_timesteps, (len(rows),))
        kept = torch.rand(len(rows), 1, 1) >= CONDITION_DROPOUT
        predicted = unet(
            scheduler.add_noise(latents[rows], noise, times),
            times,
            prompt.expand(len(rows), -1, -1),
            added_cond_kwargs={"image_embeds": [embeddings[rows, None] * kept]},
        ).sample
        return functional.mse_loss(predicted, noise)

    trainer.fit("unet", unet, loss, steps=4000, rate=2e-3)

    trained = unet.encoder_hid_proj.image_projection_layers[0]
    projection = nn.ModuleDict({"proj": trained.image_embeds, "norm": trained.norm})
    adapter = IpAdapter(projection.state_dict(), adapter.widths)
    for target, layer in zip(
        adapter.ip_adapter.values(), cross_attention_layers(unet), strict=True
    ):
        target.load_state_dict(
            {key.replace(".0.", "."): value for key, value in layer.processor.state_dict().items()}
        )
    plain = POCKET.unet()
    plain.load_state_dict({key: unet.state_dict()[key] for key in plain.state_dict()})
    return plain, adapter


def _save_half(state: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: (v.half() if v.is_floating_point() else v).contiguous() for k, v in state.items()}, path
    )


def _clip_processor(size: int) -> CLIPImageProcessor:
    return CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size)


def write_generator(
    folder: Path, architecture: Architecture, unet: UNet2DConditionModel, vae: AutoencoderKL
) -> None:
    """Write a diffusers pipeline folder of `fp16` files. Casts `unet` and `vae` in place."""
    tokenizer, text_encoder = architecture.text()
    StableDiffusionImg2ImgPipeline(
        vae=vae.half(),
        text_encoder=text_encoder.half(),
        tokenizer=tokenizer,
        unet=unet.half(),
        scheduler=architecture.scheduler(),
        feature_extractor=_clip_processor(architecture.vision_config["image_size"]),
        safety_checker=None,
        requires_safety_checker=False,
    ).save_pretrained(folder, variant="fp16")


def write_adapter(
    folder: Path, adapter: IpAdapter, image_encoder: CLIPVisionModelWithProjection
) -> None:
    """Write an adapter in the layout of h94/IP-Adapter. Casts `image_encoder` to FP16 in place."""
    _save_half(flattened(adapter.nested_state()), folder / "models" / "ip-adapter_sd15.safetensors")
    encoder_folder = folder / "models" / "image_encoder"
    image_encoder.half().save_pretrained(encoder_folder)
    _clip_processor(image_encoder.config.image_size).save_pretrained(encoder_folder)


def write_upscaler(folder: Path, network: nn.Module) -> None:
    """Write an RRDB network as `RealESRGAN_x4plus.safetensors`, with Real-ESRGAN's names."""
    _save_half(real_esrgan_state(network), folder / "RealESRGAN_x4plus.safetensors")


def write_timm_encoder(folder: Path, network: nn.Module, config: dict[str, Any]) -> None:
    """Write an encoder in the layout of a timm hub repository."""
    _save_half(network.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
