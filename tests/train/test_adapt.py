import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from onesdaug import Classifier, load_bundle
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.inputs.images.resizing import fit
from onesdaug.models.encoders.adapted import load_adapted
from onesdaug.train.adapt import fine_tuner
from onesdaug.train.adapt.findings import Verdict
from tests.support.commands import QUICK, assert_same_scores, run
from tests.support.datasets import GARMENTS, write_garments, write_stripes
from tests.support.encoders import write_encoder
from tests.support.packed import packed_answers
from tests.support.pictures import POCKET, garment
from tests.support.servers import serving, uploads

SHORT = ("--steps", 6, "--batch-size", 12)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = write_stripes(tmp_path_factory.mktemp("pool"), [0, 8], 6)
    (folder / "<shoes>").mkdir()
    for index in range(4):
        garment("sneaker", 4 + index).save(folder / "<shoes>" / f"{index}.png")
    return folder


def adapt(*arguments):
    """The command's JSON, and the trained model as it was in memory."""
    made, train = [], fine_tuner.FineTuner.adapt

    def keeping(self, *given):
        made.append((self.encoder, train(self, *given)))
        return made[0][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuner.FineTuner, "adapt", keeping)
        patch.setattr(Verdict, "harm", None)  # A few steps need not pass the check.
        found = run("adapt", *arguments, "--json").json()
    encoder, outcome = made[0]

    @torch.no_grad()
    def scores(paths, head="head"):
        pixels = encoder.pixels
        images = [fit(Image.open(path).convert("RGB"), pixels.preprocessing) for path in paths]
        batch = torch.tensor((np.stack(images) / 255 - pixels.mean) / pixels.std).float()
        features = outcome.student.network(batch.permute(0, 3, 1, 2))
        features = features / features.norm(dim=1, keepdim=True)
        return getattr(outcome.student, head)(features).softmax(1).numpy()

    return found, scores


def table(predictions):
    return np.array([list(one["scores"].values()) for one in predictions])


def test_a_model_that_fails_its_check_is_not_the_result(support, tmp_path, monkeypatch):
    monkeypatch.setattr("onesdaug.train.adapt.job._export", lambda *_: None)
    pool = write_garments(tmp_path / "pool", 12)
    first = fine_tuner.load_trainable(EncoderRecipe(model=str(POCKET / "encoder"))).network

    def changed():
        written = load_adapted(tmp_path / "out" / "adapted.pt").network.state_dict()
        return any(not torch.equal(written[name], one) for name, one in first.state_dict().items())

    line = ("adapt", support, "--pool", pool, "--encoder", POCKET / "encoder", "--json")
    line += ("--out", tmp_path / "out", "--steps", 1, "--batch-size", 8)
    harmful = run(*line, "--published")
    assert (harmful.json()["held_out_images"], harmful.json()["agreement"] < 60) == (12, True)
    assert "WARNING: Adapting may have made the classifier worse" in harmful.err
    assert (harmful.json()["encoder"], changed()) == ("frozen", False)
    gentle = run(*line, "--batch-norm", "frozen", "--rate", 1e-5).json()
    assert (gentle["agreement"], gentle["warning"], gentle["encoder"]) == (100, None, "adapted")
    assert changed()


def test_the_bundle_predicts_as_the_adapted_model_in_every_command(
    cpu_bundle, support, queries, pool, tmp_path
):
    out, paths = tmp_path / "adapted", sorted(queries.iterdir())
    options = ("--bundle", cpu_bundle.folder, "--views", 1, *QUICK, "--keep-pool", *SHORT)
    options += ("--rate", 0.2, "--teacher-c", 1)
    found, scores = adapt(support, "--pool", pool, "--out", out, *options)
    assert (found["classes"], list(found["losses"][0])) == (GARMENTS, ["support", "pool", "kept"])
    assert all("<shoes>" in one["image"] for one in found["highest"]["sneaker"][:3])
    report = (out / "report.html").read_text()
    assert report.count("<img") == 5 * (2 + 10)
    assert "<shoes>" not in report

    out = shutil.move(out, tmp_path / "moved")
    (out / "adapted.pt").unlink()
    plain = run("classify", out, queries, "--no-calibrate", "--json").json()["predictions"]
    assert np.ptp(table(plain)) > 0.05
    assert table(plain) == pytest.approx(scores(paths), abs=1e-4)
    answers = run("classify", out, queries, "--json").json()["predictions"]
    assert np.array_equal(table(answers).argsort(), table(plain).argsort())
    kept = run("classify", out, queries, "--head", "pool", "--no-calibrate", "--json").json()[
        "predictions"
    ]
    assert list(kept[0]["scores"]) == ["<shoes>", "c0", "c8"]
    assert table(kept) == pytest.approx(scores(paths, "pool_head"), abs=1e-4)

    episode, classes = tmp_path / "episode.json", {n: str(support / n) for n in GARMENTS[::-1]}
    episode.write_text(json.dumps({"support": classes, "query": str(queries)}))
    assert_same_scores(
        answers, run("infer", episode, "--bundle", out, "--json").json()["predictions"]
    )
    with load_bundle(out) as bundle:
        assert Classifier(bundle).predict_proba(paths) == pytest.approx(table(answers), abs=1e-4)
    with serving(out) as (_, client):
        served = client.post("/classify", files=uploads(*paths)).json()["predictions"]
        assert client.delete("/classes/coat").status_code == 409
    assert_same_scores(served, answers)
    run("pack", out, "--out", tmp_path / "m.onnx").succeeded()
    assert packed_answers(tmp_path / "m.onnx", paths)[1] == pytest.approx(table(answers), abs=0.02)

    classes["hat"] = classes.pop("coat")
    episode.write_text(json.dumps({"support": classes, "query": str(queries)}))
    run("infer", episode, "--bundle", out).failed(2, "'coat' is in only one", "--head prototype")
    run("infer", episode, "--bundle", out, "--head", "prototype").succeeded()


