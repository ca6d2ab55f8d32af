"""A training run's folder: its options, its progress, and its best weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onesdaug.errors import InputError
from onesdaug.files import locked
from onesdaug.models.checkpoints import load_tensors, save_tensors
from onesdaug.schema import refuse_newer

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
