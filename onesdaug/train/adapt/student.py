"""The network that is fine-tuned, with its heads, its loss and its optimiser."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from onesdaug.train.adapt.plan import AdaptationPlan
from onesdaug.train.pretraining.losses import distillation_loss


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
