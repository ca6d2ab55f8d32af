"""Reading weights with torch: running no code from a file, and accounting for every tensor.

diffusers and transformers fill an absent weight with random numbers, and only log that.
"""

from __future__ import annotations

import argparse
import logging
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from onesdaug.errors import InputError
from onesdaug.files import clear_abandoned, key_of, staged
from onesdaug.models.sources import (
    DIFFUSERS_FILES,
    FoundModel,
    ModelSource,
    half_names,
)

log = logging.getLogger(__name__)
T = TypeVar("T")
STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
"""The published model, whose `fp16` files are taken unchecked to save most of the download."""
_UNUSED = ("position_ids", "mask_token", "relative_position_index", "num_batches_tracked")
"""Tensors that checkpoints often hold, and that no inference reads from the file."""


@dataclass(frozen=True)
class LoadReport:
    """How the weights of a checkpoint differ from those of the network that its config builds."""

    missing: Collection[str]
    extra: Collection[str]
    mismatched: Collection[tuple[str, Sequence[int], Sequence[int]]] = ()
    """Each weight's name, its shape in the checkpoint and its shape in the network."""

    def excusing(self, names: Iterable[str]) -> LoadReport:
        """Return the report without some missing weights, which the caller will not use."""
        return replace(self, missing=set(self.missing) - set(names))

    def check(self, source: ModelSource, file: Path, *, allow_extra: bool = True) -> None:
        """Raise `InputError` if a weight is missing or has another shape."""
        extra = [name for name in self.extra if not name.endswith(_UNUSED)]
        if self.mismatched:
            name, stored, wanted = min(self.mismatched)
            cause = f"has {name} of shape {list(stored)}, where its config needs {list(wanted)}"
        elif self.missing:
            cause = f"lacks {len(self.missing)} weights, such as {min(self.missing)}"
            cause += f", and has {len(extra)} others, such as {min(extra)}" if extra else ""
        elif extra and not allow_extra:
            cause = f"has {len(extra)} weights that its config does not, such as {min(extra)}"
        else:
            return
        raise InputError(
            f"Cannot load the {source.role} {source.spec}: {source.name_of(file)} {cause}. Save "
            f"the whole model again with its own library, or give another --{source.role}."
        )

    def warn_of_unused(self, source: ModelSource, file: Path, network: nn.Module) -> None:
        """Warn of extra weights inside the network's own modules. A task's head is not inside."""
        own = tuple(f"{name}." for name, _ in network.named_children())
        if prefix := getattr(network, "base_model_prefix", None):
            own += tuple(f"{prefix}.{name}" for name in own)
        inside = [name for name in self.extra if name.startswith(own)]
        if unused := [name for name in inside if not name.endswith(_UNUSED)]:
            source.warn(
                f"In the {source.role} {source.spec}, {source.name_of(file)} has {len(unused)} "
                f"weights that its config leaves unused, such as {min(unused)}. Check that the "
                "config.json beside it is its own."
            )


def load_and_report(kind: Any, weights: Path, **options: Any) -> tuple[Any, LoadReport]:
    """Load a diffusers or transformers model in FP32, from `weights` and no other variant."""
    model, info = kind.from_pretrained(
        weights.parent,
        variant="fp16" if ".fp16." in weights.name else None,
        use_safetensors=".safetensors" in weights.name,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they come back in the report, by name.
        dtype=torch.float32,
        **options,
    )
    report = LoadReport(info["missing_keys"], info["unexpected_keys"], info["mismatched_keys"])
    return model.eval(), report


def load_strictly(kind: Any, source: ModelSource, weights: Path) -> Any:
    """Load a diffusers or transformers model in FP32, and refuse one that is not whole."""
    model, report = load_and_report(kind, weights)
    report.check(source, weights)
    report.warn_of_unused(source, weights, model)
    return model


