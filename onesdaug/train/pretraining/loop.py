"""The training loop: it runs each phase, validates each epoch, and saves often for resuming."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from onesdaug.engines.torch_build import why_torch_misses_gpu
from onesdaug.errors import BackendError, InputError, NumericalError
from onesdaug.fewshot.heads.feat import FeatHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.files import file_digest, key_of
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.decoding import check_images
from onesdaug.inputs.sampling import draw_episodes
from onesdaug.models.checkpoints import Checkpoint, load_checkpoint
from onesdaug.models.fewshot import NETWORKS, ResNet12
from onesdaug.progress import SILENT, Progress
from onesdaug.train.pretraining.batches import Batches, step_seed
from onesdaug.train.pretraining.phases import Distillation, EpisodicTraining, Phase, Pretraining
from onesdaug.train.pretraining.plan import TrainingPlan
from onesdaug.train.pretraining.runs import BEST, PhasePosition, TrainingRun, open_run

SAVE_SECONDS = 60.0
_VALIDATION_EPISODES = 600


@dataclass(frozen=True)
class Trained:
    """The result of a run: the last phase's best checkpoint, and the history of every phase."""

    checkpoint: Path
    accuracy: float
    """The checkpoint's few-shot accuracy on the validation classes, in percent."""
    device: str
    history: dict[str, list[dict[str, float]]]


