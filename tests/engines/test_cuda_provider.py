"""What the cuda backend asks of ONNX Runtime. The CPU provider computes in the GPU's place."""

import numpy as np
import onnxruntime
import pytest

from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import features, mixed_images, relative

PROVIDER = "CUDAExecutionProvider"
REAL_SESSION = onnxruntime.InferenceSession


class Binding(dict):
    def bind_input(self, name, device, number, dtype, shape, pointer):
        assert (device, number) == ("cuda", 0)
        self[name] = pointer, np.dtype(dtype), shape

    bind_output = bind_input


@pytest.fixture
def sessions(cuda, monkeypatch):
    """Every session that is made. As in ONNX Runtime, a recorded run keeps its first addresses."""
    made = []

    class Session:
        def __init__(self, path, options, providers, enable_fallback):
            self.name, self.options = path.rpartition("/")[2].partition(".")[0], providers[0][1]
            self.real = REAL_SESSION(path.replace(".gpu.", ".cpu."), options)
            self.shapes = {one.name: one.shape for one in self.real.get_inputs()}
            self.recordings = {}
            made.append(self)

        io_binding = Binding

        def get_providers(self):
            return [PROVIDER]

        def run_with_iobinding(self, binding, options):
            number = options.get_run_config_entry("gpu_graph_id")
            if number != "-1":
                assert self.options["enable_cuda_graph"] == "1"
                binding = self.recordings.setdefault(number, binding)
            cuda.enqueue(self.options["user_compute_stream"], lambda: self.compute(binding))

        def compute(self, binding):
            feeds = {
                name: cuda.read(at, dtype.itemsize * int(np.prod(shape))).view(dtype).reshape(shape)
                for name, (at, dtype, shape) in binding.items()
                if name in self.shapes
            }
            names = [name for name in binding if name not in feeds]
            for name, value in zip(names, self.real.run(names, feeds), strict=True):
                cuda.write(binding[name][0], value)

    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("a library is missing"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [PROVIDER])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return made


def test_the_unet_is_recorded_in_sessions_of_fixed_shapes(half_bundle, request):
    changes, images = {"steps": 2, "guided_share": 0.5, "views": 3}, mixed_images(3)
    expected = features(half_bundle, images, "cpu", **changes)
    sessions = request.getfixturevalue("sessions")
    with Chain(half_bundle, "cuda", 2) as chain:
        found = [one.features for one in chain.embed(images, half_bundle.settings(**changes))]
    assert relative(found, expected) < 5e-3
    recorded = [one for one in sessions if one.recordings]
    sizes = {(one.shapes["latents"][0], one.shapes["conditioned"][0]) for one in recorded}
    assert sizes == {(2, 2), (2, 1), (1, 2), (1, 1)}
    assert {(one.name, one.options["prefer_nhwc"]) for one in recorded} == {("denoise", "1")}


@pytest.mark.parametrize(("bundle", "tf32"), [("half_bundle", "1"), ("cpu_bundle", "0")])
def test_only_an_fp32_export_goes_without_tensor_cores(request, episode, bundle, tf32):
    folder = request.getfixturevalue(bundle).folder
    sessions = request.getfixturevalue("sessions")
    said = run("infer", episode, "--bundle", folder, "--backend", "cuda", "--views", 0, "--json")
    assert said.json()["backend"] == "onnxruntime-cuda"
    assert "a library is missing" in said.err
    assert [one.options["use_tf32"] for one in sessions] == [tf32]
