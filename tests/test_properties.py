"""Whatever a file holds, its reader gives a result or one of our own errors."""

import csv
import io
import json
import shutil
from collections import Counter
from random import Random

import jsonschema
import pytest

from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import BUILT_IN, load_recipe
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.errors import InputError
from onesdaug.files import DATA
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.episodes import load_episode
from onesdaug.inputs.lists.labelled import as_csv
from onesdaug.text import storable
from tests.support.mutations import garbled, mutated
from tests.support.pictures import garment

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
FILES = {"new/b 1.png": "1", "new/t;é.png": "20", "rb/猫,.png": "20"}
QUERY = ["new", {"image": "new/b 1.png", "label": 1}, ["rb/", None]]
EPISODES = [
    {"version": 1, "support": {"1": "new/b 1.png", "20": ["new/t;é.png", "rb"]}, "query": QUERY},
    {"support": [["new", 1], {"image": "rb", "label": "20"}], "query": QUERY},
]


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        garment(size=(2, 2)).save(tmp_path / name)
    return tmp_path


def attempt(read, path, data):
    path.write_bytes(data)
    try:
        return read(path)
    except InputError:
        return None
    except Exception as error:
        raise AssertionError(f"for {data[:2000]!r}") from error


def survives(read, path, samples, count):
    """Both outcomes must occur, or the damage is too light or too heavy to show anything."""
    random, refused = Random(0), Counter()
    for _ in range(count):
        sample = random.choice(samples)
        if isinstance(sample, bytes):
            data = garbled(sample, random)
        else:
            data = json.dumps(mutated(sample, random)).encode()
        refused[attempt(read, path, data) is None] += 1
    assert min(refused[True], refused[False]) >= 5


def test_any_episode(folder):
    texts = [json.dumps(one).encode(code) for one in EPISODES for code in ("utf-8", "utf-16")]
    survives(load_episode, folder / "episode.json", EPISODES * 2 + texts, 2000)


def test_any_csv(folder):
    rows = "".join(f'"{name}",{label}\n' for name, label in FILES.items())
    texts = [rows, f"filename,label\n{rows}", f"Title\n\nLabel;Image\n1;{next(iter(FILES))}"]
    samples = [text.encode(code) for text in texts for code in ("utf-8", "utf-16")]
    survives(load_dataset, folder / "set.csv", samples, 2000)


def test_any_manifest(cpu_bundle, tmp_path):
    def read(path):
        bundle = Bundle.open(path.parent)
        return bundle.settings(), bundle.width, bundle.max_batch, bundle.encoder_key

    text = (cpu_bundle.folder / "manifest.json").read_bytes()
    unsigned = json.loads(text)
    del unsigned["checksum"]
    survives(read, tmp_path / "manifest.json", [text, json.loads(text), unsigned], 1000)


def test_any_recipe(tmp_path):
    samples = [path.read_bytes() for path in sorted(BUILT_IN.glob("*.toml"))]
    survives(load_recipe, tmp_path / "mine.toml", samples, 500)


def test_a_damaged_enrolment_is_refused_or_is_the_same(enrolled, tmp_path):
    data, whole, random = enrolled.read_bytes(), Enrolment.load(enrolled), Random(0)
    for place in [*range(120), *range(len(data) - 160, len(data)), *range(0, len(data), 97)]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << random.randrange(8)
        if found := attempt(Enrolment.load, tmp_path / "classes.zip", damaged):
            assert found.header == whole.header
            assert (found.features == whole.features).all()