def train(
    plan: TrainingPlan,
    base: Dataset,
    validation: Dataset,
    out: Path,
    *,
    init: Path | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Trained:
    """Train an encoder through the plan's phases, resuming the run in `out` if there is one.

    `init` is a checkpoint to start from, which takes the place of pretraining.
    """
    place = choose_device(device, progress)
    start = load_checkpoint(init) if init else None
    if start and not isinstance(start.network, NETWORKS[plan.arch]):
        raise InputError(f"{init} is not a {plan.arch}. Give the --arch that it has.")
    if plan.distill_epochs and not (start or plan.pretrain_epochs):
        raise InputError("Distillation needs a teacher. Give --pretrain-epochs or --init.")
    # `epochs` is left out: it affects no earlier step, so a resumed run may be given more.
    asked = plan.model_dump(exclude={"epochs"}) | {
        "init": init and file_digest(init)[:16],
        "dataset": _fingerprint(base),
        "validation": _fingerprint(validation),
    }
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else "the CPU"
    with open_run(out, asked) as run:
        progress.note(
            f"Training on {name}: {len(base.paths):,} images of {len(base.classes)} classes, "
            f"validated on {len(validation.classes)} other classes."
        )
        if not run.positions:
            check_images(base.paths + validation.paths, base.bit_depth, progress)
            run.save()
        trainer = _Trainer(run, validation, place, progress)
        torch.manual_seed(plan.seed)
        network = start.network if start else NETWORKS[plan.arch]()
        if plan.pretrain_epochs:
            best, accuracy = trainer.finish(Pretraining(plan, base, network))
            start = load_checkpoint(best)
        if plan.distill_epochs:
            assert start is not None
            best, accuracy = trainer.finish(Distillation(plan, base, start))
            start = load_checkpoint(best)
        if plan.epochs:
            torch.manual_seed(plan.seed)
            phase = EpisodicTraining(plan, base, start.network if start else network, start)
            best, accuracy = trainer.finish(phase)
        return Trained(best, accuracy, name, {n: p.history for n, p in run.positions.items()})


def choose_device(device: str, progress: Progress = SILENT) -> torch.device:
    """Return the device to train on. With `auto`, warn if there is a GPU that torch cannot use."""
    if device == "cpu" or torch.cuda.is_available():
        return torch.device("cpu" if device == "cpu" else "cuda")
    cause = why_torch_misses_gpu()
    if device == "cuda":
        cause = cause or f"torch {torch.__version__} finds no GPU. Check nvidia-smi."
        raise BackendError(f"{cause} Or use --device cpu.")
    if cause:
        progress.warn(f"This runs on the CPU. {cause}")
    return torch.device("cpu")


def _fingerprint(dataset: Dataset) -> str:
    names = {name: [path.name for path in paths] for name, paths in dataset.classes.items()}
    depth = f" of {dataset.bit_depth} bits" if dataset.bit_depth else ""
    return f"{len(dataset.paths)} images{depth} ({key_of(names)})"


@dataclass(frozen=True)
class _Trainer:
    run: TrainingRun
    validation: Dataset
    device: torch.device
    progress: Progress

    def finish(self, phase: Phase) -> tuple[Path, float]:
        """Run the phase's remaining epochs, and return its best checkpoint and that accuracy."""
        at, path = self.run.positions.setdefault(phase.name, PhasePosition()), self._best(phase)
        phase.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = phase.optimizer()
        if at.weights:
            phase.load_state_dict(at.weights)
            optimizer.load_state_dict(at.optimizer)
            if at.epoch < phase.epochs:
                self.progress.note(f"{phase.name}: resuming epoch {at.epoch + 1} at step {at.step}")
        elif isinstance(phase, EpisodicTraining) and phase.attention is None:
            self._validate(phase, at, {})  # Episodes do not always improve on their start.
        while at.epoch < phase.epochs:
            try:
                with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                    self._epoch(phase, optimizer, at)
            except torch.OutOfMemoryError as error:
                raise BackendError(
                    "The GPU ran out of memory. Close other programs that use it, or start a new "
                    "run with a lower --batch-size or fewer --queries."
                ) from error
        assert at.best is not None
        return path, at.best["accuracy"]

    def _best(self, phase: Phase) -> Path:
        return self.run.folder / BEST[phase.name]

    def _epoch(self, phase: Phase, optimizer: torch.optim.Optimizer, at: PhasePosition) -> None:
        def save() -> float:
            at.weights, at.optimizer = phase.state_dict(), optimizer.state_dict()
            self.run.save()
            return time.monotonic()

        batches, saved = phase.batches(at.epoch), time.monotonic()
        steps, activity = len(batches.groups), f"{phase.name}: epoch {at.epoch + 1}/{phase.epochs}"
        phase.train()
        for batch in batches.read(self.device, at.step):
            self.progress.update(activity, at.step, steps)
            done = at.epoch * steps + at.step
            torch.manual_seed(step_seed(phase.plan.seed, done))  # For dropout.
            if isinstance(phase.network, ResNet12):
                phase.network.steps = done
            for group, rate in zip(optimizer.param_groups, phase.rates(done / steps), strict=True):
                group["lr"] = rate
            loss = phase(*batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            at.step, at.loss = at.step + 1, at.loss + loss.item()
            if not math.isfinite(at.loss):
                raise NumericalError(
                    f"The loss is not finite ({activity}). The best weights so far are kept. Start "
                    "a new run with a lower --pretrain-rate or --rate."
                )
            if time.monotonic() - saved > SAVE_SECONDS:
                saved = save()
        mean = at.loss / steps
        at.epoch, at.step, at.loss = at.epoch + 1, 0, 0.0
        self._validate(phase, at, {"loss": mean})
        save()

    def _validate(self, phase: Phase, at: PhasePosition, found: dict[str, float]) -> None:
        self.progress.update(f"{phase.name}: validating")
        accuracy = self._accuracy(phase.eval().model, phase.plan)
        at.history.append({"epoch": at.epoch, **found, "accuracy": accuracy})
        if improved := at.best is at.history[-1]:
            phase.model.save(self._best(phase))
        loss = f"loss {found['loss']:.3f}, " if found else ""
        self.progress.note(
            f"{phase.name}, epoch {at.epoch}/{phase.epochs}: {loss}validation {accuracy:.2f}%"
            + (" (best, saved)" if improved else "")
        )

    @torch.no_grad()
    def _accuracy(self, model: Checkpoint, plan: TrainingPlan) -> float:
        """Return the validation accuracy in percent.

        It uses the same episodes each time, and the head that a bundle will run.
        """
        count = len(self.validation.paths)
        groups = np.array_split(np.arange(count), math.ceil(count / plan.batch_size))
        batches = Batches(self.validation, model.usage, groups).read(self.device)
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
