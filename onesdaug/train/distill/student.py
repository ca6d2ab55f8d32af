"""Making a student, and fine-tuning it to give its teacher's features."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import transforms
from typing_extensions import override

from onesdaug import progress
from onesdaug.engines.host import cpu_flags
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.reader import Reader
from onesdaug.models.encoders.networks import Blueprint, Encoder, Pooled, Projected
from onesdaug.train.adapt.fine_tuner import FineTuner
from onesdaug.train.adapt.plan import Pool
from onesdaug.train.batches import Batches
from onesdaug.train.distill.plan import DistillationPlan
from onesdaug.train.loop import Trainable

_WARM_UP, _WEIGHT_DECAY = 0.05, 0.01
_RATES = {"batch norm": 1e-3, "other": 5e-5}
"""The default learning rates. A pretrained transformer loses what it knew at a ConvNet's rate."""


def with_conditioner(encoder: Encoder, clip: Any) -> Encoder:
    """Return an encoder whose features are followed by those of the generator's CLIP."""
    pixels = encoder.pixels
    config = clip.config.to_dict() | {"_name_or_path": ""}  # It would hold an absolute path.
    own = Blueprint(kind="transformers", config=config, output="image_embeds")
    config = {"side": pixels.preprocessing.crop, "clip_side": clip.config.image_size}
    config |= {"mean": list(pixels.mean), "std": list(pixels.std)}
    both = Blueprint(kind="with conditioner", config=config, parts=(encoder.blueprint, own))
    network = both.around(encoder.network, Pooled(clip, own.output))
    return replace(encoder, network=network.eval(), blueprint=both)


def projected(encoder: Encoder, weights: np.ndarray, bias: np.ndarray) -> Encoder:
    """Return the encoder under a linear layer with these weights, of (outputs, inputs)."""
    config = {"width": weights.shape[1], "teacher_width": len(weights)}
    blueprint = Blueprint(kind="projected", config=config, parts=(encoder.blueprint,))
    network = blueprint.around(encoder.network)
    layer = {"weight": torch.from_numpy(weights), "bias": torch.from_numpy(bias)}
    network.get_submodule("projection").load_state_dict(layer)
    return replace(encoder, network=network.eval(), blueprint=blueprint)


def features_of(
    encoder: Encoder, paths: Sequence[Path], device: torch.device, reader: Reader
) -> np.ndarray:
    """Return (images, width) in FP32."""
    with progress.hidden():
        return FineTuner(encoder, Pool(list(paths), reader=reader), device).pool_features


def has_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for BF16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu_flags())


@dataclass(frozen=True)
class TrainingImages:
    """Images, each with the teacher's merged features."""

    paths: list[Path]
    targets: np.ndarray
    """(images, width), which may be mapped from a file."""
    reader: Reader


class _NumberedImages(Dataset):
    """Images whose labels are their own numbers, by which their targets are found."""

    @cached_property
    def labels(self) -> np.ndarray:
        return np.arange(len(self.paths))


