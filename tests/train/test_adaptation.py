"""The loss, the gradients and the batches of label hallucination."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.train.adapt.batches import StepBatches, Support, in_turns, pictures_of
from onesdaug.train.adapt.fine_tuner import FineTuner, Student, load_trainable
from onesdaug.train.adapt.plan import Pool, make_plan
from tests.support.pictures import POCKET

LN3 = math.log(3)


def by_hand(**changes):
    """The features are the pixels. The teacher says 3:1 at temperature 4, and the head 1:1."""
    teacher = np.array([[4 * LN3, 0, 0], [0, 0, 0]])
    student = Student(nn.Flatten(), teacher, make_plan(**changes))
    student.head.load_state_dict(
        {"weight": torch.tensor([[0, LN3], [0, 0]]), "bias": torch.zeros(2)}
    )
    pixels = torch.tensor([[0.0, 5], [0, 2], [-7, 0], [3, 0]])
    frozen = torch.tensor([[2.0, 0], [0, 9]])
    return {
        name: term.item() for name, term in student(pixels, torch.tensor([0, 1]), frozen).items()
    }


def test_the_loss_by_hand():
    # Both supports get 3:1, and one is of each class.
    support = -(math.log(3 / 4) + math.log(1 / 4)) / 2
    # The first pool image is taught 3:1 and the second 1:1. The head gives both 1:1.
    divergence = 3 / 4 * math.log(3 / 2) + 1 / 4 * math.log(1 / 2)
    assert by_hand() == pytest.approx({"support": support, "pool": 16 * divergence / 2}, abs=1e-5)
    assert (support, 8 * divergence) == pytest.approx((0.83699, 1.04650), abs=1e-5)
    # At temperature 2 the teacher says 9:1.
    divergence = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert by_hand(temperature=2)["pool"] == pytest.approx(4 * divergence / 2, abs=1e-5)
    # At unit length, one feature is opposite its first value and the other is at a right angle.
    assert by_hand(method="features")["pool"] == pytest.approx((4 + 2) / 2)
    assert by_hand(method="finetune") == pytest.approx({"support": support})


def test_the_defaults_are_those_that_gained():
    plan, quick = make_plan(), make_plan(quick=True)
    assert (plan.steps, plan.support_count, plan.pool_count) == (200, 25, 75)
    assert (plan.augment, plan.head_start, quick.steps, quick.rate) == (
        "flip",
        "teacher",
        50,
        0.025,
    )


def test_the_published_settings_have_a_name():
    plan, quick = make_plan(published=True), make_plan(published=True, quick=True)
    assert (plan.augment, plan.head_start) == ("full", "random")
    assert (plan.steps, plan.support_count, plan.pool_count, plan.temperature) == (300, 125, 125, 4)
    assert (quick.steps, quick.rate, quick.pool_size) == (50, 0.1, 300 * 64)
    assert make_plan(ratio=3, batch_size=200).support_count == 50
    assert [plan.teacher_strength(supports) for supports in (5, 25, 200)] == [25, 5, 1]
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1))
    groups = Student(network, np.zeros((2, 3)), plan).optimizer().param_groups
    assert [(g["lr"], g["momentum"], g["weight_decay"], len(g["params"])) for g in groups] == [
        (0.025, 0.9, 5e-4, 2),  # Without the first convolution.
        (0.05, 0.9, 5e-4, 2),
    ]


def test_the_second_heads_gradient_stops_before_the_encoder():
    student = Student(
        nn.Linear(4, 3),
        np.eye(2, 4),
        make_plan(keep_pool=True, head_start="random"),
        pool_classes=5,
    )
    terms = student(torch.randn(6, 4), torch.tensor([0, 1]), torch.randn(4, 3), torch.arange(4))
    weights = [student.network.weight, student.head.weight, student.pool_head.weight]

    def reached(name):
        found = torch.autograd.grad(terms[name], weights, retain_graph=True, allow_unused=True)
        return [one is not None and bool(one.any()) for one in found]

    assert reached("kept") == [False, False, True]
    assert reached("pool") == reached("support") == [True, True, False]


@pytest.fixture
def garments(support):
    paths = sorted(support.rglob("*.png"))
    labels = np.arange(5).repeat(2)
    encoder = load_trainable(EncoderRecipe(model=str(POCKET / "encoder")))
    adapter = FineTuner(encoder, Pool(paths, tuple("abcde"), labels), torch.device("cpu"))
    return adapter, Support(pictures_of(paths, encoder.pixels.preprocessing), labels)


def test_keeping_the_pool_changes_no_weight_of_the_encoder_or_the_first_head(garments):
    adapter, support = garments
    before = {name: value.clone() for name, value in adapter.encoder.network.state_dict().items()}
    plain, keeping = (
        adapter.adapt(support, make_plan(steps=4, batch_size=8, keep_pool=keep)).student
        for keep in (False, True)
    )
    for name, value in plain.state_dict().items():
        assert torch.equal(value, keeping.state_dict()[name]), name
    after = plain.network.state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == ["conv1.0.weight"]
    for name, value in adapter.encoder.network.state_dict().items():
        assert torch.equal(value, before[name])


@pytest.mark.parametrize("teacher_c", [None, 1])
def test_the_teacher_is_scikit_learns_on_125_copies_of_the_unit_features(garments, teacher_c):
    adapter, support = garments
    features = adapter.features(support.pictures[:, 0]).astype(float)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    copies = None if teacher_c else np.full(10, 12.5)
    oracle = LogisticRegression(tol=1e-8).fit(features, support.labels, copies)
    teacher = adapter.adapt(support, make_plan(steps=1, batch_size=4, teacher_c=teacher_c)).teacher
    found = features @ teacher.rows[:, :-1].T + teacher.rows[:, -1]
    assert found == pytest.approx(oracle.decision_function(features), abs=1e-3)


@pytest.mark.parametrize(("total", "count"), [(7, 3), (3, 10), (500, 125)])
def test_a_support_of_any_size_is_drawn_evenly(total, count):
    drawn = np.concatenate([in_turns(total, count, step, (0,)) for step in range(total)])
    assert np.bincount(drawn).tolist() == [count] * total


@pytest.mark.parametrize(("augment", "forms"), [("flip", 2), ("full", 20)])
def test_flip_only_mirrors_a_picture(augment, forms):
    picture = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    plan = make_plan(method="finetune", batch_size=40, ratio=1, augment=augment)
    support = Support(picture[None, None], np.zeros(1, int))
    batch, _, _ = StepBatches(support, [], Preprocessing(resize=16, crop=16), plan)[0]
    seen = {one.tobytes() for one in batch.numpy()}
    assert len(seen) == forms
    assert (seen == {picture.tobytes(), picture[:, ::-1].tobytes()}) == (augment == "flip")


def test_views_join_the_batches_and_only_a_steps_pool_images_are_read(tmp_path):
    pictures = np.zeros((2, 3, 16, 16, 3), np.uint8)
    pictures[:, 1:] = 200
    plan = make_plan(batch_size=404, ratio=0.01)
    paths = [tmp_path / f"{row}.png" for row in range(1000)]
    for row in in_turns(1000, 4, 0, (0, 1)):
        Image.new("RGB", (20, 20), "red").save(paths[row])
    how = Preprocessing(resize=16, crop=16)
    batch, labels, _ = StepBatches(Support(pictures, np.arange(2), 0.25), paths, how, plan)[0]
    centres = batch[:, 8, 8].int().numpy()
    assert labels.bincount().tolist() == [200, 200]
    assert np.mean(centres[:400, 0] == 0) == pytest.approx(0.25, abs=0.07)
    assert (centres[400:, 0] > centres[400:, 1]).all()
