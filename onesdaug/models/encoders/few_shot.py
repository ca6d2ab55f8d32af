"""ConvNet, ResNet-12 and FEAT's attention, and their checkpoints: FEAT's, RFS's, SKD's and ours.

The modules have the weight names of the published checkpoints.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import drop_block2d

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.errors import InputError
from onesdaug.models.weights import load_tensors, save_tensors
from onesdaug.schema import Schema, refuse_newer, validate

Arch = Literal["convnet", "resnet12"]
_SLOPE = 0.1
_DROP = 0.1


class ConvNet(nn.Module):
    """The four-layer convolutional encoder of the few-shot literature (Conv-4)."""

    width = 64

    def __init__(self) -> None:
        super().__init__()
        # Pooling before the ReLU gives the same result, and leaves it a quarter of the work.
        stages = [
            (nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU())
            for n in (3, 64, 64, 64)
        ]
        self.encoder = nn.Sequential(*(nn.Sequential(*stage) for stage in stages))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to features of (batch, 64)."""
        maps = self.encoder(pixels)
        return functional.max_pool2d(maps, maps.shape[2:]).flatten(1)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            nn.Conv2d(n, after, 3, padding=1, bias=False) for n in (before, after, after)
        )
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(after) for _ in range(3))
        shortcut = nn.Conv2d(before, after, 1, bias=False)
        self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))
        for conv in (self.conv1, self.conv2, self.conv3, shortcut):
            nn.init.kaiming_normal_(conv.weight, mode="fan_out")

    def forward(self, maps: Tensor) -> Tensor:
        """Map (batch, before, height, width) to (batch, after, height / 2, width / 2)."""
        inner = functional.leaky_relu(self.bn1(self.conv1(maps)), _SLOPE)
        inner = functional.leaky_relu(self.bn2(self.conv2(inner)), _SLOPE)
        summed = self.bn3(self.conv3(inner)) + self.downsample(maps)
        return functional.leaky_relu(functional.max_pool2d(summed, 2), _SLOPE)


class ResNet12(nn.Module):
    """The ResNet-12 encoder of the few-shot literature, with dropout and DropBlock in training."""

    width = 640

    def __init__(self) -> None:
        super().__init__()
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Residual(*widths)) for widths in pairwise((3, 64, 160, 320, 640))
        )
        self.steps = 0
        """The number of training steps so far. DropBlock's rate rises over the first 40,000."""

    def forward(self, maps: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to features of (batch, 640)."""
        for depth, layer in enumerate((self.layer1, self.layer2, self.layer3, self.layer4)):
            maps = layer(maps)
            if self.training and depth < 2:
                maps = functional.dropout(maps, _DROP)
            elif self.training:
                maps = drop_block2d(maps, _DROP * min(self.steps / 40_000, 1), block_size=5)
        return maps.mean((2, 3))


NETWORKS: dict[Arch, type[ConvNet | ResNet12]] = {"convnet": ConvNet, "resnet12": ResNet12}


class SetAttention(nn.Module):
    """FEAT's self-attention layer, for training. A bundle runs it through `fewshot.heads.feat`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_qs, self.w_ks, self.w_vs = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.fc = nn.Linear(width, width)
        self.layer_norm = nn.LayerNorm(width)
        for layer in (self.w_qs, self.w_ks, self.w_vs, self.fc):
            nn.init.xavier_normal_(layer.weight)

    def forward(self, sets: Tensor) -> Tensor:
        """Adapt each member to its set. Input and output are (sets, members, width)."""
        mixed = functional.scaled_dot_product_attention(
            self.w_qs(sets), self.w_ks(sets), self.w_vs(sets), dropout_p=0.1 * self.training
        )
        return self.layer_norm(sets + functional.dropout(self.fc(mixed), 0.5, self.training))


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
