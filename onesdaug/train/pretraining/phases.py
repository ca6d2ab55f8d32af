"""The phases of training: the batches, the loss and the learning rate of each."""

from __future__ import annotations

import math
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override

from onesdaug.errors import InputError
from onesdaug.fewshot.heads.prototype import FeatHead, PrototypeHead
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.sampling import draw_episodes
from onesdaug.models.encoders.few_shot import (
    Checkpoint,
    ConvNet,
    ResNet12,
    SetAttention,
    feat_usage,
)
from onesdaug.train.batches import Batches, augmentation
from onesdaug.train.loop import BEST, Trainable, distillation_loss
from onesdaug.train.pretraining.plan import TrainingPlan

_VALIDATION_EPISODES = 600
_WEIGHT_DECAY = 5e-4
_HEAD_SPEED = 10
_SKD_TEMPERATURE = 4.0
_SKD_TURN_WEIGHT = 0.1


class Phase(Trainable):
    """A phase of `train`, which is validated on few-shot episodes of other classes."""

    rate_options = "--pretrain-rate or --rate"
    size_options = "a lower --batch-size or fewer --queries"
    model: Checkpoint
    """The checkpoint that this phase produces. It shares the weights that are being trained."""
    validation: Dataset

    def __init__(self, plan: TrainingPlan, dataset: Dataset, network: ConvNet | ResNet12) -> None:
        super().__init__()
        self.plan, self.seed = plan, plan.seed
        self.dataset = dataset
        self.network = network

    @override
    def before_step(self, done: int) -> None:
        if isinstance(self.network, ResNet12):
            self.network.steps = done

    @override
    def keep_best(self, folder: Path) -> bool:
        self.model.save(folder / BEST[self.name])
        return True

    @override
    @torch.no_grad()
    def validate(self, device: torch.device) -> float:
        """Return the accuracy on the same episodes each time, with the head that a bundle runs."""
        model, plan = self.model, self.plan
        count = len(self.validation.paths)
        groups = np.array_split(np.arange(count), math.ceil(count / plan.batch_size))
        batches = Batches(self.validation, model.usage, groups).read(device)
        features = torch.cat([model.network(pixels) for pixels, _ in batches]).cpu().numpy()
        head = FeatHead(attention=model.head) if model.head else PrototypeHead()
        truth = np.arange(plan.way)[:, None]
        support = head.merge_support(features[:, None])
        drawn = islice(draw_episodes(self.validation, plan.shape, [0]), _VALIDATION_EPISODES)
        right = [
            head.fit_means(support[shots].mean(1)).choose(features[queries]) == truth
            for shots, queries in (np.split(episode[..., 0], [plan.shot], 1) for episode in drawn)
        ]
        return 100 * float(np.mean(right))

    @override
    def optimizer(self) -> torch.optim.Optimizer:
        """Build the plan's optimiser, for the network and for the layers on top of it."""
        below = ("network.", "teacher.")
        top = [value for name, value in self.named_parameters() if not name.startswith(below)]
        groups: list[dict[str, Any]] = [{"params": self.network.parameters()}, {"params": top}]
        if self.plan.optimizer == "adam":
            decay = _WEIGHT_DECAY if isinstance(self, Pretraining) else 0
            return torch.optim.Adam(groups, weight_decay=decay)
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=_WEIGHT_DECAY)


