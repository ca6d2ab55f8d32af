"""The training loop of `train`, `adapt` and `distill`, and the folder from which a run resumes."""

from __future__ import annotations

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from onesdaug import progress
from onesdaug.engines.cuda import why_torch_misses_gpu
from onesdaug.errors import BackendError, InputError, NumericalError
from onesdaug.files import locked
from onesdaug.models.weights import load_tensors, save_tensors
from onesdaug.schema import refuse_newer
from onesdaug.train.batches import Batches, step_seed

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
STATE = "state.pt"
BEST = {"pretraining": "pretrained.pth", "distillation": "distilled.pth", "episodes": "encoder.pth"}


@dataclass
class PhasePosition:
    """The progress of one phase, with the state needed to resume it."""

    epoch: int = 0
    step: int = 0
    """The steps done in the current epoch. `loss` is the sum of their losses."""
    loss: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)

    @property
    def best(self) -> dict[str, float] | None:
        """The history entry with the highest validation accuracy, or None before any validation."""
        return max(self.history, key=lambda entry: entry["accuracy"], default=None)


@dataclass(frozen=True)
class TrainingRun:
    """A resumable run: its folder, the options it was started with, and each phase's progress."""

    folder: Path
    asked: dict[str, object]
    positions: dict[str, PhasePosition]

    def save(self) -> None:
        """Write the options and the progress to the run's state file."""
        positions = {name: vars(position) for name, position in self.positions.items()}
        state = {"version": FORMAT_VERSION, "asked": self.asked, "positions": positions}
        save_tensors(state, self.folder / STATE)


@contextmanager
def open_run(folder: Path, asked: dict[str, object]) -> Iterator[TrainingRun]:
    """Start a run in `folder`, or resume the one there if its options equal `asked`.

    The folder is locked meanwhile, so that no other run can write there.
    """
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / STATE).is_file()):
        raise InputError(f"{folder} is not a training run. Give --out a new or empty folder.")
    with locked(folder / ".lock", f"Another run is training in {folder}. Give another --out."):
        resumed = (folder / STATE).is_file()
        yield TrainingRun(folder, asked, _positions(folder / STATE, asked) if resumed else {})


def _positions(path: Path, asked: dict[str, object]) -> dict[str, PhasePosition]:
    state = load_tensors(path)
    refuse_newer(path, state, FORMAT_VERSION)
    if not isinstance(state, dict) or state.keys() != {"version", "asked", "positions"}:
        raise InputError(f"{path} is not the state of a training run. Give another --out.")
    changed = [
        f"{name.replace('_', '-')} was {before} and is now {asked.get(name)}"
        for name, before in state["asked"].items()
        if asked.get(name) != before
    ]
    if changed:
        raise InputError(
            f"{path.parent} holds another run: {'; '.join(changed)}. Repeat its options to go on "
            "with it, or give another --out."
        )
    return {name: PhasePosition(**saved) for name, saved in state["positions"].items()}


SAVE_SECONDS = 60.0


class Trainable(nn.Module, ABC):
    """One phase of training. Calling it on a batch gives the loss."""

    name: str
    epochs: int
    seed: int
    measure = "validation"
    """What `validate` returns, for messages."""
    rate_options: str
    size_options: str
    """The options to lower if the loss overflows, and if memory runs out."""
    validates_start = False

    @abstractmethod
    def batches(self, epoch: int) -> Batches:
        """Return the batches of one epoch, which are the same whenever it is run."""

    @abstractmethod
    def optimizer(self) -> torch.optim.Optimizer:
        """Build the optimiser, with one parameter group for each of the `rates`."""

    @abstractmethod
    def rates(self, epochs_done: float) -> Sequence[float]:
        """Return the learning rate of each parameter group."""

    @abstractmethod
    def validate(self, device: torch.device) -> float:
        """Return a percentage that is higher for better weights."""

    def before_step(self, done: int) -> None:
        """Learn how many steps have been taken, if a layer depends on that."""

    def keep_best(self, folder: Path) -> bool:
        """Save the weights, which are the best so far, and return whether it keeps such weights."""
        return False


