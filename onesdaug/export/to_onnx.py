"""Writing a graph as ONNX, with a variable batch and its weights in a file beside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onesdaug.bundle.manifest import HEALTH, Form, TensorSpec
from onesdaug.errors import OnesdaugError
from onesdaug.export.class_token import drop_unread_tokens
from onesdaug.export.folding import fold_resizes
from onesdaug.export.forms import OPSET, quiet, save_forms
from onesdaug.export.fusions import Marking
from onesdaug.export.graphs import GraphModule
from onesdaug.models.counting import count_tflop


def _examples(
    graph: GraphModule, inputs: Mapping[str, np.ndarray], batch: int, branches: int = 2
) -> tuple[torch.Tensor, ...]:
    examples = []
    for name, value in inputs.items():
        batched = name not in graph.shared
        example = torch.tensor(value[:1].repeat(batch, 0) if batched else value)
        examples.append(
            example.narrow(batched + 0, 0, branches) if name in graph.branched else example
        )
    return tuple(examples)


def describe(graph: GraphModule, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the graph's input and output specs and its TFLOP per image, without running it."""
    examples = _examples(graph, inputs, 1)
    results, tflop = count_tflop(graph, *examples)
    unguided = count_tflop(graph, *_examples(graph, inputs, 1, 1))[1] if graph.branched else None

    def spec(name: str, tensor: torch.Tensor) -> TensorSpec:
        batched = name not in graph.shared
        return TensorSpec.model_validate(
            {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": tuple(tensor.shape[batched:]),
                "batched": batched,
                "branched": name in graph.branched,
            }
        )

    return {
        "inputs": {n: spec(n, t) for n, t in zip(inputs, examples, strict=True)},
        "outputs": {n: spec(n, t) for n, t in zip((*graph.outputs, HEALTH), results, strict=True)},
        "tflop": tflop - graph.dropped_tflop,
        "tflop_unguided": unguided,
    }


def write_onnx(
    graph: GraphModule, inputs: Mapping[str, np.ndarray], max_batch: int, path: Path, weights: str
) -> dict[Form, Path]:
    """Trace the graph, and save it as `save_forms` does."""
    dynamic = [
        dict(enumerate(["batch"] * (n not in graph.shared) + ["branches"] * (n in graph.branched)))
        or None
        for n in inputs
    ]
    try:
        with quiet(), torch.no_grad(), _marked(graph):
            program = torch.onnx.export(
                graph.eval(),
                _examples(graph, inputs, min(max_batch, 2)),
                input_names=list(inputs),
                output_names=[*graph.outputs, HEALTH],
                dynamic_shapes=dynamic if max_batch > 1 else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise OnesdaugError(
            f"torch {torch.__version__} cannot write the {path.stem} graph as ONNX: {cause}\n"
            "Upgrade torch and onnxscript, or choose another model."
        ) from error
    assert program is not None
    fold_resizes(program.model)
    graph.dropped_tflop = drop_unread_tokens(program.model.graph)
    fused = save_forms(program.model, path, weights)
    # onnxscript's global rewrite rules keep the last graph that they saw, and so its weights.
    for value in program.model.graph.initializers.values():
        value.const_value = None
    return fused


@contextlib.contextmanager
def _marked(graph: GraphModule) -> Iterator[None]:
    """Turn on `Marking` during each call of the graph.

    The mode must be entered inside the exporter's own, and so inside the graph's call.
    """
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as mode:

        def enter(*_: object) -> None:
            mode.enter_context(Marking(masked=graph.masked))

        hooks.enter_context(graph.register_forward_pre_hook(enter))
        hooks.enter_context(graph.register_forward_hook(lambda *_: mode.close(), always_call=True))
        yield
