"""Writing the graph of the small network, from bytes of a picture to its pooled features."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from PIL import Image

from onesdaug.bundle.manifest import HEALTH
from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.export.forms import OPSET, save_forms
from onesdaug.export.from_weights.writers import tensor_fields
from onesdaug.export.store import ExportRequest, WrittenGraph, refuse_damaged
from onesdaug.models.encoders.small_network import Convolution, SmallNetwork

SIDE = 96
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STAGES = (
    (1, 2, "Relu"),
    (2, 2, "Relu"),
    (3, 2, "HardSwish"),
    (2, 1, "HardSwish"),
    (3, 2, "HardSwish"),
)
"""Each stage's number of blocks, the stride of its first, and its activation."""


def write_small_network(
    network: SmallNetwork, samples: Sequence[Image.Image], request: ExportRequest
) -> WrittenGraph:
    """Write the graph in FP32. Its probe is what ONNX's reference evaluator makes of it."""
    graph = _Graph(network)
    images = np.array([one.resize((SIDE, SIDE)) for one in samples[:2]])
    evaluator = ReferenceEvaluator(ir.to_proto(graph.model))
    (features,) = np.array(evaluator.run(["features"], {"image": images}))
    refuse_damaged(request.name, probe := {"image": images, "features": features})
    fields = tensor_fields(probe) | {
        "tflop": graph.flop / 1e12,
        "precision": "fp32",
        "max_batch": request.max_batch,
        "largest_activation": float(np.abs(features).max()),
        "fp32_parts": (),
    }
    return WrittenGraph(save_forms(graph.model, request.path, request.weights), probe, fields)


class _Graph:
    """MobileNetV3-small, up to the mean of its last map of features."""

    def __init__(self, network: SmallNetwork) -> None:
        image = ir.val("image", ir.DataType.UINT8, ["batch", SIDE, SIDE, 3])
        graph = ir.Graph([image], [], nodes=[], opset_imports={"": OPSET}, name="small")
        op = self._op = NodeWriter(graph, initializers=True)
        self._network, self._side, self.flop = network, SIDE, 0

        mean, std = (255 * np.reshape(one, (3, 1, 1)) for one in (_MEAN, _STD))
        x = op("Transpose", op("Cast", image, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2])
        x = op("HardSwish", self._layer(op("Div", op("Sub", x, mean), std), "conv_stem", "bn1", 2))
        for stage, (blocks, stride, activation) in enumerate(_STAGES):
            x = self._block(x, f"blocks.{stage}.0", activation, stride)
            for block in range(1, blocks):
                x = op("Add", x, self._block(x, f"blocks.{stage}.{block}", activation, 1))
        x = op("HardSwish", self._layer(x, "blocks.5.0.conv", "blocks.5.0.bn1"))
        op.output(x := op("ReduceMean", x, [2, 3], keepdims=0), "features", ["batch", "width"])
        op.output(op("ReduceMean", x, [1], keepdims=0), HEALTH, ["batch"])
        self.model = ir.Model(graph, ir_version=10, producer_name="onesdaug")

    def _block(self, x: ir.Value, name: str, activation: str, stride: int) -> ir.Value:
        """Expand, filter each channel, gate, and project. The first block does not expand."""
        op, network = self._op, self._network
        norms = (f"{name}.bn{number}" for number in (1, 2, 3))
        if expands := network.has(f"{name}.conv_pwl"):
            x = op(activation, self._layer(x, f"{name}.conv_pw", next(norms)))
        x = op(activation, self._layer(x, f"{name}.conv_dw", next(norms), stride))
        if network.has(f"{name}.se.conv_reduce"):
            reduce, expand = (
                network.convolution(f"{name}.se.conv_{n}") for n in ("reduce", "expand")
            )
            gate = op("Relu", self._convolved(op("ReduceMean", x, [2, 3]), reduce))
            x = op("Mul", x, op("HardSigmoid", self._convolved(gate, expand), alpha=1 / 6))
        return self._layer(x, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms))

    def _layer(self, x: ir.Value, name: str, norm: str, stride: int = 1) -> ir.Value:
        layer = self._network.convolution(name, norm)
        self._side //= stride
        self.flop += 2 * layer.weight.size * self._side**2
        return self._convolved(x, layer, stride)

    def _convolved(self, x: ir.Value, layer: Convolution, stride: int = 1) -> ir.Value:
        outputs, inputs, kernel, _ = layer.weight.shape
        shape = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        group = outputs if inputs == 1 else 1
        return self._op("Conv", x, layer.weight, layer.bias, group=group, **shape)
