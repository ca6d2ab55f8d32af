import numpy as np
import pytest

from onesdaug.bundle.recipe import load_recipe
from onesdaug.runtime.schedule import Schedule, StepPlan

ALPHAS = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)


def plan(**settings):
    return Schedule(ALPHAS, ALPHAS[0]).plan(load_recipe("paper").defaults.replace(**settings))


@pytest.mark.parametrize(
    ("noise_map", "counts", "starts"),
    [
        ("variance", [1, 1, 2, 5, 8, 9, 20], [1, 1, 51, 201, 351, 401, 951]),
        ("strength", [1, 3, 5, 10, 14, 15, 20], [1, 101, 201, 451, 651, 701, 951]),
    ],
)
def test_each_map_gives_the_documented_steps(noise_map, counts, starts):
    plans = [plan(noise=n, noise_map=noise_map) for n in (0.01, 0.15, 0.25, 0.5, 0.7, 0.75, 1)]
    assert [len(p.steps) for p in plans] == counts
    assert [p.steps[0].time for p in plans] == starts
    assert {p.steps[-1].time for p in plans} == {1}


@pytest.mark.parametrize("noise_map", ["variance", "strength"])
def test_no_noise_means_no_steps(noise_map):
    assert plan(noise=0, noise_map=noise_map) == StepPlan(signal=1, noise=0, steps=())
