import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.validation import check_is_fitted

import onesdaug
from onesdaug import Augmenter, Classifier, InputError, OnesdaugError
from onesdaug.bundle.settings import Settings
from onesdaug.cli import groups
from tests.support.commands import assert_same_scores, run
from tests.support.datasets import GARMENTS
from tests.support.pictures import garment, view

QUICK = {"noise": 0.25, "seed": 3}


@pytest.fixture(scope="module")
def bundle(cpu_bundle):
    with onesdaug.load_bundle(cpu_bundle.folder) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def examples(support):
    paths = sorted(support.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


@pytest.fixture(scope="module")
def fitted(bundle, examples):
    return Classifier(bundle, **QUICK).fit(*examples)


def table(predictions):
    return np.array([[one["scores"][name] for name in GARMENTS] for one in predictions])


@pytest.mark.parametrize(
    "form",
    [str, Image.open, lambda p: np.asarray(Image.open(p)), lambda p: np.array(Image.open(p)) / 255],
)
def test_paths_images_and_arrays_give_the_scores_of_infer(fitted, queries, inferred, form):
    images = [form(path) for path in sorted(queries.iterdir())]
    assert fitted.classes_.tolist() == GARMENTS
    assert fitted.predict_proba(images) == pytest.approx(table(inferred), abs=1e-3)
    assert [one.best_label for one in fitted.classify(images)] == [one["label"] for one in inferred]


def test_its_files_are_those_of_enroll(
    fitted, bundle, cpu_bundle, enrolled, queries, inferred, tmp_path
):
    fitted.save(tmp_path / "saved.zip")
    given = (queries, "--bundle", cpu_bundle.folder, "--json")
    assert_same_scores(
        run("classify", tmp_path / "saved.zip", *given).json()["predictions"], inferred
    )
    loaded = Classifier.load(enrolled, bundle)
    assert (loaded.noise, loaded.views) == (0.25, 2)
    assert loaded.predict_proba(sorted(queries.iterdir())) == pytest.approx(
        table(inferred), abs=1e-3
    )


def test_classes_can_be_added_and_removed(bundle, examples, queries, inferred):
    (paths, labels), images = examples, sorted(queries.iterdir())
    classifier = Classifier(bundle, **QUICK).partial_fit(paths[:1], labels[:1])
    assert classifier.predict(paths[:1]).tolist() == labels[:1]
    with pytest.raises(InputError, match="needs examples"):
        classifier.remove(labels[0]).predict(images)
    classifier.partial_fit(paths[:1], labels[:1])
    classifier.partial_fit([garment(), *paths[1:]], ["stray", *labels[1:]]).remove("stray")
    assert classifier.predict_proba(images) == pytest.approx(table(inferred), abs=1e-3)


def test_integer_labels_keep_their_type_and_order(bundle, tmp_path):
    images = np.stack([garment(name).convert("L") for name in ("coat", "sneaker", "dress")])
    Classifier(bundle, views=0).fit(images, np.array([10, 9, 200])).save(tmp_path / "saved")
    loaded = Classifier.load(tmp_path / "saved", bundle, threshold=0.01)
    assert loaded.classes_.tolist() == [9, 10, 200]
    assert loaded.predict_proba(images).argmax(1).tolist() == [1, 0, 2]
    assert loaded.predict([*images, images[0].T]).tolist() == [10, 9, 200, -1]
    assert loaded.distance(images) == pytest.approx([0, 0, 0], abs=1e-6)
    assert loaded.score(images, [10, 9, 9]) == pytest.approx(2 / 3)


def test_scikit_learn_can_clone_search_and_pickle_it(bundle, fitted, examples):
    fresh = clone(fitted)
    assert is_classifier(fresh)
    assert fresh.get_params() == fitted.get_params()
    check_is_fitted(fitted)
    with pytest.raises(NotFittedError):
        check_is_fitted(fresh)
    grid = {"metric": ["euclidean", "cosine"], "views": np.array([0])}
    search = GridSearchCV(fresh, grid, cv=2, error_score="raise").fit(*examples)
    assert search.best_score_ > 0.3
    copy = pickle.loads(pickle.dumps(search.best_estimator_))
    assert copy.bundle is not bundle
    assert np.array_equal(copy.predict_proba(examples[0]), search.predict_proba(examples[0]))


def test_a_pickle_names_only_public_classes(fitted, queries):
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.update([name] * module.startswith("onesdaug"))
            return super().find_class(module, name)

    copy, images = Recording(io.BytesIO(pickle.dumps(fitted))).load(), sorted(queries.iterdir())
    assert named == {"Classifier", "load_bundle"}
    assert np.array_equal(copy.predict_proba(images), fitted.predict_proba(images))
    with pytest.raises(InputError, match="Upgrade onesdaug"):
        copy.__setstate__(fitted.__getstate__() | {"_version": 99})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b, f: onesdaug.load_bundle(f / "nowhere"), "name another folder"),
        (lambda b, f: onesdaug.load_bundle(f, batch_size=0), "batch_size must"),
        (lambda b, f: onesdaug.load_bundle(f, compile=True), "backend='torch'"),
        (lambda b, f: Augmenter(b, views=0).augment(garment()), "views=1"),
        (lambda b, f: Augmenter(b, reuse_interval=2).wrap(len), "reuse_interval=1"),
        (lambda b, f: Classifier(b, head="adapted").fit([garment()] * 2, [0, 1]), "head='proto"),
    ],
)
def test_an_error_names_the_argument_and_no_flag(bundle, cpu_bundle, call, words):
    with pytest.raises(InputError, match=words) as raised:
        call(bundle, cpu_bundle.folder)
    assert " --" not in str(raised.value)