class FeatureRegression(Trainable):
    """Fine-tuning a `projected` encoder by the squared error from its teacher's features."""

    name = "distilling"
    measure = "agreement"
    rate_options = "--rate"
    size_options = "a lower --train-batch-size"

    def __init__(
        self,
        student: Encoder,
        plan: DistillationPlan,
        taught_on: TrainingImages,
        agreement: Callable[[Encoder], float],
        seed: int,
    ) -> None:
        super().__init__()
        assert isinstance(student.network, Projected)
        self.network = student.network
        self.seed, self.epochs = seed, plan.epochs_for(len(taught_on.paths))
        self._student, self._plan, self._taught_on = student, plan, taught_on
        self._agreement = agreement
        self._images = _NumberedImages(Path(), {"": taught_on.paths}, taught_on.reader)
        self._variance = max(float(np.var(taught_on.targets[:4096], 0).mean()), 1e-12)
        normed = any(isinstance(one, nn.BatchNorm2d) for one in self.modules())
        self._rate = plan.rate or _RATES["batch norm" if normed else "other"]

    @override
    def batches(self, epoch: int) -> Batches:
        seed, count, pixels = (
            (self.seed, 3, epoch),
            len(self._taught_on.paths),
            self._student.pixels,
        )
        groups = np.array_split(
            np.random.default_rng(seed).permutation(count), self._plan.steps_in_epoch(count)
        )
        # There is no flip: it would mirror the writing that often tells products apart.
        crop = transforms.RandomResizedCrop(pixels.preprocessing.crop, (0.35, 1))
        changes = transforms.Compose([crop, transforms.ColorJitter(0.4, 0.3, 0.2)])
        return Batches(self._images, pixels, groups, changes if self._plan.augment else None, seed)

    @override
    def optimizer(self) -> torch.optim.Optimizer:
        parts = (self.network.network, self.network.projection)
        groups = [{"params": part.parameters()} for part in parts]
        return torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY, fused=True)

    @override
    def rates(self, epochs_done: float) -> tuple[float, float]:
        steps = self.epochs * self._plan.steps_in_epoch(len(self._taught_on.paths))
        share = epochs_done / self.epochs
        rate = (
            self._rate * min(1, (share + 1 / steps) / _WARM_UP) * math.cos(math.pi * share / 2) ** 2
        )
        return rate, rate * math.sqrt(self._variance)  # The layer's weights scale with its targets.

    def forward(self, pixels: Tensor, rows: Tensor) -> Tensor:
        """Return the share of the targets' variance that the student leaves unexplained."""
        targets = torch.from_numpy(self._taught_on.targets[rows.cpu().numpy()]).to(pixels.device)
        with torch.autocast(pixels.device.type, torch.bfloat16, has_bf16(pixels.device)):
            features = self.network.network(pixels)
        return (
            self.network.projection(features.float()) - targets
        ).square().mean() / self._variance

    @override
    def validate(self, device: torch.device) -> float:
        return self._agreement(self._student)


def seconds_to_train(
    start: Encoder,
    plan: DistillationPlan,
    paths: list[Path],
    device: torch.device,
    reader: Reader,
) -> float:
    """Time a few steps of a copy of the encoder, and return the time that all should take."""
    width = features_of(start, paths[:1], device, reader).shape[1]
    student = projected(
        replace(start, network=deepcopy(start.network)), np.eye(width), np.zeros(width)
    )
    some = paths[: plan.train_batch_size]
    taught_on = TrainingImages(some, np.zeros((len(some), width), np.float32), reader)
    phase = FeatureRegression(student, plan, taught_on, lambda _: 0, 0).to(device).train()
    for _ in range(2):  # The first step also prepares the kernels.
        began = time.monotonic()
        loss = phase(*next(phase.batches(0).read(device)))
        loss.backward()
        loss.item()
    return (time.monotonic() - began) / len(some) * len(paths) * plan.epochs_for(len(paths))


_BLOCK = 4096
_PENALTIES = np.logspace(-4, 1, 11)


def fit_projection(
    features: np.ndarray, targets: np.ndarray, *, same_space: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and bias of a ridge regression. The tables are read a block at a time.

    The penalty is chosen by generalised cross-validation. With `same_space`, the first features are
    the teacher's own of the original image, and the fit is shrunk towards them and not towards 0.
    """
    count, width = features.shape
    mean, target_mean = features.mean(0, np.float64), targets.mean(0, np.float64)
    moments = np.zeros((width + targets.shape[1],) * 2)
    for start in range(0, count, _BLOCK):
        rows = slice(start, start + _BLOCK)
        both = np.hstack([features[rows] - mean, targets[rows] - target_mean])
        moments += both.T @ both / count
    gram, cross = moments[:width, :width], moments[:width, width:]
    base = np.eye(*cross.shape) * same_space
    base *= np.sum(base * cross) / max(np.sum(base * (gram @ base)), 1e-30)
    left = np.trace(moments[width:, width:]) - np.sum(base * cross)

    # The floor keeps a feature that hardly varies in the pool from getting a huge weight.
    spread = np.sqrt(np.diag(gram) + 0.01 * np.median(np.diag(gram)) + 1e-12)[:, None]
    values, axes = np.linalg.eigh(gram / spread / spread.T)
    values, along = np.maximum(values, 0), axes.T @ ((cross - gram @ base) / spread)

    def error(penalty: float) -> float:
        explained = np.square(along).sum(1) @ ((values + 2 * penalty) / (values + penalty) ** 2)
        return float(left - explained) / (count - np.sum(values / (values + penalty))) ** 2

    weights = base + axes @ (along / (values + min(_PENALTIES, key=error))[:, None]) / spread
    return weights.T, target_mean - mean @ weights
