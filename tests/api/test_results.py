"""`Classifier.classify` and `transform`, and images that arrive as bytes or open files."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

import onesdaug
from onesdaug import Classifier, InputError
from onesdaug.runtime.chain import Chain
from tests.support.commands import run


@pytest.fixture(scope="module")
def bundle(cpu_bundle):
    with onesdaug.load_bundle(cpu_bundle.folder) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def paths(support):
    return sorted(support.glob("*/*.png"))


@pytest.fixture(scope="module")
def fitted(bundle, paths):
    return Classifier(bundle, views=0).fit(paths, [path.parent.name for path in paths])


def test_one_call_gives_all_that_the_command_does(
    bundle, cpu_bundle, enrolled, queries, monkeypatch
):
    line = ("classify", enrolled, queries, "--bundle", cpu_bundle.folder, "--json")
    limit = float(np.median([one["distance"] for one in run(*line).json()["predictions"]])) + 1e-3
    expected = run(*line, "--threshold", limit).json()["predictions"]
    classifier, submit, seen = Classifier.load(enrolled, bundle, threshold=limit), Chain.submit, []
    monkeypatch.setattr(Chain, "submit", lambda *a, **k: seen.extend(a[1]) or submit(*a, **k))
    found = classifier.classify(sorted(queries.iterdir()))
    assert len(seen) == 7
    margins = [abs(one["distance"] - limit) / limit for one in expected]
    assert [one.threshold_margin for one in found] == pytest.approx(margins, abs=1e-2)
    assert {one.unknown for one in found} == {False, True}
    for ours, theirs in zip(found, expected, strict=True):
        nearest = theirs["nearest"]
        assert (ours.label, ours.unknown) == (theirs["label"], theirs["unknown"])
        assert (ours.nearest_label, ours.nearest_name) == (nearest["label"], nearest["name"])
        assert ours.confidence == (0 if ours.unknown else max(ours.scores.values()))
        assert ours.scores == pytest.approx(theirs["scores"], abs=1e-3)
        assert (ours.confidence, ours.distance, ours.nearest_distance) == pytest.approx(
            (theirs["confidence"], theirs["distance"], nearest["distance"]), abs=1e-3
        )


def test_integer_labels_stay_integers(bundle, paths):
    classifier = Classifier(bundle, views=0).fit([p.read_bytes() for p in paths[1:3]], [10, 9])
    (found,) = classifier.classify(paths[2:3])
    assert (found.label, found.nearest_label, found.nearest_name) == (9, 9, "1")
    assert list(found.scores) == [9, 10]
    assert classifier.set_params(threshold=0).classify(paths[5:6])[0].label == -1


def test_features_feed_a_pipeline_that_answers_as_prototypes_do(bundle, paths, queries):
    labels, asked = [path.parent.name for path in paths], sorted(queries.iterdir())
    classifier = Classifier(bundle, views=1, steps=1, threshold="off")
    unfitted = classifier.transform(asked)
    assert (unfitted.dtype, len(unfitted)) == (np.float32, 7)
    pipeline = make_pipeline(classifier, NearestCentroid()).fit(paths, labels)
    assert pipeline.predict(asked).tolist() == classifier.predict(asked).tolist()
    assert np.array_equal(classifier.transform(asked), unfitted)
    assert classifier.transform([]).shape == (0, unfitted.shape[1])


def test_bytes_and_open_files_are_images(fitted, queries):
    path = queries / "6.png"
    data, written = path.read_bytes(), io.BytesIO()
    Image.open(path).save(written, "PNG")  # It is left at its end.
    with path.open("rb") as file:
        rows = fitted.transform([path, data, bytearray(data), memoryview(data), written, file])
        assert not file.closed
    assert rows == pytest.approx(np.tile(rows[0], (6, 1)), abs=1e-5)


def test_mistakes_with_bytes_and_files_are_named(fitted, queries):
    path = queries / "6.png"
    with path.open() as text, path.open("rb") as binary:
        for given, phrase in [
            (path.read_bytes(), "Put it in a list"),
            (binary, "Put it in a list"),
            ([text], "mode 'rb'"),
            ([b"6.png"], "<bytes>"),
        ]:
            with pytest.raises(InputError, match=phrase):
                fitted.classify(given)
    with pytest.raises(InputError, match="closed file"):
        fitted.classify([binary])


def test_the_pocket_model_says_once_that_it_knows_only_garments(cpu_bundle, queries, heard):
    with onesdaug.load_bundle(cpu_bundle.folder) as pocket:
        Classifier(pocket, views=0).transform([queries / "0.png"])
    assert ["Fashion-MNIST" in warning for warning in heard.warnings] == [True]
