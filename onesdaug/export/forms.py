"""Saving a marked graph in each runtime's form, with one file of weights for them all."""

from __future__ import annotations

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import FORMS, Form, Graph, StoredFile
from onesdaug.export.lower_fused_ops import lower

OPSET = 18
"""The newest opset that TensorRT 10.3 and ONNX Runtime's CUDA provider support for these graphs."""


def marked_path(path: Path) -> Path:
    """Return the path of the marked graph, which quantisation starts from.

    In that graph each fusable operation is still a single node (see `lower_fused_ops`).
    """
    return path.with_suffix(".marked.onnx")


def save_with_weights(model: ir.Model, path: Path, weights: str) -> None:
    """Save the graph at `path`, and its weights beside it in a file named `weights`."""
    # Shape inference must find small tensors, such as the sizes of a split, in the file itself.
    ir.save(model, path, external_data=weights, size_threshold_bytes=4096)


def save_forms(model: ir.Model, path: Path, weights: str) -> dict[Form, Path]:
    """Write the standard form to `path`, and the fused forms beside it. All share the weights."""
    # Drop the exporter's metadata: its stack traces hold the paths of the exporting machine.
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    _take_shapes_after_casts(model.graph)
    save_with_weights(model, marked_path(path), weights)
    fused = {form: path.with_suffix(f".{form}.onnx") for form in FORMS}
    for form, target in (*fused.items(), (None, path)):
        model = ir.load(marked_path(path))
        lower(model, form)
        ir.save(model, target)
    return fused


def save_quantised(model: ir.Model, graph: Graph, source: Bundle, folder: Path) -> Graph:
    """Write `model` in `folder`, as the 8-bit form of a graph of `source`.

    Return the graph's record with the new files, whose paths are relative to `folder`.
    """
    path = folder / f"{graph.name}.onnx"
    files = {"onnx": path, "weights": Path(f"{path}.data")}
    fused = save_forms(model, path, files["weights"].name)
    marked_path(path).unlink()
    for role, file in (
        ("probe", graph.probe),
        ("head", graph.head),
        ("tokenizer", graph.tokenizer),
    ):
        if file:
            files[role] = Path(shutil.copy(source.path(file), folder))
    stored = {role: StoredFile.of(file, file.name) for role, file in files.items()}
    forms = {form: StoredFile.of(file, file.name) for form, file in fused.items()}
    return graph.model_copy(update={**stored, "fused": forms, "marked": None})


def _take_shapes_after_casts(graph: ir.Graph) -> None:
    """Make `Shape` nodes read a byte input's cast, instead of the input itself.

    Classic TensorRT may let nothing but a `Cast` read bytes (NVIDIA/TensorRT#3985).
    """
    for given in graph.inputs:
        users = given.consumers() if given.dtype == ir.DataType.UINT8 else ()
        if cast := next((node for node in users if node.op_type == "Cast"), None):
            for node in users:
                if node.op_type == "Shape":
                    node.replace_input_with(0, cast.outputs[0])
    graph.sort()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter's logs, warnings and printing.

    It reports much that a user cannot act on, and its result is checked afterwards.
    """
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
