import numpy as np
import pytest
import torch

from onesdaug.inputs.datasets import load_dataset
from onesdaug.models.encoders.few_shot import ConvNet, load_checkpoint
from onesdaug.train import loop
from onesdaug.train.pretraining import phases
from onesdaug.train.pretraining.plan import load_splits, make_plan
from tests.support.checkpoints import feat_model
from tests.support.commands import run
from tests.support.datasets import write_stripes

SMALL = ("--way", 2, "--queries", 1, "--batch-size", 4, "--episodes", 2, "--per-class", 2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stripes")
    write_stripes(folder / "train", [0, 4, 8, 12], 12)
    write_stripes(folder / "val", [2, 10], 12)
    return folder


@pytest.fixture
def train(data, tmp_path):
    given = ("--out", tmp_path / "run", "--pretrain-epochs", 1, "--epochs", 1, "--device", "cpu")
    return lambda *options: run("train", data, *SMALL, *given, "--json", *options)


def weights(path):
    return torch.load(path, weights_only=True)["positions"]["episodes"]["weights"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_and_its_checkpoint_scores_the_same_in_a_bundle(train, data, tmp_path, device):
    options = ("--per-class", 12, "--augment", "none", "--pretrain-epochs", 6, "--head", "feat")
    trained = train(*options, "--episodes", 8, "--rate", 1e-3, "--device", device).json()
    losses = [entry["loss"] for entry in trained["history"]["pretraining"]]
    assert losses[-1] < losses[0] / 2
    assert trained["accuracy"] > 75
    assert trained["validation_classes"] == ["c10", "c2"]

    bundle = ("--bundle", tmp_path / "bundle", "--json")
    encoder = ("--generator", "none", "--encoder", trained["checkpoint"])
    manifest = run("export", "--target", "cpu", *encoder, *bundle).json()["manifest"]
    assert manifest["recipe"]["defaults"]["temperature"] == 64
    found = run("eval", data / "val", "--way", 2, "--queries", 1, "--episodes", 600, *bundle).json()
    assert found["head"] == "feat"
    assert found["rows"][0]["accuracy"] == pytest.approx(trained["accuracy"], abs=1)


@pytest.mark.parametrize("fatal_step", [2, 4])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(train, tmp_path, monkeypatch, fatal_step):
    options = ("--head", "feat", "--epochs", 2)
    whole = train(*options, "--out", tmp_path / "whole").json()
    step, taken = torch.optim.Adam.step, []

    def counted(optimizer):
        taken.append(None)
        if len(taken) == fatal_step:
            raise KeyboardInterrupt
        step(optimizer)

    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(torch.optim.Adam, "step", counted)
    assert train(*options).status == 130
    train("--head", "feat").succeeded()
    resumed = train(*options).json()
    assert len(taken) == 7
    assert resumed["history"] == whole["history"]
    first, second = (weights(tmp_path / name / "state.pt") for name in ("run", "whole"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_resnet_trains_and_its_checkpoint_starts_another_run(train, data, tmp_path):
    path = train("--arch", "resnet12", "--epochs", 0, "--batch-size", 8).json()["checkpoint"]
    extra = torch.load(path)["params"].keys() - feat_model("resnet12")["params"].keys()
    assert extra == {"fc.weight", "fc.bias"}
    again = ("train", data, *SMALL, "--init", path, "--out", tmp_path / "again", "--epochs", 1)
    run(*again).failed(2, "is not a convnet")
    found = run(*again, "--arch", "resnet12", "--episodes", 1, "--json").json()
    assert list(found["history"]) == ["episodes"]
    assert [entry["epoch"] for entry in found["history"]["episodes"]] == [0, 1]


def test_the_losses_are_those_of_the_feat_repository(tmp_path):
    torch.save(feat_model("convnet"), tmp_path / "feat.pth")
    features = torch.tensor(np.random.RandomState(0).standard_normal((3, 3, 64))).float()
    plan = make_plan(head="feat", shot=2, auxiliary_weight=0.5)
    attention = load_checkpoint(tmp_path / "feat.pth").attention
    loss = phases.episode_loss(features.transpose(0, 1), attention, plan)
    assert loss.item() == pytest.approx(0.982109 + 0.5 * 0.426697, abs=1e-5)


def test_skd_learns_rotations_then_distils_and_resumes(data, tmp_path):
    given = ("train", data, *SMALL, "--per-class", 12, "--size", 32, "--skd", "--json")
    given += ("--out", tmp_path, "--pretrain-epochs", 4, "--distill-epochs", 1, "--augment", "none")
    found = run(*given).json()
    assert list(found["history"]) == ["pretraining", "distillation"]
    assert found["plan"]["rotation_weight"] == 2
    assert found["history"]["pretraining"][-1]["loss"] < found["history"]["pretraining"][0]["loss"]
    first, second = (load_checkpoint(tmp_path / f"{n}.pth") for n in ("pretrained", "distilled"))
    assert (second.usage.resize, second.usage.crop) == (35, 32)
    assert not torch.equal(first.classifier.weight, second.classifier.weight)
    state = torch.load(tmp_path / "state.pt")["positions"]["distillation"]["weights"]
    taught = {n.removeprefix("teacher.0."): v for n, v in state.items() if "teacher.0." in n}
    torch.testing.assert_close(taught, first.network.state_dict(), rtol=0, atol=0)
    assert run(*given).json() == found


def test_the_skd_losses_by_hand(data):
    """The network reads the top left pixel, and a quarter turn brings it the top right one."""

    class Corner(torch.nn.Module):
        width = 1

        def forward(self, pixels):
            return pixels[:, :1, 0, 0]

    def fill(layer, weight):
        layer.weight.data, layer.bias.data = torch.tensor(weight), torch.zeros(len(weight))

    pixels, plan = torch.tensor([[[[1.0, 2], [4, 3]]]]), make_plan(skd=True)
    first = phases.Pretraining(plan, load_dataset(data / "val"), Corner())
    fill(first.classifier, [[1.0], [0]])
    fill(first.rotations, [[1.0, 0], [0, 0], [0, 0], [0, 0]])
    seen = np.array([1, 2, 3, 4])
    classes = np.log1p(np.exp(-seen)).mean()
    rotations = (np.log1p(np.exp(seen * [-1, 1, 1, 1])).sum() + 12 * np.log(2)) / 16
    assert first(pixels, torch.tensor([0])).item() == pytest.approx(classes + 2 * rotations)

    second = phases.SelfDistillation(plan, first.dataset, first.model)
    assert second(pixels, None).item() == pytest.approx(0.1 * (3 - 1))


def test_the_rates_are_the_methods(data):
    def rates(kind, epochs, **plan):
        phase = kind(make_plan("resnet12", **plan), load_dataset(data / "train"), ConvNet())
        return np.array([phase.rates(epoch) for epoch in epochs])

    assert rates(phases.EpisodicTraining, [19.9, 20, 40])[:, 0] == pytest.approx([1e-4, 2e-5, 4e-6])
    assert rates(phases.EpisodicTraining, [39, 40], head="feat").tolist() == [
        [2e-4, 2e-3],
        [1e-4, 1e-3],
    ]
    assert rates(phases.Pretraining, [69, 70, 90])[:, 0] == pytest.approx([0.1, 0.01, 0.001])


def test_without_validation_classes_some_are_held_out(data):
    base, held = load_splits(data / "train", None, None, make_plan(way=2, queries=1), None)
    assert sorted([*base.classes, *held.classes]) == ["c0", "c12", "c4", "c8"]
    assert len(held.classes) == 2


def test_faults_are_explained_and_nothing_is_overwritten(train, data, tmp_path):
    train("--validation", data / "train").failed(2, "4 classes, such as c0, are in both")
    run("train", data / "train").failed(2, "has 4 classes", "--validation")
    train("--shot", 5).failed(2, "needs 6 images")
    train("--epochs", 0, "--head", "feat").failed(2, "the FEAT head")
    train("--out", data).failed(2, "not a training run")
    train("--pretrain-rate", 1e30, "--out", tmp_path / "wild").failed(1, "not finite", "--rate")
    train().succeeded()
    before = (tmp_path / "run" / "state.pt").read_bytes()
    train("--seed", 1).failed(2, "seed was 0 and is now 1")
    train("--per-class", 3).failed(2, "dataset was 8 images")
    assert (tmp_path / "run" / "state.pt").read_bytes() == before
    if not torch.cuda.is_available():
        train("--device", "cuda").failed(1, "finds no GPU")
