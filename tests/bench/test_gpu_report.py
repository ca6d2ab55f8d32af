"""The script that an owner of a GPU runs. `--rehearse` runs all of it, in several minutes."""

import json
import re

import pytest

from onesdaug.bench.latency import Latency
from scripts import gpu_report, smoke
from scripts.gpu_report import Stage
from tests.support.commands import run


def test_every_planned_command_is_one_that_onesdaug_takes(tmp_path):
    stages = gpu_report.plan(tmp_path, ["trt", "torch", "cuda"], rehearse=False, optimum=tmp_path)
    names = [stage.name for stage in stages]
    assert len(set(names)) == len(names)
    assert {"bench-trt-int8", "bench-trt-fp8", "bench-trt-encoder"} <= set(names)
    for index, stage in enumerate(stages):
        assert stage.needs in (None, *names[:index])
        if stage.command[1] == "onesdaug" and stage.command[2] != "export":
            run(*stage.command[2:]).failed(2, "There is no bundle")


def test_stages_are_stopped_retried_skipped_and_resumed(tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    slow_once = (
        f"import os, time; os.path.exists(r'{mark}') or (os.mkdir(r'{mark}'), time.sleep(60))"
    )
    stages = [
        Stage("export", ["-c", slow_once], tries=2),
        Stage("build", ["-c", "raise SystemExit('no builder')"], "export"),
        Stage("bench", ["-c", ""], "build"),
    ]
    monkeypatch.setattr(gpu_report, "plan", lambda *_, **__: stages)
    monkeypatch.setattr(gpu_report, "smoke_stages", lambda *_, **__: [])
    options = ["--rehearse", "--out", str(tmp_path), "--limit", "2"]
    assert gpu_report.main(options) == 1
    report = (tmp_path / "report.md").read_text()
    for phrase in (
        "export | passed",
        "build | failed with status 1",
        "bench | not run",
        "no builder",
    ):
        assert phrase in report

    stages[:2] = [Stage("export", ["-c", "1 / 0"]), Stage("build", ["-c", ""], "export")]
    assert gpu_report.main(options) == 0
    saved = json.loads((tmp_path / "results.json").read_text())["stages"]
    assert [result["state"] for result in saved.values()] == 3 * ["passed"]


def test_the_smoke_stage_goes_on_after_a_backend_fails(half_bundle, monkeypatch, capsys):
    monkeypatch.setattr(smoke, "installed_targets", lambda: ["cuda", "cpu"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert smoke.main([str(half_bundle.folder)]) == 1
    said = capsys.readouterr().out
    assert re.search(r"(?s)cuda: FAILED.*needs an NVIDIA GPU.*cpu: passed.*onnxruntime-cpu", said)


def test_the_smoke_stage_comes_first_and_alone_needs_no_torch(monkeypatch, capsys):
    assert gpu_report.main(["--list", "--pocket", "pocket"]) == 0
    assert capsys.readouterr().out.split()[:2] == ["smoke", "export"]
    monkeypatch.setattr(gpu_report, "find_spec", lambda _: None)
    assert gpu_report.main(["--list", "--pocket", "pocket"]) == 0
    assert capsys.readouterr().out == "smoke\n"


def test_without_a_gpu_it_offers_the_rehearsal(cuda, tmp_path, capsys):
    cuda.gpu = None
    with pytest.raises(SystemExit):
        gpu_report.main(["--out", str(tmp_path)])
    assert "--rehearse" in capsys.readouterr().err


def test_a_goal_is_missed_if_one_level_misses_it(cpu_bundle):
    options = ("--noise", 0.25, "--repeats", 1, "--batch-size", 1, "--json")
    found = Latency(**run("bench", "--bundle", cpu_bundle.folder, *options).json())
    figures = [("onesdaug", 1), ("diffusers", 1.6), ("diffusers", 1.4), ("diffusers-sliced", 3)]
    rows = [
        found.rows[0].model_copy(update={"system": name, "ratio": ratio, "peak_mib": 5800})
        for name, ratio in figures
    ]
    assert gpu_report.goals(found.model_copy(update={"rows": rows})) == [
        "- 2.5 times diffusers-sliced at every level: met (3.00)",
        "- 1.5 times diffusers at every level: MISSED (1.40)",
        "- Under 6 GB at batch 1: MISSED (5800 MiB)",
    ]
