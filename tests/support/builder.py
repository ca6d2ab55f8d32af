"""TensorRT-RTX's verbose log, which is the only view of an engine that needs no GPU."""

import math
import os
import re
import subprocess
import sys

import onnx
import pytest
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

from onesdaug.engines.build import Builder, build_job

_SCRIPT = """
import tensorrt_rtx as trt
from onesdaug.engines.build_worker import configure
job = {job!r}
logger = trt.Logger(trt.Logger.VERBOSE)
builder = trt.Builder(logger)
network = builder.create_network()
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(job["onnx"])
config = configure(job, builder, network)
assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
assert builder.build_serialized_network(network, config)
"""


def builder_log(bundle, name, card=None):
    """Of building one graph, portably or for a card, under the worker's own configuration."""
    pytest.importorskip("tensorrt_rtx")
    job = build_job(bundle, bundle.manifest.graphs[name], Builder("tensorrt_rtx", "", None, card))
    script = _SCRIPT.format(job=job)
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    built = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr[-2000:]
    return built.stdout + built.stderr


def operations(bundle, name):
    """Of each convolution and linear layer for one image, by the name of its ONNX node."""
    graph = bundle.manifest.graphs[name]
    model = onnx.load(bundle.path(graph.onnx), load_external_data=False)
    for tensor in model.graph.initializer:  # Shape inference reads the values of constants.
        if uses_external_data(tensor) and math.prod(tensor.dims) < 100_000:
            load_external_data_for_tensor(tensor, str(bundle.path(graph.onnx).parent))
            tensor.data_location = onnx.TensorProto.DEFAULT
    del model.graph.value_info[:]
    for value in model.graph.input:
        sides = graph.inputs[value.name].full_shape(1)
        for axis, side in zip(value.type.tensor_type.shape.dim, sides, strict=True):
            axis.dim_value = side
    inferred = SymbolicShapeInference.infer_shapes(model).graph
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in inferred.value_info
    }
    weights = {tensor.name: list(tensor.dims) for tensor in inferred.initializer}
    found = {}
    for node in inferred.node:
        passes_on = node.op_type in ("QuantizeLinear", "DequantizeLinear", "Transpose")
        if passes_on and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        elif (
            node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm") and node.input[1] in weights
        ):
            shape = shapes[node.input[0] if node.op_type == "ConvTranspose" else node.output[0]]
            channels = shape[1 if node.op_type.startswith("Conv") else -1]
            found[node.name] = math.prod(shape) // channels * math.prod(weights[node.input[1]])
    assert all(found.values())
    return found


def share_in_8_bits(bundle, name, log):
    """The part of those operations that the log gives to a kernel with 8-bit inputs."""
    in_8_bits = set()
    for line in re.findall(r"LayerType: (?:correlation|gemm), Inputs: .*", log):
        if re.search(r"Datatype: (\w+)", line)[1] in ("Int8", "FP8"):
            in_8_bits.update(re.findall(r"\[ONNX Layer: ([^\]]+)\]", line))
    counts = operations(bundle, name)
    return sum(count for node, count in counts.items() if node in in_8_bits) / sum(counts.values())
