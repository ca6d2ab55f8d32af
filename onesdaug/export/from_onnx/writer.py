"""Wrapping an imported ONNX encoder as the encode graph: bytes in, features and health out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnxscript import optimizer, version_converter
from PIL import Image

from onesdaug import progress
from onesdaug.bundle.manifest import HEALTH, TensorSpec
from onesdaug.bundle.onnx_nodes import FLOAT, NodeWriter
from onesdaug.engines.compare import relative_error
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.export.forms import OPSET, quiet, save_forms
from onesdaug.export.from_onnx.fp16 import count_tflop, observe, running, to_fp16
from onesdaug.export.from_torch.reference_cases import encoder_images
from onesdaug.export.store import ExportRequest, WrittenGraph, refuse_damaged
from onesdaug.models.encoders.onnx_models import OnnxEncoder


def write_imported(
    encoder: OnnxEncoder, samples: Sequence[Image.Image], request: ExportRequest
) -> WrittenGraph:
    """Write an ONNX encoder as the encode graph, adding normalisation, pooling and health."""
    images = encoder_images(encoder.pixels, samples)
    try:
        with quiet():
            return _write(encoder, images, request)
    except (OnesdaugError, OSError, MemoryError):
        raise
    except Exception as error:  # ONNX's tools share no narrower base.
        raise InputError(
            f"The ONNX encoder cannot run on images of {images.shape[1]} pixels: "
            f"{str(error).strip()[:400]}\nCheck --crop, or export it again with a variable batch "
            "and standard operators."
        ) from error


def _write(encoder: OnnxEncoder, images: np.ndarray, request: ExportRequest) -> WrittenGraph:
    model, scratch = encoder.model, request.path.parent
    name = str(model.graph.outputs[0].name)
    progress.update("encode: running the original")
    answers, batches = _answers(encoder, images, scratch)
    pooling = _pooling(answers, name)
    features = _pooled(answers.astype(np.float32), pooling)
    refuse_damaged(request.name, {"features": features})

    progress.update("encode: writing ONNX")
    if model.opset_imports[""] < OPSET:
        version_converter.convert_version(model, OPSET, fallback=True)
        if model.opset_imports[""] < OPSET:
            raise ValueError(f"its opset {model.opset_imports['']} cannot be raised to {OPSET}")
    batch = "batch" if batches else 1
    _wrap(encoder, pooling, (batch, *images.shape[1:]), (batch, features.shape[1]))
    optimizer.optimize(model)
    seen = observe(model, [image[None] for image in images], scratch)
    tflop = count_tflop(model.graph, seen)
    NameFixPass()(model)
    model, fp32_parts = to_fp16(model, seen) if request.in_fp16 else (model, ())
    had_halves = any(one.dtype == np.float16 for one in seen.values())

    def spec(dtype: Any, shape: tuple[int, ...]) -> TensorSpec:
        return TensorSpec(dtype=dtype, shape=shape, batched=True)

    taken = name if answers.ndim == 2 else f"the {pooling} of {name}"
    return WrittenGraph(
        fused=save_forms(model, request.path, request.weights),
        probe={"image": images, "features": features},
        fields={
            "precision": "fp16" if request.in_fp16 or had_halves else "fp32",
            "max_batch": request.max_batch if batches else 1,
            "inputs": {"image": spec("uint8", images.shape[1:])},
            "outputs": {
                "features": spec("float32", features.shape[1:]),
                HEALTH: spec("float32", ()),
            },
            "largest_activation": max(s.largest for v, s in seen.items() if v.producer()),
            "fp32_parts": fp32_parts,
            "tflop": tflop,
            "preprocessing": encoder.pixels.preprocessing,
            "usage": f"{encoder.pixels}; features are {taken}"
            + ("" if batches else "; it takes one image at a time"),
        },
    )


def _answers(encoder: OnnxEncoder, images: np.ndarray, scratch: Path) -> tuple[np.ndarray, bool]:
    """Return the file's own outputs, an image at a time, and whether a batch gives the same."""
    graph, pixels = encoder.model.graph, encoder.pixels
    given = (images / 255 - np.array(pixels.mean)) / np.array(pixels.std)
    given = given if encoder.channels_last else given.transpose(0, 3, 1, 2)
    dtype = graph.inputs[0].dtype
    if dtype is None or not dtype.is_floating_point():
        raise InputError(
            f"The ONNX encoder takes {dtype} pixels. Export it again to take floating-point ones."
        )
    given = given.astype(dtype.numpy())
    # Many files declare a fixed batch and yet work with any.
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    graph.inputs[0].shape = ir.Shape(["batch", *given.shape[1:]])
    with running(encoder.model, scratch) as run:
        answers = np.concatenate([run(one[None])[0] for one in given])
        if len(answers) != len(images):
            raise ValueError("its output does not have one row for each image")
        with suppress(Exception):
            rows = [0, 1, 0]
            together = run(given[rows])[0]
            same = 1e-2 if answers.dtype == np.float16 else 1e-4
            return answers, relative_error(together, answers[rows]) < same
    return answers, False


def _pooling(answers: np.ndarray, name: str) -> str:
    if answers.ndim == 3:  # A square number of tokens leaves no room for a class token.
        tokens = answers.shape[1]
        return "mean token" if math.isqrt(tokens) ** 2 == tokens else "class token"
    if answers.ndim == 4 and answers.shape[2] == answers.shape[3]:
        return "spatial mean"
    if answers.ndim == 4 and answers.shape[1] == answers.shape[2]:
        return "channels-last mean"
    if answers.ndim == 2 and answers.shape[1] > 1:
        return "whole"
    raise InputError(
        f"The encoder's output {name} is {list(answers.shape[1:])} for an image, but it must be a "
        "vector, a token sequence or a square feature map. Name another with --encoder-output."
    )


_MEAN_AXES = {"mean token": (1,), "spatial mean": (2, 3), "channels-last mean": (1, 2)}


def _pooled(answers: np.ndarray, pooling: str) -> np.ndarray:
    return answers[:, 0] if pooling == "class token" else answers.mean(_MEAN_AXES.get(pooling, ()))


def _wrap(encoder: OnnxEncoder, pooling: str, given: Sequence[Any], result: Sequence[Any]) -> None:
    """Add the normalisation before the graph, and the pooling and health after it."""
    graph = encoder.model.graph
    (inner,), (answer,) = graph.inputs, graph.outputs
    assert inner.dtype is not None
    op = NodeWriter(graph, before=graph[0])
    image = ir.val("image", ir.DataType.UINT8, ir.Shape(given))
    pixels = op("Cast", image, to=FLOAT)
    for kind, values in (("Sub", encoder.pixels.mean), ("Div", encoder.pixels.std)):
        pixels = op(kind, pixels, 255 * np.array(values, np.float32))
    pixels = pixels if encoder.channels_last else op("Transpose", pixels, perm=[0, 3, 1, 2])
    inner.replace_all_uses_with(op("Cast", pixels, to=int(inner.dtype)))
    graph.inputs[0] = image

    op = NodeWriter(graph)
    pooled = op("Cast", answer, to=FLOAT)
    if pooling == "class token":
        pooled = op("Gather", pooled, op.constant(0, np.int64), axis=1)
    elif pooling in _MEAN_AXES:
        pooled = op("ReduceMean", pooled, list(_MEAN_AXES[pooling]), keepdims=0)
    graph.outputs.clear()
    op.output(pooled, "features", result)
    op.output(op("ReduceMean", pooled, [1], keepdims=0), HEALTH, result[:1])
    NameFixPass()(encoder.model)
