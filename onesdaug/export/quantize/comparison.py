"""Running mixes of a graph's two precisions, and measuring how far each is from the unquantised."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onesdaug.bundle.manifest import FORMS, Graph, StoredFile, Target
from onesdaug.engines.base import BackendRequest
from onesdaug.engines.compare import Arrays, relative_error
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.loading import create_backend
from onesdaug.engines.table import backend_info
from onesdaug.export.lower_fused_ops import lower
from onesdaug.export.quantize.mixed_precision import LayerGroup, Mixer

TOLERANCES = {
    "encode": 0.1,
    "condition": 0.1,
    "upscale": 0.1,
    "perturb": 0.1,
    "denoise": 0.05,
    "decode": 0.1,
}
"""The largest `Reference.error` allowed on the held-out images, for each kind of graph."""
Run = Callable[[Arrays], Arrays]


def has_bf16(target: Target, graph: Graph) -> bool:
    """Return whether the target's CPU backend would run floating-point layers in BF16 here."""
    with closing(create_backend(target, BackendRequest(Path(), None))) as backend:
        return backend.precision(graph.model_copy(update={"precision": "bf16"})) == "bf16"


@contextmanager
def running(
    mixer: Mixer, graph: Graph, chosen: Sequence[LayerGroup], target: Target
) -> Iterator[Run]:
    """Load the graph on a CPU backend, with the `chosen` layers in 8 bits."""
    form, model = backend_info(target).form, mixer.model(chosen)
    lower(model, form)
    path = mixer.path.with_suffix(".trial.onnx")
    ir.save(model, path)
    file = StoredFile(path=path.name, size=0, sha256="")
    graph = graph.model_copy(update={"onnx": file, "fused": dict.fromkeys(FORMS, file)})
    with closing(create_backend(target, BackendRequest(path.parent, form))) as backend:
        yield Engine(Device(backend), graph).run_once


@dataclass(frozen=True)
class Reference:
    """Inputs of a graph with the unquantised graph's outputs, to measure quantisation error by."""

    inputs: list[Arrays]
    outputs: dict[str, np.ndarray]

    @classmethod
    def of(cls, graph: Graph, runs: Sequence[Arrays], unquantised: Run) -> Reference:
        """Build a reference by running the unquantised graph on the recorded `runs`."""
        inputs = [_network_alone(one, number) for number, one in enumerate(runs)]
        names = [name for name in graph.outputs if name not in ("health", "deep")]
        return cls(inputs, _outputs(unquantised, inputs, names))

    def error(self, run: Run) -> float:
        """Return the largest relative error among the outputs of `run`.

        That is the norm of the difference over the norm of the output about its mean. For features
        the mean is the mean feature vector, since a head sees only how images differ.
        """
        errors = []
        for name, found in _outputs(run, self.inputs, list(self.outputs)).items():
            expected = self.outputs[name]
            if name == "features":
                centre = expected.mean(0, dtype=np.float32)
                found, expected = found - centre, expected - centre
            errors.append(relative_error(found, expected))
        return max(errors)


def _outputs(run: Run, inputs: Sequence[Arrays], names: list[str]) -> dict[str, np.ndarray]:
    found = [run(one) for one in inputs]
    return {name: np.concatenate([one[name] for one in found]) for name in names}


def _network_alone(inputs: Arrays, number: int) -> Arrays:
    """Set the constants so that the graph gives its network's output, without latents or noise."""
    if "step" in inputs:  # At guidance 1 and 0, the noise that each branch predicts.
        guidance, adapter_scale = 1 - number % 2, inputs["step"][-1]
        return {**inputs, "step": np.array([0, 1, 0, 0, 1, guidance, adapter_scale], np.float32)}
    if "mix" in inputs:
        return {**inputs, "mix": np.array([1, 0], np.float32)}
    return inputs
