import json
from types import SimpleNamespace

import pytest

from onesdaug.runtime import diagnosis
from tests.support.commands import run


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
    manifest = json.loads((bundle.folder / "manifest.json").read_text())
    manifest["engines"]["encode"]["version"] = "0.9"
    (bundle.folder / "manifest.json").write_text(json.dumps(manifest))
    found = examined(bundle)
    assert found["GPU"].startswith("ok: Fake RTX (compute capability 8.6), 1.00 GiB free")
    assert "0.9" in found["backend"]
    assert "onesdaug build" in found["backend"]
    bundle.path(bundle.manifest.engines["decode"].file).write_bytes(b"cut")
    assert "onesdaug build" in examined(bundle)["files"]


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
