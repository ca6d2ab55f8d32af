"""A torch encoder, and its architecture as data from which it can be built without its source.

The wrappers that an architecture may name are here too.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import timm
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, CLIPVisionModelWithProjection
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from onesdaug.errors import InputError
from onesdaug.models.encoders.few_shot import NETWORKS
from onesdaug.models.encoders.pixels import PixelFormat
from onesdaug.schema import ExtendedSchema


class Projected(nn.Module):
    """A network with a linear layer that maps its features into a teacher's space."""

    def __init__(self, network: nn.Module, width: int, teacher_width: int) -> None:
        super().__init__()
        self.network = network
        self.projection = nn.Linear(width, teacher_width)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to (batch, the teacher's width)."""
        return self.projection(self.network(pixels))


class WithConditioner(nn.Module):
    """An encoder and IP-Adapter's CLIP, which both look at the encoder's picture."""

    def __init__(
        self,
        encoder: nn.Module,
        clip: nn.Module,
        *,
        side: int,
        clip_side: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        """`side`, `mean` and `std` are the encoder's."""
        super().__init__()
        self.encoder = encoder
        self.clip = clip
        own_mean, own_std, clip_mean, clip_std = (
            torch.tensor(one).view(-1, 1, 1)
            for one in (mean, std, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        )
        self.register_buffer("scale", own_std / clip_std)
        self.register_buffer("shift", (own_mean - clip_mean) / clip_std)
        # As a matrix, because TensorRT refuses an antialiased `Resize`.
        eye = torch.eye(side)[None, None]
        matrix = functional.interpolate(eye, (clip_side, side), mode="bicubic", antialias=True)
        self.register_buffer("resize", None if side == clip_side else matrix[0, 0])

    def forward(self, pixels: Tensor) -> Tensor:
        """Map the encoder's normalised pixels to its features, followed by CLIP's embedding."""
        seen = pixels * self.get_buffer("scale") + self.get_buffer("shift")
        if self.resize is not None:
            matrix = self.get_buffer("resize")
            seen = matrix @ seen @ matrix.T
        return torch.cat([self.encoder(pixels), self.clip(seen)], -1)


def create_timm(config: dict[str, Any], **options: Any) -> nn.Module:
    """Build the network of a timm `config.json`. The options are those of `timm.create_model`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), "utf-8")
        return timm.create_model(f"local-dir:{folder}", **options)


class Pooled(nn.Module):
    """A wrapper that makes a transformers model return one feature vector for each image."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model = model
        self.output = output
        self._is_siglip = type(model).__name__ == "SiglipVisionModel"

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to features of (batch, width)."""
        resizing = {"interpolate_pos_encoding": True} if self._is_siglip else {}
        outputs = self.model(pixel_values=pixels, **resizing)
        if self.output not in outputs:
            raise InputError(
                f"This encoder, a {type(self.model).__name__}, has no pooled output: it gives only "
                f"{', '.join(outputs)}. Give another --encoder, or this one as an ONNX file, whose "
                "tokens or feature map are then pooled."
            )
        value = outputs[self.output]
        return value[:, 0] if self.output == "last_hidden_state" else value.flatten(1)


class Blueprint(ExtendedSchema):
    """An encoder's architecture as JSON data: its kind, its configuration and its output."""

    extensions = ("parts",)
    kind: Literal["convnet", "resnet12", "timm", "transformers", "projected", "with conditioner"]
    config: dict[str, Any] = Field(default_factory=dict)
    """The library's `config.json`, or the arguments of `Projected` or `WithConditioner`."""
    output: str = ""
    parts: tuple[Blueprint, ...] = ()
    """The networks that such a class wraps."""

    def around(self, *networks: nn.Module) -> nn.Module:
        """Wrap the networks of `parts`."""
        kind = Projected if self.kind == "projected" else WithConditioner
        return kind(*networks, **self.config)  # type: ignore[arg-type]

    def build(self) -> nn.Module:
        """Build the network, with untrained weights."""
        if self.parts:
            return self.around(*(part.build() for part in self.parts))
        if self.kind == "timm":
            return create_timm(self.config, num_classes=0)
        if self.kind in ("convnet", "resnet12"):
            return NETWORKS[self.kind]()
        config = AutoConfig.for_model(**self.config)
        if self.output == "image_embeds":
            return Pooled(CLIPVisionModelWithProjection(config), self.output)
        model = AutoModel.from_config(config, trust_remote_code=False)
        if self.output == "last_hidden_state":
            model.pooler = None
        return Pooled(model, self.output)


@dataclass(frozen=True)
class Encoder:
    """A loaded torch encoder, with its pixel format and any heads stored with it."""

    network: nn.Module
    """From normalised pixels (batch, 3, side, side) to features (batch, width)."""
    pixels: PixelFormat
    blueprint: Blueprint
    head: Mapping[str, np.ndarray] | None = None
    """FEAT's weights, or those of the linear heads."""
    temperature: float = 1.0
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The class names of each linear head, by the head's name."""