def choose_device(device: str) -> torch.device:
    """Return the device to train on. With `auto`, warn if there is a GPU that torch cannot use."""
    if device == "cpu" or torch.cuda.is_available():
        return torch.device("cpu" if device == "cpu" else "cuda")
    cause = why_torch_misses_gpu()
    if device == "cuda":
        cause = cause or f"torch {torch.__version__} finds no GPU. Check nvidia-smi."
        raise BackendError(f"{cause} Or use --device cpu.")
    if cause:
        log.warning(f"This runs on the CPU. {cause}")
    return torch.device("cpu")


@contextmanager
def explaining_gpu_memory(remedy: str = "lower the batch size") -> Iterator[None]:
    """Turn torch's error for a full GPU into one with a remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BackendError(
            f"The GPU ran out of memory. Close other programs that use it, or {remedy}."
        ) from error


def descend(
    optimizer: torch.optim.Optimizer,
    losses: Iterable[Mapping[str, torch.Tensor]],
    activity: str,
    steps: range,
    remedy: str,
) -> Iterator[dict[str, float]]:
    """Take a step on each of `losses`, which are computed lazily, and yield its terms by name."""
    for step, terms in zip(steps, losses, strict=True):
        progress.update(activity, step, steps.stop)
        optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()
        values = {name: term.item() for name, term in terms.items()}
        if not math.isfinite(sum(values.values())):
            raise NumericalError(
                f"The loss is not finite at step {step + 1} ({activity}). {remedy}"
            )
        yield values


@dataclass(frozen=True)
class Trainer:
    """Runs phases on a device, from where a run left off."""

    run: TrainingRun
    device: torch.device

    def finish(self, phase: Trainable) -> PhasePosition:
        """Run the phase's remaining epochs, and return its history."""
        at = self.run.positions.setdefault(phase.name, PhasePosition())
        phase.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = phase.optimizer()
        if at.weights:
            phase.load_state_dict(at.weights)
            optimizer.load_state_dict(at.optimizer)
            if at.epoch < phase.epochs:
                log.info(f"{phase.name}: resuming epoch {at.epoch + 1} at step {at.step}")
        elif phase.validates_start:
            self._validate(phase, at, {})
        while at.epoch < phase.epochs:
            with (
                explaining_gpu_memory(f"start a new run with {phase.size_options}"),
                torch.backends.cudnn.flags(enabled=True, benchmark=True),
            ):
                self._epoch(phase, optimizer, at)
        return at

    def _epoch(self, phase: Trainable, optimizer: torch.optim.Optimizer, at: PhasePosition) -> None:
        def save() -> float:
            at.weights, at.optimizer = phase.state_dict(), optimizer.state_dict()
            self.run.save()
            return time.monotonic()

        batches, saved = phase.batches(at.epoch), time.monotonic()
        steps, activity = len(batches.groups), f"{phase.name}: epoch {at.epoch + 1}/{phase.epochs}"
        remedy = f"The saved weights are kept. Start a new run with a lower {phase.rate_options}."

        def losses() -> Iterator[dict[str, torch.Tensor]]:
            for batch in batches.read(self.device, at.step):
                done = at.epoch * steps + at.step
                torch.manual_seed(step_seed(phase.seed, done))  # For dropout.
                phase.before_step(done)
                rates = phase.rates(done / steps)
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate
                yield {"loss": phase(*batch)}

        phase.train()
        for terms in descend(optimizer, losses(), activity, range(at.step, steps), remedy):
            at.step, at.loss = at.step + 1, at.loss + terms["loss"]
            if time.monotonic() - saved > SAVE_SECONDS:
                saved = save()
        mean = at.loss / steps
        at.epoch, at.step, at.loss = at.epoch + 1, 0, 0.0
        self._validate(phase, at, {"loss": mean})
        save()

    def _validate(self, phase: Trainable, at: PhasePosition, found: dict[str, float]) -> None:
        progress.update(f"{phase.name}: validating")
        accuracy = phase.eval().validate(self.device)
        at.history.append({"epoch": at.epoch, **found, "accuracy": accuracy})
        improved = at.best is at.history[-1] and phase.keep_best(self.run.folder)
        loss = f"loss {found['loss']:.3f}, " if found else ""
        log.info(
            f"{phase.name}, epoch {at.epoch}/{phase.epochs}: {loss}{phase.measure} {accuracy:.2f}%"
            + (" (best, saved)" if improved else "")
        )


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return T² times the mean over images of KL(teacher ‖ student), from logits divided by T."""
    student, teacher = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return temperature**2 * divergence
