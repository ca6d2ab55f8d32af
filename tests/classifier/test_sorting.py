"""`classify --sort-into`."""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path
from random import Random

import pytest

from onesdaug.classifier import sorting
from onesdaug.classifier.sorting import sorting_into
from onesdaug.errors import InputError
from tests.support.commands import run


def test_images_are_copied_by_answer_and_nothing_is_replaced(
    cpu_bundle, enrolled, queries, tmp_path
):
    heap = Path(shutil.copytree(queries, tmp_path / "heap"))
    out = heap / "sorted"
    given = ("classify", enrolled, heap, "--bundle", cpu_bundle.folder, "--views", 0, "--json")
    answers = run(*given).json()["predictions"]
    (taken := out / answers[0]["label"] / "0.png").parent.mkdir(parents=True)
    taken.write_text("mine")
    for _ in range(2):
        assert run(*given, "--sort-into", out).json()["predictions"] == answers
    assert taken.read_text() == "mine"
    assert len(list(out.glob("*/*"))) == 8
    for number, one in enumerate(answers):
        copy = out / one["label"] / (f"{number}.png" if number else "0-2.png")
        assert copy.read_bytes() == Path(one["image"]).read_bytes()


def test_no_name_leads_outside_or_shares_a_folder(queries, tmp_path):
    names = [
        "..",
        "../up",
        "/etc",
        "a/b",
        "a\\b",
        "C:x",
        "NUL",
        "Cat",
        "cat",
        "é" * 255,
        ".",
        "a\0",
    ]
    with sorting_into(tmp_path / "out", names) as sorter:
        for name in names:
            sorter.place(queries / "0.png", name)
    files = list(tmp_path.rglob("*.png"))
    assert {file.parent.parent for file in files} == {tmp_path / "out"}
    assert len({file.parent.name.lower() for file in files}) == len(names)


def sort(out, answers):
    with sorting_into(out, ["cat", "dog", "hen"]) as sorter:
        for photo, label in answers.items():
            sorter.place(photo, label)


def photos(folder, names):
    """A file of other bytes for each name, each in a folder of its own."""
    paths = [folder / str(number) / name for number, name in enumerate(names)]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text(f"photo {path.parent.name}")
    return paths


def contents(out):
    """All that the folder holds, less the record and its lock."""
    own = {out / ".onesdaug-sorted.jsonl", out / ".onesdaug-sorted.lock"}
    paths = set(out.rglob("*")) - own
    return {p.relative_to(out).as_posix(): p.is_file() and p.read_text() for p in paths}


def test_a_corrected_photo_moves_to_its_new_folder(cpu_bundle, support, tmp_path):
    given, out = ("--bundle", cpu_bundle.folder, "--views", 0), tmp_path / "sorted"
    photo, enroll = support / "coat/00.png", ("--out", tmp_path / "c.zip", *given)
    run("enroll", support / "dress", "--label", "dress", *enroll).succeeded()
    for label in ("hat", "coat"):
        run("enroll", photo, "--label", label, *enroll).succeeded()
        outcome = run("classify", tmp_path / "c.zip", photo, *given, "--sort-into", out).succeeded()
        assert sorted(out.rglob("[!.]*")) == [out / label, out / label / "00.png"]
    assert "moved 1 whose answers have changed" in outcome.err


def test_only_our_own_unchanged_copies_are_moved(tmp_path):
    out, given = tmp_path / "out", photos(tmp_path, ["a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg"])
    (out / "cat").mkdir(parents=True)
    shutil.copy(given[0], out / "cat")  # The user's own, though it has the photo's bytes.
    sort(out, dict.fromkeys(given, "cat"))
    (out / "cat/b.jpg").write_text("retouched")
    (out / "dog").mkdir()
    (out / "dog/c.jpg").write_text("mine")
    given[3] = given[3].rename(given[3].with_name("renamed.jpg"))
    sort(out, dict.fromkeys(given[:4], "dog"))
    assert contents(out) == {
        "cat": False,
        "cat/a.jpg": "photo 0",
        "cat/b.jpg": "retouched",
        "cat/e.jpg": "photo 4",
        "dog": False,
        "dog/a.jpg": "photo 0",
        "dog/b.jpg": "photo 1",
        "dog/c.jpg": "mine",
        "dog/c-2.jpg": "photo 2",
        "dog/d.jpg": "photo 3",
        "dog/renamed.jpg": "photo 3",
    }


def test_a_record_of_version_1_is_followed_and_never_leads_outside(tmp_path):
    (photo,) = photos(tmp_path, ["a.jpg"])
    digest, record = "15e6b20f4db49b7746ecfff06bb6e9f2", tmp_path / "out/.onesdaug-sorted.jsonl"
    (tmp_path / "out/cat").mkdir(parents=True)
    for copy in ("a.jpg", "out/cat/a-2.jpg"):
        shutil.copy(photo, tmp_path / copy)
    places = [("..", "a.jpg"), ("cat", "../../a.jpg"), ("cat", "a-2.jpg")]
    lines = [{"version": 1}, *([*place, "a.jpg", digest] for place in places)]
    record.write_text("\n".join(map(json.dumps, lines)) + '\n["cut sho')
    sort(tmp_path / "out", {photo: "dog"})
    assert contents(tmp_path / "out") == {"dog": False, "dog/a.jpg": "photo 0"}
    assert (tmp_path / "a.jpg").exists()
    record.write_text('{"version": 2}')
    with pytest.raises(InputError, match="version 2"):
        sort(tmp_path / "out", {photo: "dog"})


def test_photos_of_one_name_are_each_read_once_or_twice(tmp_path, monkeypatch):
    reads, digest = [], sorting._digest
    monkeypatch.setattr(sorting, "_digest", lambda path: reads.append(path) or digest(path))
    given = photos(tmp_path, ["X.jpg"] * 60)
    for label, expected in (("cat", 60), ("cat", 120), ("dog", 120)):
        reads.clear()
        sort(tmp_path / "out", dict.fromkeys(given, label))
        assert len(reads) == expected
    assert len(contents(tmp_path / "out")) == 61


def sort_until_killed(out, answers, line, how):
    """Sort in a child, which is killed as it reaches this line of the sorter's and its writes'."""
    if not (child := os.fork()):
        lines = count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("sorting.py", "files.py", "shutil.py")):
                return None
            if next(lines) == line:
                os.kill(os.getpid(), how)
            return trace

        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.settrace(trace)
            sort(out, answers)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -how)
    return bool(status)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_run_that_is_killed_at_any_moment_ends_with_the_right_folders(tmp_path):
    random, kills = Random(0), 0
    given = photos(tmp_path, ["X.jpg"] * 4 + ["X-2.jpg", "Y.jpg"])

    def drawn():
        return {photo: random.choice(["cat", "dog", "hen", "unknown"]) for photo in given}

    def killed(out, answers):
        how = random.choice([signal.SIGKILL, signal.SIGTERM])
        return sort_until_killed(out, answers, random.randrange(900), how)

    for trial in range(10):
        out, whole, answers = tmp_path / f"out{trial}", tmp_path / f"whole{trial}", drawn()
        kills += killed(out, answers)
        sort(out, answers)
        sort(whole, answers)
        assert contents(out) == contents(whole)

        for _ in range(3):
            kills += killed(out, drawn())
        sort(out, answers := drawn())
        found = sorted((path.split("/")[0], text or "") for path, text in contents(out).items())
        folders = [(label, "") for label in set(answers.values())]
        assert found == sorted(folders + [(to, one.read_text()) for one, to in answers.items()])
    assert kills >= 25
