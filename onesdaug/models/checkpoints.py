"""ConvNet and ResNet-12 checkpoints: those of FEAT, RFS and SKD, and those that we train."""

from __future__ import annotations

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.errors import InputError
from onesdaug.files import clear_abandoned, staged
from onesdaug.models.fewshot import NETWORKS, Arch, ConvNet, ResNet12, SetAttention
from onesdaug.schema import Schema, refuse_newer, validate

FORMAT_VERSION = 1
Colour = tuple[float, float, float]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MINI = (0.47214064, 0.45330829, 0.40996128), (0.27718385, 0.26775041, 0.28449041)
_CIFAR = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
_CLASSIFIERS = ("fc.", "classifier.", "rot_classifier.")
_ATTENTION = "slf_attn."
_FEAT_TEMPERATURE = 64.0
# The number of base classes identifies these datasets. miniImageNet and CIFAR-FS both have 64.
_BY_CLASSES = {351: "tieredimagenet", 448: "tieredimagenet", 60: "fc100"}


class Usage(Schema):
    """The preprocessing and temperature that a network expects. Our own checkpoints record it."""

    version: Literal[1] = 1
    resize: int
    crop: int
    mean: Colour
    std: Colour
    temperature: float

    @property
    def preprocessing(self) -> Preprocessing:
        """The bilinear resize and centre crop that the network expects."""
        return Preprocessing(
            resize=self.resize, crop=self.crop, filter="bilinear", odd_margin="round"
        )


@dataclass(frozen=True)
class Checkpoint:
    """A ConvNet or ResNet-12, with its usage and any FEAT attention or base-class classifier."""

    network: ConvNet | ResNet12
    attention: SetAttention | None
    usage: Usage
    classifier: nn.Linear | None = None
    """The linear classifier of the base classes. Only distillation uses it."""

    @property
    def head(self) -> dict[str, np.ndarray] | None:
        """The weights of FEAT's attention as arrays, or None if there is none."""
        if self.attention is None:
            return None
        return {name: value.cpu().numpy() for name, value in self.attention.state_dict().items()}

    def save(self, path: Path) -> None:
        """Write the checkpoint in FEAT's layout, which that repository's code can load too."""
        parts = {"encoder.": self.network, _ATTENTION: self.attention, "fc.": self.classifier}
        params = {
            prefix + name: value.cpu().contiguous()
            for prefix, part in parts.items()
            if part is not None
            for name, value in part.state_dict().items()
        }
        save_tensors({"params": params, "onesdaug": self.usage.model_dump()}, path)


def feat_usage(arch: Arch, temperature: float, side: int = 84) -> Usage:
    """Return the preprocessing that FEAT's code uses for this architecture, at a crop of `side`."""
    mean, std = _IMAGENET if arch == "convnet" else _MINI
    return Usage(resize=side * 92 // 84, crop=side, mean=mean, std=std, temperature=temperature)


def save_tensors(contents: object, path: Path) -> None:
    """Write `contents` with `torch.save`, replacing the file atomically."""
    # Write through a Python file object, so that a full disk is an OSError that says so.
    clear_abandoned(path)
    with staged(path) as scratch, scratch.open("wb") as file:
        torch.save(contents, file)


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


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a ConvNet or ResNet-12 checkpoint in the layout of FEAT, RFS or SKD.

    Every weight must match the network, except those of the base classes' classifier.
    """
    saved = load_tensors(path)
    saved = saved if isinstance(saved, Mapping) else {}
    stored = next((saved[key] for key in ("params", "model", "state_dict") if key in saved), saved)
    if not (isinstance(stored, Mapping) and all(isinstance(v, Tensor) for v in stored.values())):
        stored = {}
    # Each wrapper adds a prefix: FEAT's model, its ConvNet, and training on several GPUs.
    state = {re.sub(r"^((module|encoder)\.)+", "", str(key)): v for key, v in stored.items()}
    if "0.0.weight" not in state and "layer1.0.conv3.weight" not in state:
        raise InputError(
            f"{path} holds no ConvNet or ResNet-12 in the layout of FEAT, RFS or SKD. Export any "
            "other network to ONNX, and give that file."
        )
    arch: Arch = "convnet" if "0.0.weight" in state else "resnet12"
    network = NETWORKS[arch]()
    head = {key.removeprefix(_ATTENTION): v for key, v in state.items() if _ATTENTION in key}
    body = {k: v for k, v in state.items() if not k.startswith((*_CLASSIFIERS, _ATTENTION))}
    _fill(network.encoder if isinstance(network, ConvNet) else network, body, path, arch)
    attention = SetAttention(network.width).eval() if head else None
    if attention:
        _fill(attention, head, path, "FEAT head")
    if "onesdaug" in saved:
        refuse_newer(path, saved["onesdaug"], FORMAT_VERSION)
        usage = validate(Usage, saved["onesdaug"], f"{path} is damaged; copy it again")
    else:
        feat = "params" in saved or any("encoder." in str(key) for key in stored)
        usage = _published_usage(arch, saved, state, feat=feat or arch == "convnet")
    return Checkpoint(network.eval(), attention, usage, _classifier(state, network.width))


def _classifier(state: Mapping[str, Tensor], width: int) -> nn.Linear | None:
    for name in ("fc", "classifier"):
        weight, bias = state.get(f"{name}.weight"), state.get(f"{name}.bias")
        if weight is not None and bias is not None and weight.shape == (len(bias), width):
            layer = nn.Linear(width, len(bias))
            layer.load_state_dict({"weight": weight, "bias": bias})
            return layer
    return None


def _fill(module: nn.Module, state: Mapping[str, Tensor], path: Path, name: str) -> None:
    wanted = module.state_dict()
    faults = [f"it lacks {key}" for key in wanted if key not in state and "num_batches" not in key]
    for key, value in state.items():
        if key not in wanted:
            faults.append(f"it also has {key}")
        elif value.shape != wanted[key].shape:
            faults.append(f"its {key} is {list(value.shape)}, not {list(wanted[key].shape)}")
        elif not value.isfinite().all():
            faults.append(f"its {key} has NaN or infinity")
    if faults:
        more = f", with {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise InputError(
            f"{path} is not a standard {name}: {faults[0]}{more}. Only the ProtoNet and FEAT "
            "heads are supported. Export any other network to ONNX, and give that file."
        )
    module.load_state_dict(wanted | dict(state))


def _published_usage(
    arch: Arch, saved: Mapping[str, Any], state: Mapping[str, Tensor], *, feat: bool
) -> Usage:
    """Infer the usage from the repository that wrote the file, and from its dataset if known."""
    classes = len(state.get("fc.weight", state.get("classifier.weight", ())))
    options = saved.get("opt", saved.get("args"))
    dataset = str(getattr(options, "dataset", _BY_CLASSES.get(classes, ""))).lower()
    has_head = any(key.startswith(_ATTENTION) for key in state)
    usage = feat_usage(arch, _FEAT_TEMPERATURE if has_head else 1.0)
    if not feat and dataset in ("cifar-fs", "fc100"):
        return Usage(resize=32, crop=32, mean=_CIFAR[0], std=_CIFAR[1], temperature=1.0)
    if not feat or dataset == "tieredimagenet":
        return usage.model_copy(update={"resize": usage.crop})
    return usage
