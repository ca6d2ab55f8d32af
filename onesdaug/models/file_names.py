"""The names that diffusers and transformers give to a model's weights."""

from __future__ import annotations

from collections.abc import Sequence

# Each list is in the order in which its library looks.
DIFFUSERS_FILES = [
    f"diffusion_pytorch_model.{ending}"
    for ending in ("safetensors.index.json", "safetensors", "bin")
]
TRANSFORMERS_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def half_names(names: Sequence[str]) -> list[str]:
    """Return the names that the libraries give to the `fp16` variants of these files."""
    return [".fp16.".join(name.rsplit(".", 1)) for name in names]


ONNX_FILES = ["model.onnx", "onnx/model.onnx"]
ENCODER_FILES = [*TRANSFORMERS_FILES, *ONNX_FILES, *half_names(TRANSFORMERS_FILES)]
"""The names that the weights of an encoder in a folder or a repository may have."""
