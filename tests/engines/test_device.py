import numpy as np
import onnxruntime
import pytest

from onesdaug.engines.base import Buffer
from onesdaug.engines.compare import relative_error
from onesdaug.engines.loading import load_engine, open_device
from onesdaug.installation import install_command
from tests.support.commands import run


@pytest.fixture
def encoder(cpu_bundle):
    device = open_device(cpu_bundle)
    yield load_engine(device, cpu_bundle, "encode", 1)
    device.backend.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"pixels": b}, r"takes \['features', 'image'\], not \['features', 'pixels'\]"),
        (
            lambda b: {"image": b.rows(0, 1)},
            r"features as float32 \(1, 384\), not float32 \(2, 384\)",
        ),
        (
            lambda b: {"image": Buffer(b.pointer, b.shape, np.dtype("f4"))},
            "as uint8 .* not float32",
        ),
        (lambda b: {"image": Buffer(b.pointer, (33, 32, 32, 3), b.dtype)}, "at most 32 images"),
        (lambda b: {"image": Buffer(b.pointer + 4, b.shape, b.dtype)}, "not aligned"),
    ],
)
def test_wrong_buffers_never_reach_a_backend(encoder, change, message):
    message = message.replace("384", str(encoder.graph.outputs["features"].shape[0]))
    with pytest.raises(TypeError, match=message):
        encoder.run(
            features=encoder.allocate("features", 2), **change(encoder.allocate("image", 2))
        )


def test_an_array_of_the_wrong_type_is_not_converted(encoder):
    with pytest.raises(TypeError, match="cannot upload float64"):
        encoder.run_once({"image": np.zeros((1, 32, 32, 3))})


def test_relative_error_by_hand():
    assert relative_error(np.array([1.0, 4.0]), np.array([1.0, 3.0])) == pytest.approx(2**-0.5)
    assert relative_error(np.array([np.nan, 3.0]), np.array([1.0, 3.0])) == np.inf
    picture = np.array([100, 200], np.uint8)
    assert relative_error(picture - 1, picture) == 0
    assert relative_error(np.full(2, 150, np.uint8), picture) == pytest.approx(49 / 50)


class TestCudaNeverBecomesTheCpu:
    @pytest.fixture
    def infer(self, cpu_bundle, episode, cuda, monkeypatch):
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)

        def with_providers(available, in_session=(), on_cpu=()):
            class Session:
                def __init__(self, path, options, providers, enable_fallback):
                    assert enable_fallback == 0
                    assert providers[0][1]["user_compute_stream"] in map(str, cuda.queues)

                def get_providers(self):
                    return [*in_session, "CPUExecutionProvider"]

                def get_provider_graph_assignment_info(self):
                    nodes = [type("Node", (), {"op_type": op}) for op in on_cpu]
                    part = {"ep_name": "CPUExecutionProvider", "get_nodes": lambda: nodes}
                    return [type("Part", (), part)]

            monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
            monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
            return run("infer", episode, "--bundle", cpu_bundle.folder, "--backend", "cuda")

        return with_providers

    def test_without_a_gpu(self, infer, cuda):
        cuda.gpu = None
        infer([]).failed(1, "needs an NVIDIA GPU", "--backend cpu")

    def test_with_the_cpu_build_installed(self, infer):
        infer(["CPUExecutionProvider"]).failed(1, "no CUDA provider", install_command("cuda"))

    def test_when_the_provider_does_not_start(self, infer):
        infer(["CUDAExecutionProvider"]).failed(1, "would have run on the CPU")

    def test_when_real_work_is_placed_on_the_cpu(self, infer):
        cuda = ["CUDAExecutionProvider"]
        infer(cuda, cuda, ["Shape", "Conv"]).failed(
            1, "would run Conv of encode.gpu.onnx on the CPU"
        )
