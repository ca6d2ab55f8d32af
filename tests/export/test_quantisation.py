"""The parts of 8-bit export, on graphs that are small enough to work out by hand."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from onesdaug.engines.openvino import linear_layers, ov
from onesdaug.export.quantize import qdq
from onesdaug.export.quantize.calibration import measure_ranges
from onesdaug.export.quantize.layers import find_layers
from onesdaug.export.quantize.mixed_precision import LayerGroup, Mixer
from onesdaug.export.quantize.schemes import scheme_for
from onesdaug.export.quantize.static import harm_of, keep_within_tolerance
from tests.support.pictures import relative

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(64, 32)).astype(np.float32)
NOISE = RANDOM.normal(size=(5, 200, 64)).astype(np.float32)


def linear_layer(folder, weight=WEIGHT):
    tape, x = ir.tape.Tape(), ir.val("x", ir.DataType.FLOAT, ir.Shape([200, 64]))
    product = tape.op("MatMul", [x, tape.initializer(ir.tensor(weight), "w")])
    y = tape.op("Identity", [product], output=ir.val("y", ir.DataType.FLOAT))
    graph = ir.Graph(
        [x], [y], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 18}
    )
    ir.save(ir.Model(graph, ir_version=10), folder / "layer.onnx")
    return folder / "layer.onnx"


def quantised(folder, inputs, weight=WEIGHT, target="cpu", precision="int8"):
    """The layer's output for the last of `inputs`, with ranges from the others."""
    runs, scheme = [{"x": x} for x in inputs[:-1]], scheme_for(target, precision)
    mixer = Mixer.prepare(linear_layer(folder, weight), folder, runs, scheme, ir.DataType.FLOAT)
    ir.save(mixer.model(mixer.choices), folder / "mixed.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", str(int(target == "trt")))
    return onnxruntime.InferenceSession(folder / "mixed.onnx", options).run(
        None, {"x": inputs[-1]}
    )[0]


def test_the_ranges_are_numpys(tmp_path):
    path = linear_layer(tmp_path)
    found = measure_ranges(path, find_layers(ir.load(path).graph), [{"x": x} for x in NOISE + 2])
    ranges, rows = found["x", False], NOISE.reshape(-1, 64) + 2
    assert ranges.rows == 200
    for name, function in {
        "lowest": np.min,
        "highest": np.max,
        "mean": np.mean,
        "variance": np.var,
    }.items():
        assert getattr(ranges, name) == pytest.approx(function(rows, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("target", "precision", "limit"),
    [("cpu", "int8", 0.02), ("trt", "int8", 0.015), ("trt", "fp8", 0.05)],
)
def test_a_layer_is_near_its_float_product(tmp_path, target, precision, limit):
    found = quantised(tmp_path, NOISE, target=target, precision=precision)
    assert limit / 4 < relative(found, NOISE[-1] @ WEIGHT) < limit


@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_either_order_of_the_weights_runs_as_a_convolution_on_openvino(tmp_path, target):
    expected = quantised(tmp_path, NOISE, target=target)
    assert relative(expected, NOISE[-1] @ WEIGHT) < 0.02
    model = ov.Core().read_model(tmp_path / "mixed.onnx")
    model.reshape([100, 64])
    linear_layers.use_convolutions(model)
    assert "MatMul" not in {node.get_type_name() for node in model.get_ops()}
    compiled = ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert relative(compiled(NOISE[-1, :100])[0], expected[:100]) < 1e-3


def test_smoothquant_saves_a_layer_with_outlier_channels(tmp_path, monkeypatch):
    gains = np.where(np.arange(64) < 2, 200, 1).astype(np.float32)
    inputs, weight = NOISE * gains, WEIGHT / gains[:, None]
    assert relative(quantised(tmp_path, inputs, weight), inputs[-1] @ weight) < 0.04
    monkeypatch.setattr(qdq, "choose_smoothing", lambda *_: qdq.Smoothing(None, 0))
    assert relative(quantised(tmp_path, inputs, weight), inputs[-1] @ weight) > 0.5


def test_the_bias_takes_back_the_shift_from_rounding_the_weights(tmp_path):
    inputs = NOISE + 20  # Uncorrected, the outputs' means would be off by about 1.7.
    shift = (quantised(tmp_path, inputs) - inputs[-1] @ WEIGHT).mean(0)
    assert np.abs(shift).max() < 0.1


def test_the_largest_products_do_not_saturate(tmp_path):
    """On a processor without VNNI, full 8-bit weights would halve this result."""
    inputs, weight = np.ones((2, 200, 64), np.float32), np.ones((64, 32), np.float32)
    assert quantised(tmp_path, inputs, weight) == pytest.approx(64, rel=1e-3)


def test_the_guard_returns_the_layers_that_do_most_harm_for_their_work():
    errors = {"harmless": 0.02, "large": 0.07, "small": 0.06, "ruinous": 0.5}
    shares = {"harmless": 0.3, "large": 0.55, "small": 0.05, "ruinous": 0.1}
    choices = [LayerGroup((name,), (name,), shares[name], noise=1) for name in errors]

    def error(chosen):
        return float(np.linalg.norm([errors[one.names[0]] for one in chosen]))

    def kept(tolerance):
        found = keep_within_tolerance(
            choices, lambda chosen: error(chosen) / tolerance, lambda: harm_of(choices, error, 4)
        )
        return {one.names[0] for one in found}

    assert kept(1) == set(errors)
    assert kept(0.1) == {"harmless", "large", "small"}
    assert kept(0.08) == {"harmless", "large"}
    assert kept(0.01) == set()


def test_a_groups_error_is_shared_by_the_expected_noise():
    choices = [LayerGroup((str(noise),), (), 0.5, noise) for noise in (1, 3)]
    assert list(harm_of(choices, lambda group: 2, 1).values()) == pytest.approx([1, 3])
