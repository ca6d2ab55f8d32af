"""Training an encoder on base classes, through each phase of a plan."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from onesdaug.errors import InputError
from onesdaug.files import file_digest, key_of
from onesdaug.inputs.datasets import Dataset
from onesdaug.models.encoders.few_shot import NETWORKS, load_checkpoint
from onesdaug.train.loop import BEST, Trainer, choose_device, open_run
from onesdaug.train.pretraining.phases import EpisodicTraining, Phase, Pretraining, SelfDistillation
from onesdaug.train.pretraining.plan import TrainingPlan

log = logging.getLogger(__name__)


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
) -> Trained:
    """Train an encoder through the plan's phases, resuming the run in `out` if there is one.

    `init` is a checkpoint to start from, which takes the place of pretraining.
    """
    place = choose_device(device)
    start = load_checkpoint(init) if init else None
    if start and not isinstance(start.network, NETWORKS[plan.arch]):
        raise InputError(f"{init} is not a {plan.arch}. Give the --arch that it has.")
    if plan.distill_epochs and not (start or plan.pretrain_epochs):
        raise InputError("SelfDistillation needs a teacher. Give --pretrain-epochs or --init.")
    # `epochs` is left out: it affects no earlier step, so a resumed run may be given more.
    asked = plan.model_dump(exclude={"epochs"}) | {
        "init": init and file_digest(init)[:16],
        "dataset": _fingerprint(base),
        "validation": _fingerprint(validation),
    }
    name = torch.cuda.get_device_name(place) if place.type == "cuda" else "the CPU"
    with open_run(out, asked) as run:
        log.info(
            f"Training on {name}: {len(base.paths):,} images of {len(base.classes)} classes, "
            f"validated on {len(validation.classes)} other classes."
        )
        if not run.positions:
            base.reader.check(base.paths + validation.paths)
            run.save()

        def finish(phase: Phase) -> tuple[Path, float]:
            phase.validation = validation
            best = Trainer(run, place).finish(phase).best
            assert best is not None
            return out / BEST[phase.name], best["accuracy"]

        torch.manual_seed(plan.seed)
        network = start.network if start else NETWORKS[plan.arch]()
        if plan.pretrain_epochs:
            best, accuracy = finish(Pretraining(plan, base, network))
            start = load_checkpoint(best)
        if plan.distill_epochs:
            assert start is not None
            best, accuracy = finish(SelfDistillation(plan, base, start))
            start = load_checkpoint(best)
        if plan.epochs:
            torch.manual_seed(plan.seed)
            phase = EpisodicTraining(plan, base, start.network if start else network, start)
            best, accuracy = finish(phase)
        return Trained(best, accuracy, name, {n: p.history for n, p in run.positions.items()})


def _fingerprint(dataset: Dataset) -> str:
    names = {name: [path.name for path in paths] for name, paths in dataset.classes.items()}
    depth = f" of {dataset.reader.bit_depth} bits" if dataset.reader.bit_depth else ""
    return f"{len(dataset.paths)} images{depth} ({key_of(names)})"
