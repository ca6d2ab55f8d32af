"""A bundle and an enrolment in a folder that cannot be written, as on a device's system image."""

import shutil
import subprocess

import pytest

from tests.support.commands import Outcome, assert_same_scores, command, obey_file_modes, run
from tests.support.servers import refused, serving, uploads


@pytest.fixture(scope="module")
def system(tmp_path_factory, cpu_bundle, support):
    folder = tmp_path_factory.mktemp("system")
    options = ("--out", folder / "classes.zip", "--bundle", cpu_bundle.folder, "--views", 0)
    run("enroll", support, *options).succeeded()
    shutil.copytree(cpu_bundle.folder, folder / "bundle", ignore=shutil.ignore_patterns("cache"))
    paths = {folder, *folder.rglob("*")}
    for path in paths:
        path.chmod(0o555)
    yield folder
    assert {folder, *folder.rglob("*")} == paths
    for path in paths:
        path.chmod(0o755)


@pytest.fixture
def onesdaug(system, support, episode, tmp_path):
    def ran(line):
        places = {"FILE": system / "classes.zip", "DATA": support, "EPISODE": episode}
        words = [places.get(word, word) for word in line.split()]
        ended = subprocess.run(
            command(*words, "--bundle", system / "bundle"),
            capture_output=True,
            text=True,
            cwd=tmp_path,
            preexec_fn=obey_file_modes,
        )
        return Outcome(ended.returncode, ended.stdout, ended.stderr)

    return ran


@pytest.mark.parametrize(
    "line",
    [
        "infer EPISODE --views 0",
        "enroll DATA --out mine.zip --views 0",
        "enroll --out FILE",
        "classify FILE DATA",
        "eval DATA --classes FILE",
        "pack FILE --out m.onnx",
        "augment DATA --out views --views 1 --steps 1",
        "bench --repeats 1 --noise 0.25 --rounds 1",
        "doctor",
    ],
)
def test_a_command_that_only_reads_works(onesdaug, line):
    assert "read-only" not in onesdaug(line).succeeded().err


def test_a_cache_folder_that_cannot_be_written_only_keeps_nothing(onesdaug, system, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(system))
    assert "not kept" in onesdaug("classify FILE DATA").succeeded().err
    assert "--cache DIR" in onesdaug("eval DATA --views 0 --queries 1 --episodes 2").succeeded().err


@pytest.mark.parametrize(
    ("line", "remedy"), [("tune DATA --budget-ms 9", "--no-save"), ("serve FILE", "--read-only")]
)
def test_a_command_that_would_write_gives_its_remedy(onesdaug, line, remedy):
    onesdaug(line).failed(2, "is read-only", remedy)


def test_the_server_classifies_and_offers_no_change(system, queries, cpu_bundle):
    given, paths = (
        (system / "classes.zip", "--bundle", system / "bundle"),
        sorted(queries.iterdir()),
    )
    with serving(*given, "--read-only", before=obey_file_modes) as (_, client):
        assert client.get("/ready").json() == {"ready": True, "detail": None}
        served = client.post("/classify", files=uploads(*paths)).json()["predictions"]
        refused(client.post("/classes/hat", files=uploads(paths[0])), 405, "read-only")
        refused(client.delete("/classes/coat"), 405, "read-only")
        assert len(client.get("/classes").json()["classes"]) == 5
        routes = client.get("/openapi.json").json()["paths"]
    assert [path for path, methods in routes.items() if set(methods) != {"get"}] == ["/classify"]
    expected = run("classify", given[0], queries, "--bundle", cpu_bundle.folder, "--json")
    assert_same_scores(served, expected.json()["predictions"])
