"""An encoder's architecture as data, from which it is built again without its source."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any, Literal

import timm
from pydantic import Field
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, CLIPVisionModelWithProjection

from onesdaug.errors import InputError
from onesdaug.models.fewshot import NETWORKS
from onesdaug.models.students import Projected, WithConditioner
from onesdaug.schema import ExtendedSchema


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
    """The library's `config.json`, or the arguments of a class in `students.py`."""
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