def test_every_setting_is_a_parameter_and_a_flag(bundle):
    others = {"bundle", "threshold", "accept", "bit_depth", "region", "regions"}
    assert Classifier(bundle).get_params().keys() == {*Settings.model_fields, *others}
    assert groups.SETTINGS.keys() == Settings.model_fields.keys()


def test_threads_with_different_settings_get_their_own_results(bundle, fitted, queries):
    augmenter, paths = Augmenter(bundle, noise=0.4, views=1), sorted(queries.iterdir())
    calls = [lambda p: fitted.predict_proba([p]), lambda p: np.asarray(augmenter.augment(p)[0])]
    jobs = [(call, path) for path in paths for call in calls]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda job: job[0](job[1]), jobs))
    for (call, path), result in zip(jobs, found, strict=True):
        assert np.array_equal(result, call(path))


def test_the_augmenter_works_around_any_model(bundle, cpu_bundle):
    def brightness(images):
        return torch.tensor([[np.mean(image), image.width] for image in images]).requires_grad_()

    augmenter, images = (
        Augmenter(bundle, original_weight=0.2, **QUICK),
        [garment(), garment("dress")],
    )
    views = [augmenter.augment(image) for image in images]
    assert np.abs(np.asarray(views[0][0], int) - view(cpu_bundle, images[0], **QUICK)).max() <= 1
    expected = [
        [0.2 * np.mean(image) + 0.8 * np.mean(own), 0.2 * 28 + 0.8 * 32]
        for image, own in zip(images, views, strict=True)
    ]
    assert augmenter.wrap(brightness)(images) == pytest.approx(np.array(expected), abs=0.01)
    with pytest.raises(InputError, match="a row for each"):
        augmenter.wrap(lambda images: [[1.0]])(images)
    with pytest.raises(OnesdaugError, match="NaN"):
        augmenter.wrap(lambda images: np.full(len(images), np.nan))(images)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.predict("a.png"), "Put it in a list"),
        (lambda c: c.predict(np.zeros((28, 28, 3), np.uint8)), "Put it in a list"),
        (lambda c: c.predict([np.zeros((3, 28, 28), np.uint8)]), r"shape is \(3, 28, 28\)"),
        (lambda c: c.predict([np.full((28, 28), 200.0)]), "floats from 0 to 1"),
        (lambda c: c.predict([None]), "NoneType"),
        (lambda c: c.predict(["nowhere.png"]), "nowhere.png"),
        (lambda c: c.partial_fit([garment()], [1]), "all strings or all integers"),
        (lambda c: c.partial_fit([garment()], ["a", "b"]), "1 images and 2 labels"),
        (lambda c: clone(c).predict([garment()]), "Call fit"),
        (lambda c: clone(c).set_params(noise=2).fit([garment()] * 2, [0, 1]), "noise"),
        (lambda c: clone(c).set_params(nois=1), "no parameter 'nois'"),
        (lambda c: Classifier("folder").fit([garment()] * 2, [0, 1]), "load_bundle"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(fitted, call, message):
    with pytest.raises(InputError, match=message):
        call(fitted)
    assert fitted.classes_.tolist() == GARMENTS


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(3, 28, 28), (4, 28, 28), (28, 28, 3), (28, 28, 1), (28, 28)])
def test_one_channels_first_array_or_one_tensor_must_be_put_in_a_list(bundle, fitted, kind, shape):
    image = kind(np.zeros(shape, np.uint8))
    for call in (fitted.predict, Augmenter(bundle).wrap(len), lambda x: fitted.score(x, ["coat"])):
        with pytest.raises(InputError, match="Put it in a list"):
            call(image)


def test_a_stack_of_images_with_one_reading_is_taken(bundle, enrolled):
    classifier = Classifier.load(enrolled, bundle, views=0)
    for shape in [(1, 28, 28), (2, 28, 28), (5, 28, 28), (3, 28, 28, 3)]:
        assert len(classifier.predict(torch.zeros(shape))) == shape[0]
    greys = np.zeros((3, 28, 28), np.uint8)
    assert (
        classifier.score(greys, [one.best_label for one in classifier.classify(list(greys))]) == 1
    )


def test_a_closed_bundle_says_so(cpu_bundle, enrolled):
    with onesdaug.load_bundle(cpu_bundle.folder) as bundle:
        classifier = Classifier.load(enrolled, bundle)
    with pytest.raises(OnesdaugError, match="closed"):
        classifier.predict([garment()])
