"""The peers, and the rounds in which they take turns."""

import sys

import pytest

from onesdaug.bench import worker
from onesdaug.bench.peers import diffusers
from onesdaug.bundle import Bundle
from onesdaug.errors import OnesdaugError
from tests.support.commands import run


def bench(bundle, *options):
    return run("bench", "--bundle", bundle.folder, "--noise", 0.25, *options)


@pytest.fixture
def jobs(monkeypatch):
    """Jobs run in this process, which has already imported torch."""
    given = []

    def here(job, python=None):
        given.append(job)
        return worker.run_here(job)

    monkeypatch.setattr(worker, "run_apart", here)
    return given


def test_diffusers_runs_in_its_own_process_and_makes_the_same_picture(cpu_bundle):
    found = bench(cpu_bundle, "--against", "diffusers", "--repeats", 1, "--json").json()
    ours, theirs = found["rows"]
    assert (ours["system"], theirs["system"], theirs["steps"]) == ("onesdaug", "diffusers", 2)
    assert theirs["difference"] < 1e-3
    assert theirs["ratio"] == theirs["seconds"] / ours["seconds"]
    assert ours["tflop"] < theirs["tflop"] < 1.2 * ours["tflop"]
    assert ours["peak_mib"] < 300 < theirs["peak_mib"]  # Only one of them has torch in it.
    for row in (ours, theirs):
        assert sum(row["stages"].values()) == pytest.approx(row["seconds"], rel=0.2)
        assert row["images_per_second"] > 0
    assert found["systems"]["diffusers"]["precision"] == "fp32"
    assert "torch" in found["systems"]["diffusers"]["libraries"]


def test_the_pipeline_through_openvino_makes_the_same_picture(cpu_bundle, jobs):
    options = ("--against", "openvino", "--repeats", 1, "--batch-size", 1, "--json")
    found = bench(cpu_bundle, *options).json()
    peer = found["systems"]["openvino"]
    assert (found["rows"][1]["system"], peer["backend"]) == ("openvino", "openvino")
    assert found["rows"][1]["difference"] < {"fp32": 1e-3, "bf16": 0.1}[peer["precision"]]


def test_at_noise_0_the_peers_make_the_same_picture_with_no_unet(cpu_bundle, jobs, monkeypatch):
    monkeypatch.delattr("diffusers.UNet2DConditionModel.forward")
    options = ("--against", "diffusers", "openvino", "--repeats", 1, "--batch-size", 1, "--json")
    found = run("bench", "--bundle", cpu_bundle.folder, "--noise", 0, *options).json()
    ours, theirs, stock = found["rows"]
    assert theirs["difference"] < 1e-3
    assert stock["difference"] < 0.1
    assert ours["tflop"] < theirs["tflop"] < 1.3 * ours["tflop"]
    assert {name: list(by_side) for name, by_side in found["peer_upscale_seconds"].items()} == {
        "diffusers": ["8"],
        "openvino": ["8"],
    }


def test_rounds_go_back_and_forth_and_share_the_repeats(cpu_bundle, jobs, monkeypatch, tmp_path):
    slices, compiled = [], []
    monkeypatch.setattr("torch.nn.Module.compile", lambda self, **_: compiled.append(type(self)))
    sliced = "diffusers.models.attention_processor.SlicedAttnProcessor.__init__"
    monkeypatch.setattr(sliced, lambda self, size: slices.append(setattr(self, "slice_size", size)))
    peers = ["diffusers-sliced", "diffusers-compiled"]
    options = ("--repeats", 3, "--rounds", 2, "--batch-size", 1, "--plot", tmp_path / "a.SVG")
    shown = bench(cpu_bundle, "--against", *peers, *options, "--markdown").succeeded()
    assert [job.system for job in jobs] == ["onesdaug", *peers, *peers[::-1], "onesdaug"]
    assert [job.repeats.most for job in jobs] == [2, 2, 2, 1, 1, 1]
    assert len(slices) == 2 * 4
    assert [kind.__name__ for kind in compiled] == 2 * ["UNet2DConditionModel", "Decoder"]
    rows = [line.split(" | ") for line in shown.out.splitlines() if line.startswith("| 0.25")]
    assert [(row[1], row[5]) for row in rows[:3]] == [(name, "3") for name in ["onesdaug", *peers]]
    assert "WARNING" not in shown.err
    assert all(name in (tmp_path / "a.SVG").read_text() for name in peers)


def test_a_peer_that_makes_another_picture_is_pointed_out(cpu_bundle, jobs, monkeypatch):
    monkeypatch.setattr(
        "onesdaug.bench.peers.pipeline._warp", lambda p, _: p.permute(0, 3, 1, 2) / 255
    )
    said = bench(cpu_bundle, "--against", "diffusers", "--repeats", 1, "--batch-size", 1)
    assert "may not do the same work" in said.succeeded().err


def test_a_failed_peer_costs_only_its_own_rows(cpu_bundle, jobs, monkeypatch):
    def fail(*_):
        raise OnesdaugError("no memory")

    monkeypatch.setattr(diffusers, "DiffusersPeer", fail)
    ended = bench(cpu_bundle, "--against", "diffusers", "--repeats", 2, "--batch-size", 1)
    assert [job.system for job in jobs] == ["onesdaug", "diffusers", "onesdaug"]
    assert ended.status == 1
    assert "s/image" in ended.out
    assert "diffusers: no memory" in ended.err


def test_a_peer_is_refused_other_weights(cpu_bundle, copy_of, jobs):
    bundle = copy_of(cpu_bundle)
    digests = bundle.manifest.weight_digests | {"vae": "another"}
    Bundle(bundle.folder, bundle.manifest.model_copy(update={"weight_digests": digests})).save()
    bench(bundle, "--against", "diffusers", "--repeats", 1).failed(2, "these differ: vae")


def test_a_process_that_dies_is_quoted(cpu_bundle, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho goodbye; kill -9 $$")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    bench(cpu_bundle, "--against", "diffusers").failed(1, "killed by signal 9", "goodbye")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("--against", "difusers"), "diffusers-sliced, diffusers, "),
        (("--against", "optimum"), "python -m venv"),
        (("--against", "optimum", "--optimum-python", sys.executable), "not a Python with Optimum"),
        (("--against", "optimum", "--optimum-python", "nowhere"), "not a Python with Optimum"),
        ((0, "--against", "optimum"), "at least one step"),
        (("--batch-size", 33), "takes 32 images"),
        (("--plot", "a.txt"), ".png"),
        (("--json", "--markdown"), "one of them"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_timed(cpu_bundle, jobs, options, phrase):
    bench(cpu_bundle, *options).failed(2, phrase)
    assert jobs == []
