import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from onesdaug.bundle import Bundle
from onesdaug.files import DATA
from onesdaug.inputs.images.decoding import load_image
from onesdaug.models.encoders.adapted import load_adapted
from onesdaug.runtime.chain import Chain
from onesdaug.train import loop
from onesdaug.train.distill import job as distill
from onesdaug.train.distill.job import DistillationResult
from onesdaug.train.distill.student import fit_projection
from onesdaug.train.distill.teaching import TeacherClusters
from tests.support.commands import QUICK, run
from tests.support.datasets import write_garments, write_samples


@pytest.fixture
def onesdaug(cpu_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_garments(Path("pool"), 8)
    write_samples(Path("photos"))
    teacher = ("--bundle", cpu_bundle.folder, "--cache", "cache", *QUICK)
    return lambda line: run("distill", "pool", *teacher, *line.split())


def features(bundle, paths, **changes):
    with Chain(bundle) as chain:
        found = chain.embed(map(load_image, paths), bundle.settings(**changes))
        return np.array([one.features for one in found])


@pytest.mark.parametrize("options", ["--into map", "--epochs 30"])
def test_a_student_is_a_bundle_that_gives_its_teachers_merged_features(
    onesdaug, cpu_bundle, enrolled, queries, options
):
    outcome = onesdaug(f"--out student --validation photos --json {options}")
    found, student = outcome.json(), Bundle.open(Path("student"))
    assert "Expect about" in outcome.err
    assert list(student.manifest.graphs) == ["encode"]
    for file in ("distilled.pt", "manifest.json"):
        stored = Path("student", file).read_bytes()
        assert not any(str(path).encode() in stored for path in (DATA, Path.cwd()))
    assert found["teacher_tflop"] > 20 * found["tflop"] > 0

    paths = sorted(Path("pool").rglob("*.png"))
    taught = features(cpu_bundle, paths, noise=0.25, seed=3)
    merged = np.average(taught, 1, [2, 1, 1])
    errors = [np.linalg.norm(one[:, 0] - merged) for one in (features(student, paths), taught)]
    assert errors[0] < 0.8 * errors[1]

    def evaluated(bundle):
        line = ("eval", "photos", "--queries", 3, "--cache", "cache", "--bundle", bundle, *QUICK)
        return [row["accuracy"] for row in run(*line, "--json").json()["rows"]]

    rows = [row["accuracy"] for row in found["validation"]]
    assert rows == pytest.approx(evaluated(cpu_bundle.folder) + evaluated("student"), abs=0.1)
    run("classify", enrolled, queries, "--bundle", "student").failed(2, "another encoder")
    told = run("enroll", "photos", "--out", "c.zip", "--bundle", "student").succeeded().err
    assert "conditioner was trained with the labels" in told


def test_an_interrupted_run_resumes_and_a_finished_one_only_exports(onesdaug, monkeypatch):
    def refuse(*arguments, **named):
        raise MemoryError

    def counted(optimizer):
        taken.append(None)
        if len(taken) == 9:
            raise KeyboardInterrupt
        step(optimizer)

    taken, step, options = [], torch.optim.AdamW.step, "--epochs 3 --train-batch-size 16 --augment"
    monkeypatch.setattr(distill, "export_bundle", refuse)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(torch.optim.AdamW, "step", counted)
    onesdaug(f"--out whole {options}").failed(1, "will not train again")
    assert onesdaug(f"--out run {options}").status == 130
    monkeypatch.setattr(Chain, "submit", refuse)  # The teacher's features are in the cache.
    onesdaug(f"--out run {options}").failed(1, "resuming epoch 2", "will not train again")
    onesdaug(f"--out run {options} --target torch").failed(1, "trained with these options already")
    assert len(taken) == 13
    whole, resumed = (load_adapted(Path(name, "distilled.pt")).network for name in ("whole", "run"))
    torch.testing.assert_close(whole.state_dict(), resumed.state_dict(), rtol=0, atol=0)


def test_a_plain_teacher_gives_a_small_student_its_class_names(
    onesdaug, edge_bundle, cpu_bundle, builder
):
    small = cpu_bundle.manifest.recipe.encoder.model
    shutil.copytree(edge_bundle.folder, "teacher")
    line = ("distill", "pool", "--bundle", "teacher", "--out", "student", "--encoder", small)
    run(*line, "--epochs", 1, "--target", "trt").succeeded()
    student = Bundle.open(Path("student"))
    assert set(student.manifest.engines) == {"encode", "text"}
    assert (student.width, student.settings().head) == (edge_bundle.width, "auto")
    assert student.preprocessing.squash
    with Chain(student, "cpu") as ours, Chain(edge_bundle) as theirs:
        found, expected = (chain.text_encoder.encode(["a coat"]) for chain in (ours, theirs))
    assert found == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--views 0", "nothing to learn"),
        ("--into map --epochs 3", "takes no --epochs"),
        ("--rate 0", "rate"),
        ("--include 00.png", "needs 6"),
        ("--precision fp8", "fp8"),
        ("--validation photos --shot 9", "An episode needs"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(onesdaug, options, cause):
    onesdaug(f"--out student {options}").failed(2, cause)
    assert not Path("student").exists()


def test_another_bundle_is_never_overwritten(onesdaug, cpu_bundle, edge_bundle):
    onesdaug(f"--out {cpu_bundle.folder}").failed(2, "the teacher's own folder")
    onesdaug(f"--out {edge_bundle.folder}").failed(2, "did not make")


def test_a_student_that_has_gained_nothing_is_warned_of(cpu_bundle):
    row = {"name": "student", "accuracy": 60, "ci95": 1, "gain_ci95": 0.5, "tflop": 1, "ms": 1}
    fields = {"bundle": "", "target": "cpu", "plan": {}, "settings": cpu_bundle.settings()}
    fields |= {"pool_images": 900, "held_out_images": 100, "tflop": 1, "teacher_tflop": 2}

    def warnings(agreement, *gains):
        rows = [row | {"gain": gain} for gain in gains]
        found = DistillationResult(
            agreement=agreement, start_agreement=70, validation=rows, **fields
        )
        return " ".join(found.warnings())

    assert warnings(80) == warnings(70, 3.0) == ""
    assert "hardly closer" in warnings(70.2)
    assert "no better than the encoder that it started from: +0.30" in warnings(80, 0.3)


def test_the_projection_is_least_squares_with_many_images_and_the_identity_with_few():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(5000, 12)) * random.uniform(0.5, 5, 12) + 3
    targets = inputs @ random.normal(size=(12, 4)) + random.normal(size=(5000, 4))
    weights, bias = fit_projection(inputs, targets, same_space=False)
    oracle = LinearRegression().fit(inputs, targets)
    assert inputs @ weights.T + bias == pytest.approx(oracle.predict(inputs), abs=0.05)
    weights, _ = fit_projection(inputs[:3], 2 * inputs[:3, :4], same_space=True)
    assert weights == pytest.approx(2 * np.eye(4, 12), abs=1e-6)


def test_agreement_falls_with_noise_and_ignores_the_space():
    random = np.random.default_rng(0)
    teacher = random.normal(size=(5, 16)).repeat(6, 0) + 0.1 * random.normal(size=(30, 16))
    clusters, turned = (
        TeacherClusters(teacher),
        teacher @ np.linalg.qr(random.normal(size=(16, 16)))[0],
    )
    found = [clusters.agreement(teacher + n * random.normal(size=(30, 16))) for n in (0, 1.5, 100)]
    assert clusters.agreement(3 * turned + 1) == pytest.approx(found[0])
    assert found[0] > 80 > found[1] > 35 > found[2]
