import pytest

from onesdaug.bench import latency, timing
from onesdaug.bundle import Bundle
from onesdaug.engines.ort import _Session
from tests.support.commands import run
from tests.support.pictures import features, mixed_images


def test_a_row_times_conditioning_to_decoding_and_nothing_else(cpu_bundle, monkeypatch):
    """On a clock that only graphs advance, each by its own amount."""
    costs = {"condition": 1000, "perturb": 100, "denoise": 1, "decode": 10_000, "upscale-8": 0.5}
    ticks, bundle = [], cpu_bundle
    for batch in (1, 4):  # The probes need real answers, and run only once.
        features(bundle, mixed_images(2), batch_size=batch, noise=0.25)
    monkeypatch.setattr(_Session, "_run", lambda self, _: ticks.append(costs[self._graph.name]))
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(ticks))
    found = latency.measure_latency(bundle, bundle.settings(), [0.25, 1.0])
    assert [(row.seconds, row.repeats) for row in found.rows] == [(11_102, 3), (11_120, 3)]
    assert found.rows[1].stages == {
        "condition": 1000,
        "perturb": 100,
        "denoise": 20,
        "decode": 10_000,
    }
    assert found.rows[1].images_per_second == 4 / 11_120
    ours = found.systems["onesdaug"]
    assert (ours.load_seconds, ours.warmup_seconds, found.runtime_seconds) == (0, 11_101, 0)
    assert found.upscale_seconds == {8: 0.5}


def test_the_command_as_typed(cpu_bundle, monkeypatch):
    monkeypatch.chdir(cpu_bundle.folder.parent)
    found = run("bench", "--noise", 0.25, 0.5, 0.75, 1.0, "--repeats", 2, "--json").json()
    assert (found["weights"], found["backend"]) == ("trained", "onnxruntime-cpu")
    rows = found["rows"]
    assert [(row["noise"], row["steps"]) for row in rows] == [
        (0.25, 2),
        (0.5, 5),
        (0.75, 9),
        (1, 20),
    ]
    for row in rows:
        assert (row["system"], row["published_seconds"]) == ("onesdaug", None)
        assert 0 < row["seconds"] <= row["p95"]
        assert row["peak_mib"] > 10
    step = cpu_bundle.manifest.graphs["denoise"].tflop
    assert rows[1]["tflop"] - rows[0]["tflop"] == pytest.approx(3 * step)
    other = run("bench", "--noise=0.25", 0.5, "--noise-map", "strength", "--repeats", 1, "--json")
    assert [row["steps"] for row in other.json()["rows"]] == [5, 10]


def test_table_5_stands_beside_the_paper_recipe_with_its_card(cpu_bundle, copy_of):
    bundle = copy_of(cpu_bundle)
    recipe = bundle.manifest.recipe.model_copy(update={"name": "paper"})
    Bundle(bundle.folder, bundle.manifest.model_copy(update={"recipe": recipe})).save()
    shown = run("bench", "--bundle", bundle.folder, "--noise", 0.25, 0.3, 0.5, "--repeats", 1)
    lines = [line.split() for line in shown.succeeded().out.partition("Seconds in")[0].splitlines()]
    assert [line[-1] for line in lines if line and line[0][0] == "0"] == ["0.41", "-", "0.68"]
    for phrase in ("published, RTX A5000", "not measured here", "warm-up", "variance noise map"):
        assert phrase in shown.out


@pytest.mark.parametrize("level", [1.5, -0.1, "nan"])
def test_a_level_outside_0_to_1_is_refused(cpu_bundle, level):
    run("bench", "--bundle", cpu_bundle.folder, "--noise", 0.5, level).failed(2, "noise")