def test_a_convnet_becomes_an_engine(trt_bundle, support, queries, pool, tmp_path):
    encoder, _ = write_encoder("convnet", tmp_path / "encoder")
    out, paths = tmp_path / "adapted", sorted(queries.iterdir())
    options = ("--encoder", encoder, "--target", "trt", "--method", "features", *SHORT)
    _, scores = adapt(support, "--pool", pool, "--out", out, *options)
    assert [path.name[:7] for path in out.glob("engines/*.engine")] == ["encode-"]
    answers = run("classify", out, queries, "--backend", "cpu", "--no-calibrate", "--json").json()[
        "predictions"
    ]
    assert table(answers) == pytest.approx(scores(paths), abs=2e-3)


@pytest.mark.parametrize("kind", ["resnet12", "transformers"])
def test_other_encoders_train_and_load_again_without_their_source(
    kind, support, tmp_path, monkeypatch
):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("onesdaug.export.pipeline.export", full_disk)
    monkeypatch.setattr(Verdict, "harm", None)
    source = POCKET / "adapter/models/image_encoder"
    source = write_encoder(kind, tmp_path / "source")[0] if kind == "resnet12" else source
    options = ("--encoder", source, "--method", "finetune", "--steps", 1, "--batch-size", 4)
    run("adapt", support, "--out", tmp_path / "out", *options).failed(
        1, "Free some space", "The adapted weights are kept", "--encoder"
    )
    first = fine_tuner.load_trainable(EncoderRecipe(model=str(source)))
    shutil.rmtree(tmp_path / "source", ignore_errors=True)
    adapted = load_adapted(tmp_path / "out" / "adapted.pt")
    pixels = torch.rand(1, 3, *[first.pixels.preprocessing.crop] * 2)
    before, after = first.network(pixels), adapted.network(pixels)
    assert 0.5 < torch.cosine_similarity(before, after) < 1
    assert adapted.heads["adapted.rows"].shape == (5, before.shape[1] + 1)


def test_eval_pairs_each_method_with_the_frozen_encoder_and_resumes(
    cpu_bundle, support, pool, tmp_path, monkeypatch
):
    def evaluate(cache, *more):
        return run(
            *("eval", support, "--bundle", cpu_bundle.folder, "--cache", tmp_path / cache),
            *("--pool", pool, "--adapt", "finetune", "hallucinate", "--queries", 1),
            *(
                "--adapt-steps",
                2,
                "--adapt-batch-size",
                8,
                "--episodes",
                3,
                *QUICK,
                "--json",
                *more,
            ),
        )

    whole, train, calls = evaluate("a").json(), fine_tuner.FineTuner.adapt, iter(range(3))

    def interrupted(*given):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return train(*given)

    with monkeypatch.context() as patch:
        patch.setattr(fine_tuner.FineTuner, "adapt", interrupted)
        evaluate("b").failed(130)
    resumed = evaluate("b").json()
    assert (whole["computed"], resumed["computed"], resumed["rows"]) == (9, 4, whole["rows"])
    assert evaluate("b", "--adapt-rate", 0.01).json()["computed"] == 6

    frozen, prototypes, *adapted = whole["rows"]
    assert [row["name"] for row in adapted] == ["finetune", "hallucinate"]
    assert adapted[1]["gain"] == pytest.approx(adapted[1]["accuracy"] - frozen["accuracy"])
    options = ("--queries", 1, "--episodes", 3, "--views", 0, "--cache", tmp_path, *QUICK, "--json")
    plain = run("eval", support, "--bundle", cpu_bundle.folder, *options).json()["rows"][0]
    assert prototypes["accuracy"] == pytest.approx(plain["accuracy"])

    both = evaluate("b", "--views", 1).json()["rows"]
    assert both[:4] == whole["rows"]
    assert [(r["name"], r["support_views"], r["query_views"]) for r in both[-2:]] == [
        ("hallucinate", 1, 0),
        ("hallucinate", 1, 1),
    ]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ((), "Give --pool"),
        (("--pool", "nowhere"), "does not exist"),
        (("--method", "finetune", "--keep-pool"), "Drop --keep-pool"),
        (("--method", "finetune", "--steps", 0), "steps"),
        (("--method", "finetune", "--noise", 0.5), "Add --views"),
    ],
)
def test_a_bad_request_is_refused_before_training(cpu_bundle, support, tmp_path, options, phrase):
    given = ("adapt", support, "--bundle", cpu_bundle.folder, "--out")
    run(*given, tmp_path / "out", *options).failed(2, phrase)
    assert not (tmp_path / "out").exists()
    run(*given, cpu_bundle.folder, "--method", "finetune").failed(2, "did not make")
