import pytest

from onesdaug.bench import timing, worker
from onesdaug.bench.latency import measure_latency
from onesdaug.bundle import Bundle
from onesdaug.engines.ort import _Session
from tests.support.commands import run
from tests.support.pictures import features, mixed_images


@pytest.fixture
def plain(cpu_bundle, copy_of):
    folder = copy_of(cpu_bundle).folder
    options = ("--target", "cpu", "--recipe", "pocket", "--generator", "none")
    run("export", *options, "--bundle", folder).succeeded()
    return Bundle.open(folder)


def test_a_row_times_one_run_of_the_encoder(plain, monkeypatch):
    """On a clock that advances by a quarter at each run of a graph."""
    features(plain, mixed_images(2))  # The probe needs real answers, and runs only once.
    ticks = []
    monkeypatch.setattr(_Session, "_run", lambda *_: ticks.append(0.25))
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(ticks))
    (row,) = measure_latency(plain, plain.settings(), [], repeats=7, batch_size=5).rows
    assert (row.seconds, row.p95, row.repeats, row.images_per_second) == (0.25, 0.25, 7, 20)
    assert row.peak_mib > 50


def test_the_usual_command_line_serves_too(plain, tmp_path):
    options = ("--noise", 0.25, 0.5, "--bundle", plain.folder, "--plot", tmp_path / "a.svg")
    outcome = run("bench", *options, "--repeats", 1).succeeded()
    assert "no generator" in outcome.err
    assert "images/s, batch 8" in outcome.out
    assert "milliseconds an image" in (tmp_path / "a.svg").read_text()
    run("bench", "--bundle", plain.folder, "--against", "diffusers").failed(2, "transformers")
    run("bench", "--bundle", plain.folder, "--batch-size", 99).failed(2, "takes 32")


@pytest.mark.slow
def test_the_peers_compute_the_same_features(plain):
    options = ("--against", "transformers", "openvino", "--repeats", 1, "--threads", 1)
    found = run("bench", "--bundle", plain.folder, *options, "--json").json()
    ours, eager, stock = found["rows"]
    assert [row["system"] for row in found["rows"]] == ["onesdaug", "transformers", "openvino"]
    assert (found["threads"], found["systems"]["transformers"]["backend"]) == (1, "timm")
    assert eager["difference"] < 1e-4
    assert stock["difference"] < (1e-4 if stock["precision"] == "fp32" else 0.05)
    assert stock["ratio"] == pytest.approx(stock["seconds"] / ours["seconds"])
    assert stock["peak_mib"] < eager["peak_mib"]  # Its process holds no torch.


def test_the_openvino_peer_takes_siglip_at_any_batch(edge_bundle):
    options = ("--against", "openvino", "--repeats", 1, "--batch-size", 3, "--json")
    _, stock = run("bench", "--bundle", edge_bundle.folder, *options).json()["rows"]
    assert stock["difference"] < (1e-4 if stock["precision"] == "fp32" else 0.05)


def test_threads_reach_the_process_that_is_timed(plain, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    seen, start = [], worker.subprocess.run
    monkeypatch.setattr(
        worker.subprocess, "run", lambda *a, **k: seen.append(k["env"]) or start(*a, **k)
    )
    measure_latency(plain, plain.settings(), [], repeats=1, threads=2)
    assert [environment["OMP_NUM_THREADS"] for environment in seen] == ["2"]
