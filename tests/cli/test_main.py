"""Parsing the command line, and starting and ending cleanly."""

import os
import subprocess
import sys

import pytest
import typer

from onesdaug.cli.main import app
from tests.support.commands import allow_ctrl_c, command


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ("tune --budget-ms 9 --bundle B photos", "bundles", ["B"]),
        ("tune --bundle A B photos --budget-ms 9", "bundles", ["A", "B"]),
        ("tune photos --budget-ms 9 --bundle A B", "bundles", ["A", "B"]),
        ("tune --bundle A B --no-save photos --budget-ms=9", "bundles", ["A", "B"]),
        ("eval --adapt finetune photos", "adapt", ["finetune"]),
        ("eval --views 0 1 photos --adapt finetune features", "adapt", ["finetune", "features"]),
        ("eval --exclude B photos --views 0 1", "exclude", ["B"]),
    ],
)
def test_a_dataset_may_follow_a_list_of_values(tmp_path, monkeypatch, line, name, values):
    monkeypatch.chdir(tmp_path)
    for folder in ("A", "B", "photos"):
        os.mkdir(folder)
    word, *arguments = line.split()
    found = typer.main.get_command(app).commands[word].make_context(word, arguments).params
    assert (str(found["dataset"]), list(map(str, found[name]))) == ("photos", values)


_INTERRUPTED = """
import signal, sys
from onesdaug.__main__ import start

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
start()
"""


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_while_modules_load_ends_quietly(module):
    line = [sys.executable, "-c", _INTERRUPTED.format(module=module), "infer", "episode.json"]
    ended = subprocess.run(line, capture_output=True, text=True, preexec_fn=allow_ctrl_c)
    assert (ended.returncode, ended.stderr.strip()) == (130, "")


def test_the_job_is_done_with_standard_output_closed(cpu_bundle, support, tmp_path):
    options = ("--out", tmp_path / "classes.zip", "--bundle", cpu_bundle.folder, "--views", 0)
    ended = subprocess.run(
        command("enroll", support, *options), stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1)
    )
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "classes.zip").exists()
