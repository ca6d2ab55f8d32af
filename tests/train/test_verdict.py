from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onesdaug.train.adapt.findings import Verdict, agreement
from onesdaug.train.adapt.plan import Pool, make_plan

GOOD = Verdict(0, None, None, 50, 95.0, 100.0, 100.0)


def test_agreement_counts_each_classs_clearer_images_alike():
    teacher = np.array([[9, 0], [8, 0], [7, 0], [0.3, 0], [0.2, 0], [0.1, 0], [0, 5]])
    assert agreement(teacher, teacher - [1, 0]) == 100  # Only the unclear images have changed.
    assert agreement(teacher, np.array([[1, 0]] * 7)) == 50


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"agreement": 40.0}, "on only 40%"),
        ({"on_examples": 60.0}, "60% of its own examples"),
        ({"queries": 75, "frozen_accuracy": 93.0, "accuracy": 83.0}, "83.0% against 93.0%"),
        ({"agreement": None}, "too little to judge"),
    ],
)
def test_harm_and_doubt_are_warned_of(changes, cause):
    assert cause in replace(GOOD, **changes).warning(make_plan())


def test_a_good_result_has_no_warning_and_a_remedy_is_not_one_already_taken():
    better = replace(GOOD, queries=75, frozen_accuracy=80.0, accuracy=85.0, agreement=None)
    assert GOOD.warning(make_plan()) is better.warning(make_plan()) is None
    warning = replace(GOOD, agreement=20.0).warning(make_plan(head_start="teacher"))
    assert "with --batch-norm frozen --rate 0.0025," in warning


def test_held_out_images_are_not_trained_on_and_no_class_is_emptied():
    paths, labels = [Path(str(n)) for n in range(100)], np.arange(50).repeat(2)
    rest, held = Pool(paths, tuple(map(str, range(50))), labels).holding_out()
    assert (len(held), sorted(rest.paths + held), len(set(rest.labels))) == (20, sorted(paths), 50)
    assert Pool(paths[:49]).holding_out()[1] == []
