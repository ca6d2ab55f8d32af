"""Fine-tuning an encoder and a new head on a support set and a pool of other images."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError, NumericalError
from onesdaug.fewshot.heads.linear import FittedLinear
from onesdaug.fewshot.heads.logistic import LogisticHead
from onesdaug.models.encoders.lookup import find_encoder
from onesdaug.models.encoders.networks import Encoder
from onesdaug.train.adapt.batches import FileBatches, StepBatches, Support
from onesdaug.train.adapt.plan import AdaptationPlan, Pool
from onesdaug.train.batches import normalised, prefetched
from onesdaug.train.loop import descend, distillation_loss, explaining_gpu_memory


class Student(nn.Module):
    """A trainable copy of the encoder, with a linear head and optionally one for pool classes."""

    def __init__(
        self, network: nn.Module, teacher: np.ndarray, plan: AdaptationPlan, pool_classes: int = 0
    ) -> None:
        """Copy `network` and add the heads. `teacher` has a row of weights and a bias per class."""
        super().__init__()
        self.plan = plan
        self.network = deepcopy(network).requires_grad_()
        convolutions = (m for m in self.network.modules() if isinstance(m, nn.Conv2d))
        next(convolutions, nn.Identity()).requires_grad_(False)  # As in the published code.
        classes, width = len(teacher), teacher.shape[1] - 1
        self.register_buffer("teacher", torch.tensor(teacher, dtype=torch.float32))
        self.head = nn.Linear(width, classes)
        if plan.head_start == "teacher":
            rows = self.get_buffer("teacher")
            self.head.load_state_dict({"weight": rows[:, :-1], "bias": rows[:, -1]})
        self.pool_head = nn.Linear(width, pool_classes) if pool_classes else None

    def optimizer(self) -> torch.optim.Optimizer:
        """Build the SGD optimiser, with one learning rate for the network and one for the heads."""
        heads = [*self.head.parameters(), *(self.pool_head or nn.Identity()).parameters()]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.network.parameters() if p.requires_grad]},
            {"params": heads, "lr": self.plan.head_rate},
        ]
        return torch.optim.SGD(groups, self.plan.rate, momentum=0.9, weight_decay=5e-4)

    def train(self, mode: bool = True) -> Student:
        """Set training mode, but leave batch normalisation frozen if the plan says so."""
        super().train(mode)
        for module in self.modules():
            if self.plan.batch_norm == "frozen" and isinstance(
                module, nn.modules.batchnorm._BatchNorm
            ):
                module.eval()
        return self

    def forward(
        self, pixels: Tensor, labels: Tensor, frozen: Tensor, pool_labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the scalar terms of the loss, by name.

        `pixels` are (support + pool, 3, side, side), and `labels` are the support's. `frozen` is
        the original encoder's features of the pool images, as (pool, width).
        """
        features = functional.normalize(self.network(pixels))
        support, pool = features.split([len(labels), len(frozen)])
        terms = {"support": functional.cross_entropy(self.head(support), labels)}
        frozen, rows = functional.normalize(frozen), self.get_buffer("teacher")
        if self.plan.method == "hallucinate":
            taught = functional.linear(frozen, rows[:, :-1], rows[:, -1])
            terms["pool"] = distillation_loss(self.head(pool), taught, self.plan.temperature)
        elif self.plan.method == "features":
            terms["pool"] = (pool - frozen).square().sum(1).mean()
        if self.pool_head is not None and pool_labels is not None:
            terms["kept"] = functional.cross_entropy(self.pool_head(pool.detach()), pool_labels)
        return terms


def rows_of(head: nn.Linear) -> np.ndarray:
    """Return a layer's weights and biases as `FittedLinear.rows`."""
    return torch.column_stack([head.weight, head.bias]).detach().cpu().numpy()


_AT_ONCE = 64


def load_trainable(recipe: EncoderRecipe, digest: str | None = None) -> Encoder:
    """Load the recipe's encoder as a torch model. Refuse ONNX, or weights other than `digest`."""
    part = find_encoder(recipe)
    if digest not in (None, part.digest):
        raise InputError(
            f"{recipe.model} no longer has the weights that the bundle was exported from. Export "
            "it again."
        )
    encoder = part.load()
    if not isinstance(encoder, Encoder):
        raise InputError(
            f"{recipe.model} is an ONNX graph, which cannot be trained. Give --encoder the model "
            "that it came from."
        )
    return encoder


def encoder_of(bundle: Bundle) -> Encoder:
    """Load a bundle's encoder from where its export found it, since ONNX cannot be trained."""
    manifest = bundle.manifest
    bundle.refuse_random(["encode"])
    return load_trainable(manifest.recipe.encoder, manifest.weight_digests.get("encoder"))