def test_the_json_schema_agrees_with_the_reader(folder):
    schema = json.loads((DATA / "episode.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid, random = jsonschema.Draft202012Validator(schema).is_valid, Random(0)
    assert all(map(is_valid, EPISODES))
    about_files = (
        "does not exist|no images|not a class|two classes|at least 1 image|unicode|two ways|blank"
    )
    for _ in range(1000):
        episode = mutated(random.choice(EPISODES), random)
        (folder / "episode.json").write_text(json.dumps(episode))
        try:
            load_episode(folder / "episode.json")
        except InputError as error:
            if is_valid(episode):
                assert any(phrase in str(error) for phrase in about_files.split("|")), episode  # noqa: PT017
        else:
            assert is_valid(episode), episode


def test_an_episode_saved_in_any_way_is_the_clean_one(folder):
    random, expected = Random(0), [(folder / name, label) for name, label in FILES.items()]
    for _ in range(200):
        label, slash = random.choice([str, int, float]), random.choice(["/", "\\\\"])
        pairs = [[name, label(text)] for name, text in FILES.items()]
        forms = [
            pairs,
            [{"image": name, "label": one} for name, one in pairs],
            {text: [n for n in FILES if FILES[n] == text] for text in FILES.values()},
        ]
        text = json.dumps(
            {"support": random.choice(forms), "query": pairs},
            indent=random.choice([None, 2, "\t"]),
            ensure_ascii=random.random() < 0.5,
        )
        text = text.replace("/", slash).replace("\n", random.choice(["\n", "\r\n"]))
        (folder / "episode.json").write_bytes(text.encode(random.choice(ENCODINGS)))
        episode = load_episode(folder / "episode.json")
        for examples in (episode.support, episode.queries):
            assert [(one.path, one.label) for one in examples] == expected, text


def test_a_csv_saved_in_any_way_is_the_clean_one(folder):
    random = Random(0)
    expected = {"1": [folder / "new/b 1.png"], "20": [folder / name for name in list(FILES)[1:]]}
    for _ in range(400):
        case, slash = random.choice([str.lower, str.upper, str.title]), random.choice("/\\")
        rows = [[name.replace("/", slash), label] for name, label in FILES.items()]
        random.shuffle(rows)
        if random.random() < 0.8:
            rows = [[case("filename"), case("label")], *rows]
            rows = [row[::-1] for row in rows] if random.random() < 0.3 else rows
            rows = random.choice([[], [["My photos"]], [["Photos, 2026", ""], []]]) + rows
        rows.insert(random.randint(0, len(rows)), random.choice([[], ["", ""]]))
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=random.choice(",;\t"),
            lineterminator=random.choice(["\n", "\r\n"]),
            quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows(rows)
        (folder / "set.csv").write_bytes(text.getvalue().encode(random.choice(ENCODINGS)))
        assert load_dataset(folder / "set.csv").classes == expected, text.getvalue()


def test_any_list_that_we_write_reads_back_as_the_same_examples(tmp_path):
    random = Random(0)
    words = (
        "cat Cat dog a A Unlabelled no_label NaN unknown label filename 0 1 1.0 x.jpg é 猫".split()
    )
    words += [*"-+=@'\",;|/\\[]{}()#%?\x1b\u202b", "['cat']", "[]", " cat dog", "cat|dog", "%20"]

    def text():
        parts = random.choices(words, k=random.choice([1, 1, 2, 3]))
        return random.choice(["", " "]).join(parts)

    for trial in range(200):
        (folder := tmp_path / str(trial)).mkdir()
        labels, expected = [" ".join(text().split()) for _ in range(4)], {}
        for number in range(random.randint(1, 6)):
            odd = random.choice(["", "", "\n", "\udcff", " "]) + text().replace("/", "")
            (path := folder / f"{odd}{number}.jpg").touch()
            expected[path] = random.choice(labels)
        written = as_csv((storable(str(path)), label) for path, label in expected.items())
        (folder / "labels.csv").write_bytes(written.encode())
        found = load_dataset(folder / "labels.csv").sources
        assert {one.image: one.label for one in found} == expected, written
        cells = [cell for row in csv.reader(io.StringIO(written)) for cell in row]
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_a_recipe_saved_in_any_way_is_the_clean_one(folder):
    shutil.move(folder / "new", folder / "rb")
    text = '[encoder]\r\nmodel = "rb/new"\r\n[defaults]\r\nviews = 3\r\n'
    for encoding in ENCODINGS:
        (folder / "mine.toml").write_bytes(text.encode(encoding))
        recipe = load_recipe(folder / "mine.toml")
        assert (recipe.encoder.model, recipe.defaults.views) == (str(folder / "rb" / "new"), 3)
