"""The edge recipe through every command, the server and Python."""

import json
import pickle
import shutil

import numpy as np
import pytest

from onesdaug import Classifier, InputError, load_bundle
from onesdaug.bundle import Bundle
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.lists.descriptions import read_descriptions
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from tests.support.commands import assert_same_scores, run, run_without_torch_or_network
from tests.support.datasets import GARMENTS, write_garments, write_samples
from tests.support.servers import serving


@pytest.fixture
def onesdaug(edge_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_garments(tmp_path / "photos", 4)
    write_samples(tmp_path / "others")
    return lambda line, *more: run(*line.split(), *more, "--bundle", edge_bundle.folder)


def files(folder):
    paths = sorted(folder.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


def scores(predictions):
    return np.array([list(one["scores"].values()) for one in predictions])


def upload(paths):
    return [("images", (path.name, path.read_bytes())) for path in paths]


def test_infer_classify_eval_and_the_server_agree(onesdaug, edge_bundle, queries, tmp_path):
    episode = {"support": {n: f"photos/{n}" for n in reversed(GARMENTS)}, "query": str(queries)}
    (tmp_path / "episode.json").write_text(json.dumps(episode))
    inferred = onesdaug("infer episode.json --json").json()
    enroll = ("enroll", "photos", "--out", "c.zip", "--bundle", edge_bundle.folder)
    assert "The auto head" in run_without_torch_or_network(*enroll).succeeded().out
    classified = onesdaug("classify c.zip --json", queries).json()
    assert_same_scores(classified["predictions"], inferred["predictions"])
    assert classified["fit"]["choice"]["head"] == inferred["fit"]["choice"]["head"]

    with serving("new.zip", "--bundle", edge_bundle.folder) as (_, client):
        for name in GARMENTS:
            photos = upload(sorted((tmp_path / "photos" / name).iterdir()))
            client.post(f"/classes/{name}", files=photos).raise_for_status()
        asked = upload(sorted(queries.iterdir()))
        served, top = (client.post(f"/classify{q}", files=asked).json() for q in ("", "?top=2"))
    assert_same_scores(served["predictions"], classified["predictions"])
    for short, whole in zip(top["predictions"], served["predictions"], strict=True):
        assert list(short["scores"].values()) == sorted(whole["scores"].values())[:-3:-1]
    by_server, by_command = (Enrolment.load(tmp_path / name) for name in ("new.zip", "c.zip"))
    assert np.array_equal(by_server.arrays["names"], by_command.arrays["names"])
    assert by_server.header.fit.scale == pytest.approx(by_command.header.fit.scale)


def test_python_and_enroll_agree_on_all_that_can_be_added(onesdaug, edge_bundle, queries, tmp_path):
    more = "--unlabelled others --validation others --threshold auto --accept 0.6"
    onesdaug(f"enroll photos --out c.zip {more} --describe", "coat=a warm jacket").succeeded()
    expected = onesdaug("classify c.zip --json", queries).json()["predictions"]
    asked, others = sorted(queries.iterdir()), files(tmp_path / "others")
    with load_bundle(edge_bundle.folder) as bundle:
        fitted = Classifier(bundle, threshold="auto", accept=0.6).fit(
            *files(tmp_path / "photos"),
            descriptions={"coat": "a warm jacket"},
            unlabelled=others[0],
            validation=others,
        )
        fitted.save("saved.zip")
        loaded = [Classifier.load(name, bundle) for name in ("saved.zip", "c.zip")]
        for one in (fitted, *loaded, pickle.loads(pickle.dumps(fitted))):
            assert one.predict_proba(asked) == pytest.approx(scores(expected), abs=1e-3)
            assert list(one.predict(asked)) == [answer["label"] for answer in expected]
        assert "unknown" in fitted.predict(others[0])
        assert "unknown" not in fitted.set_params(threshold="off").predict(others[0])
        with pytest.raises(InputError, match="distance from 0 to 2"):
            fitted.set_params(threshold="automatic").predict(asked)


def test_classifying_never_loads_the_text_tower(onesdaug, edge_bundle, copy_of, queries):
    onesdaug("enroll photos --out c.zip --describe sandal").succeeded()
    bundle = copy_of(edge_bundle)
    for file in bundle.manifest.graphs["text"].files:
        (bundle.folder / file.path).write_bytes(bytes(file.size))
    found = run("classify", "c.zip", queries, "--bundle", bundle.folder, "--json").json()
    assert list(found["predictions"][0]["scores"]) == sorted([*GARMENTS, "sandal"])
    onesdaug("classify c.zip --no-names", queries).failed(2, "'sandal' has only a name")
    onesdaug("enroll --out c.zip --accept 0.9").failed(2, "'sandal' has only a name")
    assert "sandal" not in onesdaug("enroll --out c.zip --remove sandal --json").json()["classes"]


def test_the_stored_fit_follows_changes_and_equals_a_fresh_one(onesdaug, queries, tmp_path):
    options = "--accept 0.8 --unlabelled others --json"
    before = onesdaug(f"enroll photos --out c.zip {options}").json()
    after = run("enroll", "--out", "c.zip", "--remove", "coat", "--json").json()  # With no bundle.
    assert before["fit"]["images"] > after["fit"]["images"] > 0
    shutil.rmtree(tmp_path / "photos" / "coat")
    fresh = onesdaug(f"enroll photos --out fresh.zip {options}").json()
    assert after["fit"]["novelty_limit"] == pytest.approx(fresh["fit"]["novelty_limit"], abs=1e-4)
    changed, whole = (onesdaug(f"classify {n}.zip --json", queries).json() for n in ("c", "fresh"))
    assert_same_scores(changed["predictions"], whole["predictions"])
    other = onesdaug("classify c.zip --head lda --json", queries).json()["fit"]["choice"]
    assert (other["head"], other["chosen_by"]) == ("lda", "settings")
    bare = onesdaug("enroll --out c.zip --forget unlabelled --forget threshold --json").json()
    assert (bare["fit"]["unlabelled"], bare["fit"]["accept"], bare["threshold"]) == (
        0,
        None,
        "auto",
    )


def test_a_given_threshold_is_stored_and_can_be_overridden(onesdaug, queries):
    onesdaug("enroll photos --out c.zip --threshold 0").succeeded()
    for option, unknown in (("", True), ("--threshold 2", False), ("--threshold off", False)):
        found = onesdaug(f"classify c.zip {option} --json", queries).json()["predictions"]
        assert {one["unknown"] for one in found} == {unknown}


def test_each_prediction_names_its_nearest_example_and_top_shortens_every_format(onesdaug):
    onesdaug("enroll photos --out c.zip --head ridge --ridge-penalty 1e-6").succeeded()
    line = "classify c.zip photos/dress/02.png"
    (found,) = onesdaug(f"{line} --top 1 --json").json()["predictions"]
    expected = {"label": "dress", "name": "02.png", "distance": pytest.approx(0, abs=1e-5)}
    assert (found["nearest"], list(found["scores"])) == (expected, [found["label"]])
    header, row = onesdaug(f"{line} --top 2 --format csv").succeeded().out.splitlines()
    plain = onesdaug(f"{line} --format csv").succeeded().out.splitlines()[0]
    assert header == f"{plain},label_1,score_1,label_2,score_2"
    cells = dict(zip(header.split(","), row.split(","), strict=True))
    assert (cells["nearest"], cells["label_1"]) == ("dress/02.png", found["label"])
    assert cells["confidence"] == cells["score_1"] == cells[f"score:{found['label']}"]
    table = onesdaug(f"{line} --top 3").succeeded().out.splitlines()
    assert (len(table), table[1].split()[3]) == (4, "dress/02.png")


def test_eval_scores_an_episode_as_its_enrolment_would(onesdaug, edge_bundle, tmp_path):
    found = onesdaug("eval photos --queries 3 --episodes 2 --unlabelled others --json").json()
    lit = onesdaug("eval photos --queries 3 --episodes 2 --views-from light --json").json()
    data, pool = load_dataset(tmp_path / "photos"), files(tmp_path / "others")[0]
    drawn, expected = draw_episodes(data, EpisodeShape(5, 1, 3), [0]), np.zeros(3)
    paths, labels = np.array(data.paths), np.array(GARMENTS)[data.labels]
    with load_bundle(edge_bundle.folder) as bundle:
        for episode in (next(drawn), next(drawn)):
            shots, asked = episode[:, 0, 0], episode[:, 1:, 0].ravel()
            for row, given in enumerate((None, pool, None)):
                one = Classifier(bundle, light_views=row == 2)
                one.fit(paths[shots], labels[shots], unlabelled=given)
                expected[row] += 50 * one.score(paths[asked], labels[asked])
    assert [row["accuracy"] for row in found["rows"]] == pytest.approx(expected[:2])
    assert [row["accuracy"] for row in lit["rows"]] == pytest.approx(expected[::2])
    assert (found["unlabelled"], sum(found["chosen"].values())) == (20, 2)
    told = onesdaug("eval photos --queries 3 --episodes 2 --unlabelled photos").succeeded()
    assert "inflates the gain" in told.err


@pytest.mark.parametrize("head", ["auto", "ridge", "lda"])
def test_the_new_heads_take_generated_views_and_the_gate(head, cpu_bundle, enrolled, queries):
    line = ("classify", enrolled, queries, "--bundle", cpu_bundle.folder, "--json", "--head", head)
    found = run(*line, "--gate", 0.3).json()
    assert found["fit"]["images"] == 10  # The examples, and not their thirty vectors.
    assert [bool(one["views"]) for one in found["predictions"]] == [
        one["margin"] < 0.3 for one in found["predictions"]
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--threshold high", "`off`, or a distance"),
        ("--threshold 3", "from 0 to 2"),
        ("--threshold nan", "threshold"),
        ("--accept 0.9 --threshold off", "Leave out --threshold"),
        ("--threshold auto --accept 95", "such as 0.95"),
        ("--validation photos", "No validation image can be used"),
        ("--no-names --describe hat", "needs class names to be on"),
        ("--describe =hat", "1 to 255 characters"),
        ("--forget names", "--forget takes"),
        ("--unlabelled absent", "absent"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(onesdaug, tmp_path, options, cause):
    onesdaug(f"enroll photos --out c.zip {options}").failed(2, cause)
    assert not (tmp_path / "c.zip").exists()


def test_a_bundle_without_a_text_tower_cannot_add_a_class_to_named_ones(onesdaug, monkeypatch):
    onesdaug("enroll photos --out c.zip --exclude coat").succeeded()
    monkeypatch.setattr(Bundle, "reads_names", False)
    onesdaug("enroll photos --out c.zip").failed(2, "no text tower to read the name 'coat'")
    onesdaug("enroll photos --out c.zip --no-names").succeeded()


@pytest.mark.parametrize(
    "text",
    [
        'class,description\nhat,"red, round"\nbag\n',
        "\ufeffOur shop\r\nDescription;Price;Label\r\n red, round ;3;hat\r\n\r\n;;bag\r\n",
    ],
)
def test_descriptions_are_read_as_people_save_them(tmp_path, text):
    (tmp_path / "d.csv").write_bytes(text.encode())
    assert read_descriptions(tmp_path / "d.csv") == {"hat": "red, round", "bag": ""}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hat,red", "no such header"),
        ("class,description\nhat,red, round", "line 2: there are more cells"),
        ("class,description\nhat,red\nhat,blue", "line 3: 'hat' has two"),
        ("```\nclass,description\nhat,red\n```", "line 4: '```' has no words"),
        ("class,description\n", "describes no class"),
    ],
)
def test_ambiguous_descriptions_are_refused(tmp_path, text, cause):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_descriptions(tmp_path / "d.csv")