@dataclass(frozen=True)
class FineTuned:
    """The result of fine-tuning: the student, the head that taught it, and the losses."""

    student: Student
    teacher: FittedLinear
    losses: list[dict[str, float]]
    """The terms of the loss at each step, by name."""

    @property
    def head(self) -> FittedLinear:
        """The student's own head, which scores the features of the student's network."""
        return FittedLinear(self.teacher.head, rows_of(self.student.head))


class FineTuner:
    """Fine-tunes copies of an encoder. The pool is encoded once, however many episodes follow."""

    def __init__(self, encoder: Encoder, pool: Pool, device: torch.device) -> None:
        self.encoder = encoder
        self.pool = pool
        self._device = device
        encoder.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, pictures: np.ndarray, network: nn.Module | None = None) -> np.ndarray:
        """Encode (..., side, side, 3) bytes to (..., width), by `network` or the frozen encoder."""
        flat = torch.from_numpy(pictures.reshape(-1, *pictures.shape[-3:]))
        found = [self._encode(part.to(self._device), network) for part in flat.split(_AT_ONCE)]
        return np.concatenate(found).reshape(*pictures.shape[:-3], -1)

    def encode_files(
        self, paths: Sequence[Path], activity: str, network: nn.Module | None = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch's slice of `paths` and features, by `network` or the frozen encoder."""
        files = FileBatches(paths, self.encoder.pixels.preprocessing, _AT_ONCE, self.pool.reader)
        batches = prefetched(files, range(math.ceil(len(paths) / _AT_ONCE)), self._device)
        for number, (pictures,) in enumerate(batches):
            progress.update(activity, number * _AT_ONCE, len(paths))
            yield slice(number * _AT_ONCE, (number + 1) * _AT_ONCE), self._encode(pictures, network)

    @cached_property
    def pool_features(self) -> np.ndarray:
        """The frozen encoder's features of the pool, as (images, width).

        They are kept in a nameless temporary file, which the system pages in and out.
        """
        table = None
        for rows, found in self.encode_files(self.pool.paths, "encoding the pool"):
            if table is None:
                with tempfile.TemporaryFile() as file:
                    table = np.memmap(
                        file, np.float32, "w+", 0, (len(self.pool.paths), found.shape[1])
                    )
            table[rows] = found
        assert table is not None
        return table

    def adapt(
        self, support: Support, plan: AdaptationPlan, activity: str = "fine-tuning"
    ) -> FineTuned:
        """Fit a logistic teacher to the support's frozen features, then fine-tune a student."""
        strength = plan.teacher_strength(len(support.labels))
        head = LogisticHead(original_weight=support.original_weight, strength=strength)
        features = self.features(support.pictures).astype(np.float64)
        teacher = head.fit_merged(head.merge_support(features), support.labels)
        frozen = self.pool_features if plan.pool_count else np.zeros((0, features.shape[-1]))
        sizing = self.encoder.pixels.preprocessing
        steps = StepBatches(support, self.pool.paths, sizing, plan, self.pool.reader)
        torch.manual_seed(plan.seed)
        kept = len(self.pool.classes) * plan.keep_pool
        student = Student(self.encoder.network, teacher.rows, plan, kept).to(self._device).train()

        def terms() -> Iterator[dict[str, Tensor]]:
            for pictures, labels, rows in prefetched(steps, range(plan.steps), self._device):
                drawn, classes = rows.cpu().numpy(), self.pool.labels
                own = None if classes is None else self._tensor(classes[drawn]).long()
                taught = self._tensor(frozen[drawn]).float()
                yield student(self._pixels(pictures), labels.long(), taught, own)

        optimizer, remedy = student.optimizer(), "Lower the learning rates."
        with explaining_gpu_memory():
            losses = list(descend(optimizer, terms(), activity, range(plan.steps), remedy))
        return FineTuned(student.eval(), teacher, losses)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _pixels(self, pictures: Tensor) -> Tensor:
        return normalised(pictures, self.encoder.pixels.mean, self.encoder.pixels.std)

    @torch.no_grad()
    def _encode(self, pictures: Tensor, network: nn.Module | None) -> np.ndarray:
        with explaining_gpu_memory():
            found = (self.encoder.network if network is None else network)(self._pixels(pictures))
        if not found.isfinite().all():
            raise NumericalError(
                "The encoder gave NaN or infinity. Check its weights, or lower the learning rates."
            )
        return found.cpu().numpy()
