"""The losses of distillation and of SKD's rotation task (Rajasegaran et al., 2020)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return T² times the mean over images of KL(teacher ‖ student), from logits divided by T."""
    student, teacher = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return temperature**2 * divergence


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
