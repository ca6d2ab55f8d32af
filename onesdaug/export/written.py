"""What `GraphStore` asks of a graph's writer, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onesdaug.bundle.manifest import Form
from onesdaug.errors import NumericalError

Arrays = dict[str, np.ndarray]
WHOLE_GRAPH = "the whole graph"
"""Among the parts of a graph that keep a higher precision, all of it."""
SENTENCES = ("a photo of a cat.", "a white cup of black coffee, on a saucer with a spoon.", "7")
"""The inputs of the text graph's probe."""


@dataclass(frozen=True)
class ExportRequest:
    """Where and how `GraphStore` wants one graph to be written."""

    name: str
    path: Path
    weights: str
    """The name of the weights' file, beside `path`."""
    max_batch: int
    narrow: bool
    """Whether to convert the graph to FP16."""


@dataclass(frozen=True)
class WrittenGraph:
    """A graph written as ONNX, with what `GraphStore` needs to check and record it."""

    fused: dict[Form, Path]
    probe: Arrays
    """Sample inputs, and the original model's outputs for them."""
    fields: dict[str, Any]
    """The fields of `bundle.Graph` that the writer knows."""
    head: Mapping[str, np.ndarray] | None = None
    tokenizer: str | None = None


def refuse_damaged(name: str, answers: Arrays) -> None:
    """Raise `NumericalError` if the original model's outputs hold NaN or infinity."""
    if not all(np.isfinite(value).all() for value in answers.values()):
        raise NumericalError(
            f"The original model of {name} gives NaN or infinity even in FP32. Its weights "
            "are damaged: download them again, or choose another model."
        )