class _Callback:
    """Stands in for Lightning's callback, whose class is a key in Stable Diffusion's `.ckpt`."""


def load_tensors(path: Path, *, lazily: bool = False) -> Any:
    """Load a safetensors or `torch.save` file that holds only data. No code in it is run.

    With `lazily`, the file is mapped where its format allows, and read only as it is used.
    """
    if path.suffix == ".safetensors":
        return load_file(path)
    # RFS stores its options, and FEAT's resumable saves hold NumPy numbers.
    scalar = np.float64(0).__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, *scalars]
    allowed.append((_Callback, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"))
    try:
        with torch.serialization.safe_globals(allowed):
            mapped = lazily and zipfile.is_zipfile(path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"loading it would run {named[1]}" if named else "it is not a torch checkpoint"
        raise InputError(
            f"{path} is refused: {cause}. Give a file that holds only tensors, such as one from "
            "torch.save(model.state_dict(), path)."
        ) from error
    except (RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(
            f"Cannot read {path} as a checkpoint ({type(error).__name__}: {error}). Check the "
            "path, or copy the file again."
        ) from error


def load_metadata(path: Path) -> dict[str, str]:
    """Return the text that a safetensors file stores beside its tensors. Other files have none."""
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def save_tensors(contents: object, path: Path) -> None:
    """Write `contents` with `torch.save`, replacing the file atomically."""
    # Write through a Python file object, so that a full disk is an OSError that says so.
    clear_abandoned(path)
    with staged(path) as scratch, scratch.open("wb") as file:
        torch.save(contents, file)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator for a block, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def random_part(name: str, make: Callable[[], T]) -> FoundModel[T]:
    """Return a `FoundModel` of random weights, whose digest is of its name and torch's version."""
    return FoundModel(f"random-{key_of(name, torch.__version__)}", make)


def choose_files(source: ModelSource, folder: str, names: Sequence[str]) -> list[Path]:
    """Return a model's config and weights files, and report which weights those are.

    The libraries load the plain file. An `fp16` file is taken if it is alone or holds the same
    weights, so that a model has one digest whether or not its plain file was copied too.
    """
    half = source.first(*(folder + name for name in half_names(names)))
    chosen, remark = source.files(folder, *([half.name] if half else names)), ""
    compare = half and (source.local or source.spec != STABLE_DIFFUSION)
    if compare and (found := source.first(*(folder + name for name in names))):
        plain = source.files(folder, found.name)
        with source.explaining():
            same = _same_weights(_tensors(plain), _tensors(chosen))
        if same:
            remark = f", which is {found.name} in half precision"
        else:
            source.warn(
                f"In the {source.role} {source.spec}, {source.name_of(chosen[1])} holds other "
                f"weights than {found.name}. It is passed over, as diffusers passes over it."
            )
            chosen = plain
    log.info(f"{source.role}: weights from {source.name_of(chosen[1])}{remark}")
    return chosen


def find_diffusers_model(kind: Any, source: ModelSource, folder: str) -> FoundModel[Any]:
    """Find the diffusers model of class `kind` that is in this folder of the source."""
    files = choose_files(source, folder, DIFFUSERS_FILES)
    return source.part(files, partial(load_strictly, kind, source, files[1]))


def _tensors(files: Sequence[Path]) -> dict[str, Tensor]:
    return {
        name: value
        for file in files
        if file.suffix != ".json"
        for name, value in load_tensors(file, lazily=True).items()
        if value.is_floating_point() and not name.endswith("position_ids")
    }


def _same_weights(plain: dict[str, Tensor], half: dict[str, Tensor]) -> bool:
    # Files written by different versions of a library may name a weight differently.
    renamed = [value for name, value in half.items() if name not in plain]
    return len(plain) == len(half) and all(
        any(
            value.shape == other.shape and torch.equal(value.half(), other.half())
            for other in ([half[name]] if name in half else renamed)
        )
        for name, value in plain.items()
    )
