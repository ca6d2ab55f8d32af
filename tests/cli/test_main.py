"""Parsing the command line, and starting and ending cleanly."""

import os
import re
import subprocess
import sys

import pytest
import typer

from onesdaug.bundle import Bundle, workspace
from onesdaug.cli.main import app
from tests.support.commands import allow_ctrl_c, command, run


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ("tune photos --budget-ms 9 --bundle B", "bundles", ["B"]),
        ("tune photos --budget-ms 9 --bundle A B", "bundles", ["A", "B"]),
        ("tune --bundle A B --no-save photos --budget-ms=9", "bundles", ["A", "B"]),
        ("tune --bundle=A B --budget-ms 9 photos", "bundles", ["A", "B"]),
        ("eval --adapt finetune -- photos", "adapt", ["finetune"]),
        ("eval photos --views 0 1 --adapt finetune features", "adapt", ["finetune", "features"]),
        ("eval --views 0 1 photos", "views", ["0", "1"]),
        ("eval --exclude B photos --views 0 1", "exclude", ["B"]),
    ],
)
def test_a_list_takes_the_words_up_to_the_next_option(line, name, values):
    word, *arguments = line.split()
    found = typer.main.get_command(app).commands[word].make_context(word, arguments).params
    assert (str(found["dataset"]), list(map(str, found[name]))) == ("photos", values)


def test_a_dataset_that_a_list_has_taken_is_asked_for():
    run("tune", "--budget-ms", 9, "--bundle", "A", "photos").failed(2, "Missing argument")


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


def test_every_command_is_in_a_named_group():
    commands = typer.main.get_command(app).commands
    assert commands["pack"].rich_help_panel == commands["serve"].rich_help_panel == "Deploy"
    assert all(isinstance(one.rich_help_panel, str) for one in commands.values())


def options_in(shown):
    return set(re.findall(r"(?m)^│[ *]{1,5}(--[\w-]+)", shown))


@pytest.mark.parametrize("name", ["classify", "enroll"])
def test_help_is_short_and_help_all_ends_with_the_generators_flags(name, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    monkeypatch.setenv("COLUMNS", "200")
    short, whole = (run(name, flag).succeeded().out for flag in ("--help", "--help-all"))
    assert len(options_in(short)) <= 30
    flags = {one.opts[0] for one in typer.main.get_command(app).commands[name].params}
    assert {flag for flag in flags if flag.startswith("--")} <= options_in(whole)
    everyday, generator = map(options_in, whole.split("Generated views, for a bundle"))
    assert {"--json", "--head", "--backend"} <= everyday & options_in(short)
    assert {"--views", "--noise", "--sampler", "--gate"} <= generator - options_in(short)
    assert "--help-all" in short


@pytest.mark.parametrize(
    ("typed", "offered"), [("pa", ["pack"]), ("serve --read", ["--read-only"])]
)
def test_the_shell_completes_commands_and_flags(typed, offered):
    asking = {"COMP_WORDS": f"onesdaug {typed}", "COMP_CWORD": str(len(typed.split()))}
    asking["_ONESDAUG_COMPLETE"] = "complete_bash"
    assert subprocess.check_output(command(), env=os.environ | asking, text=True).split() == offered


def test_a_bundle_with_no_generator_does_not_speak_of_one(edge_bundle, copy_of, episode, support):
    bundle = copy_of(edge_bundle)
    recipe = bundle.manifest.recipe.model_copy(update={"name": "paper"})  # As release 1 named it.
    workspace.commit(Bundle(bundle.folder, bundle.manifest.model_copy(update={"recipe": recipe})))
    for line in (
        ("infer", episode),
        ("enroll", support, "--out", bundle.folder.parent / "c.zip"),
        ("eval", support, "--queries", 1, "--episodes", 2),
        ("bench", "--repeats", 1, "--rounds", 1),
        ("doctor",),
    ):
        shown = run(*line, "--bundle", bundle.folder).succeeded()
        assert not re.search(
            r"noise|paper|(?<!light )view", shown.out + shown.err, re.IGNORECASE
        ), line


def test_the_help_imports_no_slow_library():
    script = "import sys, onesdaug.cli.main; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "typer" in imported
    assert {"numpy", "pydantic", "PIL", "jinja2", "torch"} & set(imported) == set()
