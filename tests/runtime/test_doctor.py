import json
from types import SimpleNamespace

import av
import pytest

from onesdaug.bundle import Bundle
from onesdaug.runtime import diagnosis
from tests.support.commands import run
from tests.support.fake_tensorrt import FakeTensorRT


def examined(bundle, *options):
    outcome = run("doctor", "--bundle", bundle.folder, "--json", *options)
    found = json.loads(outcome.out)
    assert outcome.status == int(not found["ok"])
    return {one["name"]: f"{one['status']}: {one['detail']}" for one in found["findings"]}


def test_a_bundle_that_runs_is_run(cpu_bundle, monkeypatch, tmp_path):
    found = examined(cpu_bundle)
    assert found["trial"].startswith("ok: the graphs match their probes")
    assert found["ONNX Runtime"].startswith("ok: onnxruntime")
    assert "trial" not in examined(cpu_bundle, "--no-trial")
    monkeypatch.chdir(tmp_path)
    assert "Name one with --bundle" in run("doctor").succeeded().out


def test_a_machine_without_a_gpu_is_told_what_to_do(trt_bundle, cuda):
    cuda.gpu = None
    found = examined(trt_bundle)
    assert found["GPU"].startswith("absent")
    assert found["backend"].startswith("problem")
    assert "--backend cpu" in found["backend"]


def test_engines_from_another_tensorrt_need_a_build(trt_bundle, copy_of, cuda):
    bundle = copy_of(trt_bundle)
    engines = bundle.manifest.engines
    engines["encode"] = engines["encode"].model_copy(update={"version": "0.9"})
    bundle.save()
    found = examined(bundle)
    assert found["GPU"].startswith("ok: Fake RTX (compute capability 8.6), 1.00 GiB free")
    assert "0.9" in found["backend"]
    assert "onesdaug build" in found["backend"]
    bundle.path(bundle.manifest.engines["decode"].file).write_bytes(b"cut")
    assert "onesdaug build" in examined(bundle)["files"]


def test_an_old_driver_is_a_problem_and_no_driver_is_not(cpu_bundle, cuda):
    cuda.driver = 12040
    found = examined(cpu_bundle, "--no-trial")
    assert found["driver"].startswith("problem")
    assert "580" in found["driver"]
    cuda.driver = 0
    assert not any(one.startswith("problem") for one in examined(cpu_bundle, "--no-trial").values())


@pytest.mark.parametrize(("built", "phrase"), [(None, "the CPU only"), ("14.1", "CUDA 14.1")])
def test_a_torch_that_misses_the_gpu_is_named(
    cpu_bundle, cuda, monkeypatch, tmp_path, built, phrase
):
    (tmp_path / "version.py").write_text(f"__version__ = '2.14.1'; cuda = {built!r}")
    spec = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr("onesdaug.engines.cuda.find_spec", lambda _: spec)
    found = examined(cpu_bundle, "--no-trial")["torch"]
    assert found.startswith(f"problem: torch 2.14.1 is built for {phrase}")
    assert "`train`, `adapt`" in found


@pytest.mark.parametrize(
    ("max_batch", "free", "start", "phrase"),
    [
        (32, 2**30, "ok", "0.50 GiB at their largest batch, which is 32, and 1.00 GiB is free"),
        (32, 2**28, "ok", "keep --batch-size low"),
        (1, 2**28, "problem", "does not fit"),
    ],
)
def test_the_builders_figures_are_compared_with_the_card(
    trt_bundle, copy_of, cuda, monkeypatch, max_batch, free, start, phrase
):
    bundle, cuda.capacity = copy_of(trt_bundle), free
    sizes = {"weights_bytes": 2**26, "activation_bytes": 2**27}  # Six engines share one block.
    engines = {n: e.model_copy(update=sizes) for n, e in bundle.manifest.engines.items()}
    bundle = Bundle(bundle.folder, bundle.manifest.model_copy(update={"engines": engines}))
    graphs = bundle.manifest.graphs.values()
    bundle.with_graphs(g.model_copy(update={"max_batch": max_batch}) for g in graphs).save()
    FakeTensorRT(cuda, bundle, monkeypatch)
    found = examined(bundle, "--no-trial")["memory"]
    assert found.startswith(start)
    assert phrase in found


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("memory", ("psutil.virtual_memory", lambda: SimpleNamespace(available=9)), "does not fit"),
        (
            "ONNX Runtime",
            (f"{diagnosis.__name__}.version", lambda name: "1"),
            "overwrite each other",
        ),
    ],
)
def test_other_problems_have_a_remedy(cpu_bundle, monkeypatch, name, change, phrase):
    monkeypatch.setattr(*change)
    found = examined(cpu_bundle, "--no-trial")[name]
    assert found.startswith("problem")
    assert phrase in found


def test_the_trial_runs_the_text_tower(edge_bundle, monkeypatch):
    assert examined(edge_bundle)["trial"].startswith("ok")
    monkeypatch.setattr("tokenizers.Tokenizer", SimpleNamespace(from_str=lambda _: object()))
    found = examined(edge_bundle)["trial"]
    assert found.startswith("problem: The installed tokenizers")


def test_each_installed_extra_is_tried(cpu_bundle):
    found = examined(cpu_bundle)
    for extra in "cpu openvino torch export pack watch heic serve plot logistic ray".split():
        assert found[f"{extra} extra"].startswith("ok: "), extra
    assert "watch extra" not in examined(cpu_bundle, "--no-trial")


def test_a_library_that_imports_and_then_fails_is_a_problem(cpu_bundle, monkeypatch):
    opened = av.open

    def another_release(file, mode="r", **options):
        if mode == "r":
            raise TypeError("open() got an unexpected keyword argument")
        return opened(file, mode, **options)

    monkeypatch.setattr(av, "open", another_release)
    found = examined(cpu_bundle)
    assert found["watch extra"].startswith("problem: It is installed and does not work: TypeError")
    assert found["heic extra"].startswith("ok")
