"""A classifier that is saved or pickled comes back with all that decides its answers."""

import pickle
import warnings

import numpy as np
import pytest
from sklearn.base import clone

import onesdaug
from onesdaug import Augmenter, Classifier, InputError
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.errors import InputWarning
from tests.support.commands import run
from tests.support.pictures import garment


@pytest.fixture(scope="module")
def bundle(cpu_bundle):
    with onesdaug.load_bundle(cpu_bundle.folder) as loaded:
        yield loaded


def assert_same_answers(copy, classifier, images):
    assert copy.predict(images).tolist() == classifier.predict(images).tolist()
    assert np.array_equal(copy.predict_proba(images), classifier.predict_proba(images))


@pytest.mark.parametrize("more", [{}, {"views": 0}, {"views": 1, "seed": 9, "temperature": 3}])
def test_the_metric_threshold_and_settings_given_to_load_are_kept_by_save(
    bundle, enrolled, queries, tmp_path, more
):
    classifier = Classifier.load(enrolled, bundle, metric="cosine", threshold=0.3, **more)
    classifier.save(tmp_path / "saved.zip")
    copy = Classifier.load(tmp_path / "saved.zip", bundle)
    assert copy.get_params() == classifier.get_params()
    assert_same_answers(copy, classifier, [queries / "0.png", queries / "5.png"])
    assert Classifier.load(tmp_path / "saved.zip", bundle, threshold=None).threshold is None


def test_new_examples_and_scoring_settings_reach_a_file_whose_queries_have_no_views(
    bundle, enrolled, tmp_path
):
    path = tmp_path / "saved.zip"
    Classifier.load(enrolled, bundle, views=0).partial_fit([garment("coat", 9)], ["new"]).save(path)
    Enrolment.load(path).rescored({"metric": "cosine"}, path).save(path)
    copy = Classifier.load(path, bundle)
    assert (copy.views, copy.metric, Enrolment.load(path).features.shape[:2]) == (
        0,
        "cosine",
        (11, 3),
    )


def test_after_set_params_a_file_and_a_pickle_answer_as_the_classifier_does(bundle, tmp_path):
    images, path = [garment("coat"), garment("dress"), garment("shirt")], tmp_path / "saved.zip"
    classifier = Classifier(bundle, views=0).fit(images[:2], [0, 1])
    classifier.set_params(threshold=np.float32(0.01), bit_depth=np.int64(12), metric="cosine")
    with pytest.warns(InputWarning, match="metric='cosine' was set after fit"):
        classifier.save(path)
    assert classifier.predict(images).tolist() == [0, 1, -1]
    for copy in (Classifier.load(path, bundle), pickle.loads(pickle.dumps(classifier))):
        assert (copy.threshold, copy.bit_depth) == (pytest.approx(0.01), 12)
        assert_same_answers(copy, classifier, images)


@pytest.mark.parametrize("wrong", [{"threshold": 3}, {"threshold": np.nan}, {"bit_depth": 7}])
def test_a_value_that_could_not_be_loaded_is_not_saved(bundle, enrolled, tmp_path, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Classifier.load(enrolled, bundle).set_params(**wrong).save(tmp_path / "saved.zip")
    assert not (tmp_path / "saved.zip").exists()


def test_the_bit_depth_applies_to_examples_queries_and_views(bundle):
    plain = [np.asarray(garment(name).convert("L")) for name in ("coat", "dress")]
    deep = [image.astype(np.uint16) << 4 for image in plain]
    worked_out = Classifier(bundle, views=0).fit(deep, [0, 1])
    assert worked_out.distance([*plain, *deep]) == pytest.approx([0] * 4, abs=1e-6)
    with warnings.catch_warnings():
        warnings.simplefilter("error", InputWarning)
        classifier = Classifier(bundle, views=0, bit_depth=12).fit(deep, [0, 1])
        assert classifier.distance([*plain, *deep]) == pytest.approx([0] * 4, abs=1e-6)
        augmenter = Augmenter(bundle, views=1, steps=1, bit_depth=12)
        assert augmenter.augment(deep[0]) == augmenter.augment(plain[0])


@pytest.mark.parametrize("form", ["folder", "list"])
def test_fit_takes_a_dataset_and_a_region_as_enroll_does(
    bundle, cpu_bundle, support, queries, tmp_path, form
):
    rows = [f"{path},{path.parent.name},x" for path in support.glob("*/*.png")]
    (tmp_path / "l.csv").write_text("\n".join(["file,kind,shop", *rows]))
    data, how = (
        (support, {}) if form == "folder" else (tmp_path / "l.csv", {"label_column": "kind"})
    )
    ours, theirs, region = tmp_path / "ours.zip", tmp_path / "theirs.zip", [0, 0.25, 1, 1]
    given = (
        "--bundle",
        cpu_bundle.folder,
        "--views",
        0,
        "--exclude",
        "shirt",
        "--unlabelled",
        queries,
    )
    run("enroll", support, "--out", theirs, "--region", *region, *given).succeeded()
    classifier = clone(Classifier(bundle, region=region, views=0))
    classifier.fit(str(data), exclude="shirt", unlabelled=queries, **how).save(ours)
    loaded = Classifier.load(theirs, bundle)
    assert classifier.predict_proba(queries) == pytest.approx(
        loaded.predict_proba(queries), abs=1e-4
    )
    paths = sorted(support.glob("*/*.png"))
    assert classifier.score(support) == loaded.score(paths, [p.parent.name for p in paths])
    assert loaded.region == (0, 0.25, 1, 1)
    with pytest.raises(InputError, match="cannot be cut again"):
        Classifier.load(theirs, bundle, region=(0, 0, 1, 0.5))
    with pytest.raises(InputError, match="from 0 to 1"):
        Classifier(bundle, region="left").fit(support)
    first, second = (Enrolment.load(path).header for path in (ours, theirs))
    assert (first.examples, first.folders) == (second.examples, second.folders)
