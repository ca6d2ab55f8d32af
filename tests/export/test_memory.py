"""What export holds in memory at once. `docs/results.md` has its peaks at full size."""

import gc

import numpy as np
import torch

from onesdaug.engines.ort import CpuBackend, ort
from onesdaug.export.quantize.calibration import record_runs
from onesdaug.export.quantize.samples import find_samples
from onesdaug.export.store import GraphStore
from tests.support.commands import run
from tests.support.encoders import write_encoder


def test_the_torch_model_is_gone_before_its_graph_is_checked(tmp_path, monkeypatch):
    def weights_alive():
        alive = (one for one in gc.get_objects() if type(one) is torch.nn.Parameter)
        return sum(one.nbytes for one in alive if one.device.type == "cpu")

    def check(store, graph, scratch):
        found.append((weights_alive() - before, graph.weights.size))
        return checked(store, graph, scratch)

    path, _ = write_encoder("convnet", tmp_path / "model")
    gc.collect()
    before, found, checked = weights_alive(), [], GraphStore._check
    monkeypatch.setattr(GraphStore, "_check", check)
    given = ["--generator", "none", "--encoder", path, "--bundle", tmp_path / "bundle"]
    run("export", "--target", "torch", *given).succeeded()
    ((alive, size),) = found
    assert alive < size / 100


def test_huge_graphs_take_turns_in_memory_and_give_the_same_runs(cpu_bundle, monkeypatch):
    samples, graphs = (
        find_samples(None, large=False, random_weights=True),
        cpu_bundle.manifest.graphs,
    )
    expected, _ = record_runs(cpu_bundle, samples)

    def opened(backend, graph, path, options):
        sessions[graph.name] = session = open_session(backend, graph, path, options)
        huge = graph.weights.size > limit
        assert huge == (
            options.graph_optimization_level != ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        )
        loaded = [name for name, one in sessions.items() if one._session]
        together.append({name for name in loaded if graphs[name].weights.size > limit})
        return session

    limit = min(graphs[name].weights.size for name in ("condition", "denoise")) - 1
    sessions, together, open_session = {}, [], CpuBackend._open
    monkeypatch.setattr(CpuBackend, "_open", opened)
    for module in ("engines.ort", "export.quantize.calibration"):
        monkeypatch.setattr(f"onesdaug.{module}.HUGE_WEIGHTS", limit)
    found, _ = record_runs(cpu_bundle, samples)
    assert {"denoise"} in together
    assert max(map(len, together)) == 1
    for ours, theirs in zip(found["decode"], expected["decode"], strict=True):
        assert np.allclose(ours["latents"], theirs["latents"], atol=1e-3)
