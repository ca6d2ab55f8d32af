"""The torch backend. Its operators are held to ONNX Runtime's."""

import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from onesdaug.engines.torch.operators import OPERATORS
from onesdaug.engines.torch.translate import Translator
from onesdaug.errors import BackendError
from tests.support.commands import run
from tests.support.pictures import features, mixed_images, relative

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 4, 5, 6), np.float32)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def floats(*shape):
    return RANDOM.random(shape, np.float32) + np.float32(0.5)


def ints(*values):
    return np.array(values, np.int64)


def case(kind, *constants, x=X, outputs=1, **attributes):
    return pytest.param(kind, x, constants, outputs, attributes, id=kind)


OF_CONSTANTS = {"ConstantOfShape", "Range"}
POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}
CASES = [
    *map(case, "Abs Erf Exp Floor GlobalAveragePool HardSwish Identity IsNaN Neg Relu".split()),
    *map(case, "Sigmoid Tanh HardSigmoid LeakyRelu Softmax Flatten ReduceMax Sin Cos".split()),
    *(case(kind, x=abs(X)) for kind in "Log Reciprocal Sqrt".split()),
    *(case(kind, floats(4, 1, 1)) for kind in "Add Sub Mul Div Max Min PRelu Less Greater".split()),
    *(case(kind, ints(1, -1), keepdims=0) for kind in "ReduceL2 ReduceMean ReduceSum".split()),
    case("And", X > 1, x=X > 0),
    case("AveragePool", pads=[1, 0, 1, 0], **POOL),
    case("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    case("BatchNormalization", *floats(4, 4), epsilon=0.1),
    case("Cast", x=abs(X) * 50, to=2),
    case("Clip", None, np.float32(0.5)),
    case("Concat", X[:, :, :2], axis=-2),
    case("ConstantOfShape", ints(2, 3), value=numpy_helper.from_array(ints(7))),
    case("Conv", floats(6, 2, 3, 2), floats(6), group=2, pads=[0, 1, 1, 2], strides=[2, 1]),
    case("Conv", floats(3, 4, 2, 2), dilations=[2, 1], pads=[1, 2, 1, 2]),
    case("ConvTranspose", floats(4, 3, 4, 4), floats(3), pads=[1] * 4, strides=[2, 2]),
    case("DepthToSpace", blocksize=2, mode="CRD"),
    case("Div", ints(2), x=ints(-7, 7)),
    case("Equal", ints(2), x=ints(1, 2)),
    case("Expand", ints(3, 1, 4, 1, 1)),
    case("Gather", np.int64(-2), axis=2),
    case("Gather", ints([0, -1], [2, 2]), axis=-2),
    case("Gelu", approximate="tanh"),
    case("Gemm", floats(3, 6), floats(3), x=X[0, 0], transB=1),
    case("Gemm", floats(5, 3), x=X[0, 0], transA=1),
    case("GridSample", 2 * X[..., :2], padding_mode="reflection"),
    case("InstanceNormalization", *floats(2, 4), epsilon=0.1),
    case("LayerNormalization", *floats(2, 5, 6), axis=2, epsilon=0.1),
    case("MatMul", floats(6, 2)),
    case("MaxPool", pads=[1, 0, 1, 0], **POOL),
    case("MaxPool", kernel_shape=[2, 2], pads=[0, 0, 1, 1], x=-abs(X)),
    case("Mod", ints(3), x=ints(-7, 7)),
    case("Mod", np.float32(0.3), fmod=1),
    case("Not", x=X > 0),
    case("Pad", ints(0, 0, 1, 2, 0, 1, 0, 3), np.float32(2)),
    case("Pow", np.float32(3)),
    case("Range", *np.float32([1, 4, 0.75])),
    case("Reshape", ints(0, -1, 2)),
    case(
        "Resize",
        None,
        np.float32([1, 1, 2, 2]),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    case("Resize", None, None, ints(2, 4, 7, 9), mode="cubic"),
    case(
        "Resize",
        None,
        None,
        ints(2, 4, 3, 9),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    case("Slice", ints(1, -5), ints(2**63 - 1, -1), ints(1, -1), ints(1, 2)),
    case("Split", ints(1, 4), outputs=2, axis=2),
    case("Split", outputs=2, axis=2, num_outputs=2),
    case("Squeeze", ints(1), x=X[:1, :1]),
    case("Tile", ints(1, 2, 1, 3)),
    case("Transpose", perm=[0, 2, 3, 1]),
    case("Unsqueeze", ints(-1, 1)),
    case("Where", X, -X, x=X > 0),
]


def one_node(tmp_path, kind, x, constants, outputs, attributes):
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    results = [f"y{i}" for i in range(outputs)]
    opset = 20 if kind == "Gelu" else 18
    graph = helper.make_graph(
        [
            helper.make_node(
                kind, names if kind in OF_CONSTANTS else ["x", *names], results, **attributes
            )
        ],
        "test",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.array(c), n)
            for n, c in zip(names, constants, strict=True)
            if n
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, tmp_path / "mine.onnx")
    return tmp_path / "mine.onnx"


@pytest.mark.parametrize(("kind", "x", "constants", "outputs", "attributes"), CASES)
def test_an_operator_equals_onnx_runtimes(tmp_path, kind, x, constants, outputs, attributes):
    path, given = one_node(tmp_path, kind, x, constants, outputs, attributes), torch.tensor(x)
    found = Translator(path, torch.device("cpu")).function([given])(given)
    expected = onnxruntime.InferenceSession(path).run(None, {"x": x})
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_every_standard_operator_has_a_case():
    assert {c.values[0] for c in CASES} == {name for name in OPERATORS if "." not in name}


@pytest.mark.parametrize(
    ("kind", "x", "constants", "outputs", "attributes"),
    [
        case("Hardmax"),
        case("DepthToSpace", blocksize=2),
        case("Conv", floats(3, 4, 2, 2), auto_pad="SAME_UPPER"),
        case("Resize", None, np.float32([1, 1, 2, 2]), axes=[0, 1, 2, 3]),
        case("Slice", ints(3), ints(0), ints(1), ints(-1)),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(
    tmp_path, kind, x, constants, outputs, attributes
):
    path = one_node(tmp_path, kind, x, constants, outputs, attributes)
    with pytest.raises(BackendError, match=f"{kind} operator of the mine graph.*another target"):
        Translator(path, torch.device("cpu")).function([torch.tensor(x)])


def test_export_refuses_a_graph_that_the_torch_target_could_not_run(
    half_bundle, copy_of, monkeypatch
):
    monkeypatch.delitem(OPERATORS, "MaxPool")
    options = ("--recipe", "pocket", "--bundle", copy_of(half_bundle).folder)
    run("export", "--target", "torch", *options).failed(1, "MaxPool operator of the encode graph")


@without_gpu
def test_it_says_when_it_runs_on_the_cpu_and_imports_no_model_library(half_bundle, episode):
    command = ["-X", "importtime", "-m", "onesdaug", "infer", episode, "--views", "0", "--json"]
    done = subprocess.run(
        [sys.executable, *command, "--bundle", half_bundle.folder], capture_output=True, text=True
    )
    assert '"backend": "torch-cpu"' in done.stdout
    assert "so PyTorch runs on the CPU" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"diffusers", "transformers", "timm", "onnxruntime"}


@without_gpu
def test_a_gpu_that_torch_cannot_use_is_an_error(half_bundle, episode, cuda):
    run("infer", episode, "--bundle", half_bundle.folder).failed(1, "cannot use the Fake RTX")


def test_compiling_takes_each_graph_whole(half_bundle, copy_of, monkeypatch):
    compiled = []

    def backend(module, inputs):  # In the place of Inductor, which takes minutes.
        compiled.append(module)
        return module

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    images = mixed_images(1)
    found = features(copy_of(half_bundle), images, batch_size=1, compile=True, noise=0.25)
    assert len(compiled) == 6  # Five graphs, and the one-branch probe of denoise.
    assert relative(found, features(half_bundle, images, "cpu", noise=0.25)) < 0.02


def test_compile_is_refused_on_other_backends(cpu_bundle, episode):
    run("infer", episode, "--bundle", cpu_bundle.folder, "--compile").failed(2, "--backend torch")