class Pretraining(Phase):
    """Training as a classifier of all base classes, optionally with SKD's rotation task."""

    name = "pretraining"

    def __init__(self, plan: TrainingPlan, dataset: Dataset, network: ConvNet | ResNet12) -> None:
        super().__init__(plan, dataset, network)
        self.epochs = plan.pretrain_epochs
        self.classifier = nn.Linear(network.width, len(dataset.classes))
        self.rotations = nn.Linear(len(dataset.classes), 4) if plan.rotation_weight else None
        usage = feat_usage(plan.arch, 1.0, plan.size)
        self.model = Checkpoint(network, None, usage, self.classifier)

    @override
    def batches(self, epoch: int) -> Batches:
        seed = (self.plan.seed, 1, epoch)
        order = np.random.default_rng(seed).permutation(len(self.dataset.paths))
        groups = np.array_split(order, max(1, len(order) // self.plan.batch_size))
        augment = augmentation(self.plan.augment, self.model.usage.crop)
        return Batches(self.dataset, self.model.usage, groups, augment, seed)

    @override
    def rates(self, epochs_done: float) -> tuple[float, float]:
        drops = sum(epochs_done >= share * self.epochs for share in (0.7, 0.9))
        return (self.plan.pretrain_rate * 0.1**drops,) * 2

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for pixels of (images, 3, side, side) and their class numbers."""
        if self.rotations is None:
            return functional.cross_entropy(self.classifier(self.network(pixels)), labels)
        logits = self.classifier(self.network(turned(pixels, 0, 1, 2, 3)))
        loss = functional.cross_entropy(logits, labels.repeat(4))
        return loss + self.plan.rotation_weight * rotation_loss(self.rotations(logits))


class SelfDistillation(Pretraining):
    """SKD's second generation: self-distillation from a frozen copy of the pretrained classifier.

    The network learns to match that copy's logits, and to give the same ones for an image that is
    upside down.
    """

    name = "distillation"

    def __init__(self, plan: TrainingPlan, dataset: Dataset, start: Checkpoint) -> None:
        if start.classifier is None:
            raise InputError(
                "SelfDistillation needs a checkpoint with its classifier, such as pretrained.pth. "
                "Give another --init, or --distill-epochs 0."
            )
        super().__init__(plan, dataset, start.network)
        self.epochs = plan.distill_epochs
        self.classifier, self.rotations = start.classifier, None
        self.teacher = deepcopy(nn.Sequential(start.network, start.classifier))
        self.model = Checkpoint(start.network, None, start.usage, start.classifier)

    @override
    def rates(self, epochs_done: float) -> tuple[float, float]:
        return (self.plan.distill_rate,) * 2

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss for pixels of (images, 3, side, side). Labels are not used."""
        with torch.no_grad():
            taught = self.teacher.eval()(pixels)
        upright, upside_down = self.classifier(self.network(turned(pixels, 0, 2))).chunk(2)
        apart = torch.linalg.vector_norm(upright - upside_down, dim=1).mean()
        return distillation_loss(upright, taught, _SKD_TEMPERATURE) + _SKD_TURN_WEIGHT * apart


class EpisodicTraining(Phase):
    """Training on few-shot episodes, with the loss of ProtoNet or of FEAT."""

    name = "episodes"

    def __init__(
        self,
        plan: TrainingPlan,
        dataset: Dataset,
        network: ConvNet | ResNet12,
        start: Checkpoint | None = None,
    ) -> None:
        super().__init__(plan, dataset, network)
        self.epochs = plan.epochs
        self.attention = None
        if plan.head == "feat":
            self.attention = (start and start.attention) or SetAttention(network.width)
        self.validates_start = self.attention is None  # Episodes do not always improve on it.
        usage = start.usage if start else feat_usage(plan.arch, 1.0, plan.size)
        usage = usage.model_copy(update={"temperature": plan.temperature})
        self.model = Checkpoint(network, self.attention, usage)

    @override
    def batches(self, epoch: int) -> Batches:
        drawn = draw_episodes(self.dataset, self.plan.shape, (self.plan.seed, 2, epoch))
        groups = [episode.ravel() for episode in islice(drawn, self.plan.episodes)]
        return Batches(self.dataset, self.model.usage, groups)

    @override
    def rates(self, epochs_done: float) -> tuple[float, float]:
        rate = self.plan.rate * self.plan.decay ** (epochs_done // self.plan.decay_every)
        return rate, _HEAD_SPEED * rate

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Return the scalar loss of one episode of (way x (shot + queries), 3, side, side).

        The images are ordered by class, so `labels` is not used.
        """
        features = self.network(pixels).unflatten(0, (self.plan.way, -1))
        return episode_loss(features, self.attention, self.plan)


def episode_loss(features: Tensor, attention: SetAttention | None, plan: TrainingPlan) -> Tensor:
    """Return ProtoNet's loss, or FEAT's with `attention`, for (way, shot + queries, width)."""
    means, queries = features[:, : plan.shot].mean(1), features[:, plan.shot :]
    if attention is None:
        return _nearest_loss(queries, means, plan.temperature)
    loss = _nearest_loss(queries, attention(means[None])[0], plan.temperature)
    # FEAT's second loss: adapted together, a class's images should keep their mean near each one.
    together = _nearest_loss(features, attention(features).mean(1), plan.auxiliary_temperature)
    return loss + plan.auxiliary_weight * together


def _nearest_loss(features: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    way, count = features.shape[:2]
    distances = (features.flatten(0, 1)[:, None] - prototypes).square().sum(-1)
    truth = torch.arange(way, device=features.device).repeat_interleave(count)
    return functional.cross_entropy(-distances / temperature, truth)


def turned(pixels: Tensor, *quarters: int) -> Tensor:
    """Concatenate a rotated copy of the batch for each number of quarter turns."""
    copies = torch.cat([pixels.rot90(quarter, (2, 3)) for quarter in quarters])
    return copies.contiguous(memory_format=torch.channels_last)


def rotation_loss(logits: Tensor) -> Tensor:
    """Return the binary cross-entropy of predicting each image's rotation.

    `logits` are (images, 4), for the batch that `turned(pixels, 0, 1, 2, 3)` gives.
    """
    truth = torch.eye(4, device=logits.device).repeat_interleave(len(logits) // 4, 0)
    return functional.binary_cross_entropy_with_logits(logits, truth)
