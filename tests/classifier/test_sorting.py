"""`classify --sort-into`."""

import shutil
from pathlib import Path

from onesdaug.classifier.sorting import Sorter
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
    sorter = Sorter(tmp_path / "out", names)
    for name in names:
        sorter.copy(queries / "0.png", name)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {file.parent.parent for file in files} == {tmp_path / "out"}
    assert len({file.parent.name.lower() for file in files}) == len(names)
