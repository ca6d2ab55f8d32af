"""The real backends on a real GPU, against the FP32 graphs on the CPU."""

import numpy as np
import onnxruntime
import pytest

from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import features, mixed_images, relative

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["trt", "cuda"])
def target(request):
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if request.param == "cuda" and not has_cuda:
        pytest.skip("needs onnxruntime-gpu in the place of onnxruntime")
    return request.param


@pytest.mark.parametrize("noise", [0, 0.25, 0.7])
def test_features_agree_with_fp32_on_the_cpu(trt_bundle, cpu_bundle, copy_of, target, noise):
    images = mixed_images(40)  # A fresh copy has no record of passed probes, so all of them run.
    found = features(copy_of(trt_bundle), images, target, noise=noise)
    assert relative(found, features(cpu_bundle, images, noise=noise)) < 0.05


def test_the_batch_size_does_not_change_the_features(trt_bundle, target):
    one, three = (features(trt_bundle, mixed_images(7), target, n, noise=0.5) for n in (1, 3))
    assert relative(one, three) < 0.03


def test_memory_does_not_grow_in_steady_state(trt_bundle, target):
    with Chain(trt_bundle, target, 4) as chain:
        readings = []
        for _ in range(4):
            list(chain.embed(mixed_images(8), trt_bundle.settings()))
            readings.append(chain.device.backend.memory.in_use())
    assert readings[3] <= readings[1]


def test_a_nan_on_the_gpu_names_its_stage(trt_bundle, target):
    with Chain(trt_bundle, target, 1) as chain:
        chain.augmenter._time_table[...] = np.nan
        with pytest.raises(ArithmeticError, match="denoise stage"):
            list(chain.embed(mixed_images(1), trt_bundle.settings()))


def test_the_commands_record_the_gpu_backend(trt_bundle, episode, target):
    options = ("--bundle", trt_bundle.folder, "--backend", target, "--json")
    expected = "tensorrt" if target == "trt" else "onnxruntime-cuda"
    assert run("infer", episode, *options).json()["backend"].startswith(expected)
    assert "compute capability" in run("bench", "--repeats", 2, *options).json()["device"]
