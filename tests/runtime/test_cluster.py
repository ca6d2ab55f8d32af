"""A real local Ray cluster. Killing a worker is in the tests of `augment`."""

import os

import pytest
from psutil import Process

from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.errors import BackendError, InputError
from onesdaug.evaluation.accuracy import EvaluationPlan, evaluate
from onesdaug.evaluation.variants import by_views
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.runtime import cluster
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.shared import DeviceOptions


@pytest.mark.slow
def test_eval_equals_one_process_and_a_fatal_task_ends_the_run(
    cpu_bundle, support, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there.
    monkeypatch.setattr(cluster, "ATTEMPTS", 1)
    rows = by_views(cpu_bundle.settings(noise=0.25), [1], "generator")
    study = EvaluationPlan(load_dataset(support), EpisodeShape(5, 1, 1), rows, 20)
    with Chain(cpu_bundle) as chain, FeatureCache(tmp_path / "alone") as cache:
        expected = evaluate(study, chain, cache)
    with cluster.open_workers(cpu_bundle, DeviceOptions(ray="local", workers=2)) as workers:
        sockets = [one for child in Process().children(True) for one in child.net_connections()]
        listening = {
            one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}
        assert (tmp_path / ".ray" / "auth_token").is_file()
        with FeatureCache(tmp_path / "shared") as cache:
            assert evaluate(study, workers, cache) == expected
        with pytest.raises(BackendError, match="died on the same images"):
            list(workers.map(lambda chain, items: os._exit(1), [0]))


@pytest.mark.parametrize(
    ("target", "count", "gpus", "expected"),
    [
        ("trt", None, 4, (4, {"num_gpus": 1, "num_cpus": 1})),
        ("torch", 2, 4, (2, {"num_gpus": 1, "num_cpus": 1})),
        ("cpu", None, 4, (8, {"num_cpus": 1})),
        ("cuda", None, 0, "needs a GPU"),
        ("trt", 5, 4, "finds 4"),
        ("cpu", 9, 0, "finds 8"),
    ],
)
def test_each_gpu_gets_one_worker_and_none_waits_for_ever(target, count, gpus, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            cluster._shares(target, count, {"CPU": 8.0, "GPU": gpus})
    else:
        assert cluster._shares(target, count, {"CPU": 8.0, "GPU": gpus}) == expected
