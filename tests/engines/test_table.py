from pathlib import Path

import pytest
import tomllib

import onesdaug
from onesdaug.engines.table import BACKENDS
from onesdaug.errors import InputError
from tests.support.commands import run


def test_every_backend_has_its_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {info.extra for info in BACKENDS.values()} <= project["optional-dependencies"].keys()


@pytest.mark.parametrize(
    ("target", "precision", "own", "others"),
    [
        ("cpu", "fp8", "fp32, fp16 or int8", "--target trt."),
        ("openvino", "fp8", "bf16, fp32 or int8", "--target trt."),
        ("openvino", "fp16", "bf16, fp32 or int8", "trt, cuda, cpu or torch"),
        ("cuda", "int8", "fp16 or fp32", "trt, cpu or openvino"),
        ("torch", "int8", "fp16 or fp32", "trt, cpu or openvino"),
        ("trt", "bf16", "fp16, fp32, int8 or fp8", "--target openvino."),
    ],
)
def test_another_pairing_is_refused_with_those_that_work(tmp_path, target, precision, own, others):
    options = ("--target", target, "--precision", precision, "--bundle", tmp_path / "b")
    run("export", *options).failed(2, f"cannot run {precision}", own, others)
    assert not (tmp_path / "b").exists()


def test_fp8_is_refused_for_a_card_before_ada(cuda, builder, tmp_path):
    options = ("--target", "trt", "--precision", "fp8", "--bundle", tmp_path / "b")
    run("export", *options).failed(2, "Ada", "compute capability 8.6", "int8")
    assert not (tmp_path / "b").exists()


def test_a_backend_refuses_8_bits_that_it_cannot_run(int8_bundle, copy_of, episode, builder):
    folder = copy_of(int8_bundle).folder
    for backend in ("torch", "cuda", "trt"):
        outcome = run("infer", episode, "--bundle", folder, "--backend", backend)
        outcome.failed(2, "run on cpu or openvino", f"--target {backend}")
    run("build", "--bundle", folder).failed(2, "not on trt")


def test_python_names_the_backends(cpu_bundle):
    with pytest.raises(InputError, match="trt, cuda, cpu, torch or openvino"):
        onesdaug.load_bundle(cpu_bundle.folder, backend="vino")
    with onesdaug.load_bundle(cpu_bundle.folder, backend="openvino") as loaded:
        assert (loaded.backend, loaded.precision) == ("openvino", "fp32")
