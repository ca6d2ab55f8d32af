"""The real backends on a real GPU, against the FP32 graphs on the CPU.

Without a GPU, the torch backend takes the same tests on the CPU.
"""

import numpy as np
import onnxruntime
import pytest
import torch

from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import features, mixed_images, relative

ON_GPU = torch.cuda.is_available()


@pytest.fixture(
    params=[
        pytest.param("trt", marks=pytest.mark.gpu),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("torch", marks=[pytest.mark.gpu] if ON_GPU else []),
    ],
    ids="on_{}".format,
)
def target(request):
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if request.param == "cuda" and not has_cuda:
        pytest.skip("needs onnxruntime-gpu in the place of onnxruntime")
    return request.param


@pytest.fixture
def bundle(request, target):
    return request.getfixturevalue("trt_bundle" if target == "trt" else "half_bundle")


@pytest.mark.parametrize("noise", [0, 0.25, 0.7] if ON_GPU else [0.25])
def test_features_agree_with_fp32_on_the_cpu(bundle, cpu_bundle, copy_of, target, noise):
    images = mixed_images(7)  # A fresh copy has no record of passed probes, so all of them run.
    found = features(copy_of(bundle), images, target, 2, noise=noise)
    assert relative(found, features(cpu_bundle, images, noise=noise)) < 0.05


@pytest.mark.gpu
def test_recorded_work_equals_direct_launches(bundle, target, monkeypatch):
    images = mixed_images(14)
    with Chain(bundle, target, 3) as chain:
        recorded = [e.features for e in chain.embed(images, bundle.settings(noise=0.5))]
        assert any(bound.replay for bound in chain.view_generator._denoiser._whole._bound.values())
    monkeypatch.setenv("ONESDAUG_NO_CUDA_GRAPHS", "1")
    assert relative(recorded, features(bundle, images, target, 1, noise=0.5)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"sampler": "dpm++", "guided_share": 0.5}, {"sampler": "lcm", "guidance": 1}]
)
def test_other_samplers_and_unguided_steps_agree_with_the_cpu(bundle, cpu_bundle, target, settings):
    images = mixed_images(7)
    found = features(bundle, images, target, 2, steps=4, **settings)
    assert relative(found, features(cpu_bundle, images, steps=4, **settings)) < 0.05


@pytest.mark.gpu
def test_memory_does_not_grow_in_steady_state(bundle, target):
    with Chain(bundle, target, 4) as chain:
        readings = []
        for _ in range(5):
            list(chain.embed(mixed_images(8), bundle.settings()))
            readings.append(chain.device.backend.memory.in_use())
    assert readings[4] <= readings[2]


def test_a_nan_names_its_stage(bundle, target):
    with Chain(bundle, target, 1) as chain:
        chain.view_generator._denoiser._time_table[...] = np.nan
        with pytest.raises(ArithmeticError, match="denoise stage"):
            list(chain.embed(mixed_images(1), bundle.settings(noise=0.25)))


@pytest.mark.gpu
def test_the_commands_record_the_gpu_backend(bundle, episode, target):
    options = ("--bundle", bundle.folder, "--backend", target, "--json")
    expected = {"trt": "tensorrt", "cuda": "onnxruntime-cuda", "torch": "torch-cuda"}[target]
    assert run("infer", episode, *options).json()["backend"].startswith(expected)
    assert "compute capability" in run("bench", "--repeats", 2, *options).json()["device"]
