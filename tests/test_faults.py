"""Kills, full disks, exhausted memory and Ctrl-C: earlier work stays whole."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from random import Random

import numpy as np
import pytest
import torch

from onesdaug.bundle import Bundle
from onesdaug.export.from_torch import trace
from tests.support.commands import QUICK, allow_ctrl_c, command, run
from tests.support.datasets import write_garments
from tests.support.pictures import features, garment

CHANGES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "lock" not in path.name)
    return {path: path.read_bytes() for path in files if "cache" not in path.parts}


@pytest.fixture
def export(cpu_bundle, queries, monkeypatch):
    """An export that remakes the encoder and drops the generator. Only its tracing is spared."""
    stored = cpu_bundle.path(cpu_bundle.manifest.graphs["encode"].onnx).parent

    def traced(graph, inputs, batch, path, weights):
        for file in stored.glob("encode.*"):
            shutil.copy(file, path.parent)
        return {form: path.with_suffix(f".{form}.onnx") for form in ("cpu", "gpu")}

    monkeypatch.setattr(trace, "write_onnx", traced)
    options = ("--target", "cpu", "--recipe", "pocket", "--generator", "none", "--samples", queries)
    return lambda folder: run("export", *options, "--bundle", folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_export_killed_at_20_random_moments_completes_on_a_rerun(export, cpu_bundle, tmp_path):
    def killed(folder, moment):
        def watch(event, arguments):
            if event in CHANGES and str(folder) in str(arguments[0]) and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        events = count()
        torch.set_num_threads(1)  # A forked process has none of its parent's threads.
        sys.addaudithook(watch)
        export(folder).succeeded()
        os._exit(next(events))

    def attempt(number, moment):
        folder = tmp_path / f"bundle{number}"
        shutil.copytree(cpu_bundle.folder, folder, ignore=shutil.ignore_patterns("cache"))
        child = multiprocessing.get_context("fork").Process(target=killed, args=(folder, moment))
        child.start()
        child.join()
        return folder, child.exitcode

    images, survivors = [garment(), garment("dress")], set()
    expected = features(cpu_bundle, images, views=0)
    export(tmp_path / "warm").succeeded()
    _, moments = attempt("", None)
    for number, moment in enumerate(Random(0).sample(range(moments), 20)):
        folder, status = attempt(number, moment)
        assert status == -signal.SIGKILL
        left = Bundle.open(folder)
        survivors.add(len(left.manifest.graphs))
        assert all(left.path(file, verify=True) for file in left.manifest.files)
        export(folder).succeeded()
        assert np.array_equal(features(Bundle.open(folder), images), expected)
        assert len(list(folder.glob("graphs/*"))) == 1
        assert not list(folder.rglob("*.partial"))
    assert survivors == {6, 1}  # The old bundle, and the new.


@contextmanager
def full_disk():
    """The kernel refuses to grow any file past 100 bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["export", "enroll", "augment", "infer"])
def test_a_full_disk_loses_nothing(
    name, export, cpu_bundle, copy_of, enrolled, episode, queries, tmp_path
):
    folder, file = copy_of(cpu_bundle).folder, shutil.copy(enrolled, tmp_path)
    options = ("--bundle", folder, *QUICK, "--json")
    report, views = tmp_path / "report.html", tmp_path / "views"
    report.write_text("earlier")
    run("augment", queries / "0.png", "--out", views, *options).succeeded()
    work = {
        "export": lambda: export(folder),
        "enroll": lambda: run("enroll", "--out", file, "--remove", "coat", *options),
        "augment": lambda: run("augment", queries, "--out", views, *options),
        "infer": lambda: run("infer", episode, "--report", report, *options),
    }[name]
    before = contents(tmp_path)
    with full_disk():
        ended = work()
    if name == "infer":  # Its answers are printed first, so they are not lost with the report.
        assert json.loads(ended.out)["predictions"]
        ended.out = ""
    ended.failed(1, "Free some space")
    assert contents(tmp_path) == before
    work().succeeded()


def test_exhausted_memory_names_the_graph_and_loses_nothing(
    export, cpu_bundle, copy_of, monkeypatch
):
    folder = copy_of(cpu_bundle).folder
    before = contents(folder)
    monkeypatch.setattr(trace, "write_onnx", lambda *_: torch.empty(2**50))
    export(folder).failed(1, "encode", "Out of memory", "--size")
    assert contents(folder) == before


def test_ctrl_c_ends_a_run_cleanly_and_a_rerun_goes_on(cpu_bundle, tmp_path):
    data, out = write_garments(tmp_path / "in", 4), tmp_path / "out"
    given = ("augment", data, "--out", out, "--bundle", cpu_bundle.folder, "--views", 1, "--json")
    with subprocess.Popen(
        command(*given, "--batch-size", 1),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=allow_ctrl_c,
    ) as process:
        while process.poll() is None and len(list(out.glob("*/*.png"))) < 2:
            pass
        process.send_signal(signal.SIGINT)
        printed, said = process.communicate(timeout=60)
    assert (process.returncode, printed) == (130, "")
    assert "Traceback" not in said
    assert not list(out.rglob("*.partial"))
    found = run(*given).json()
    assert found["written"] + found["up_to_date"] == 20
    assert found["up_to_date"] > 0


def test_a_reader_that_stops_early_ends_the_run_quietly(cpu_bundle, enrolled, support):
    given = command("classify", enrolled, support, "--bundle", cpu_bundle.folder)
    with subprocess.Popen(given, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        said = process.stderr.read().decode()
    assert "Error" not in said
    assert process.returncode != 0


def test_hard_linked_weights_are_refused_with_a_remedy(cpu_bundle, copy_of, episode, samples):
    folder = copy_of(cpu_bundle).folder
    folder.with_name("twin").hardlink_to(folder / cpu_bundle.manifest.graphs["encode"].weights.path)
    infer = ("infer", episode, "--backend", "torch", "--views", 0)
    export = ("export", "--target", "cpu", "--recipe", "pocket", "--precision", "int8")
    for line in (infer, (*export, "--samples", samples)):
        run(*line, "--bundle", folder).failed(2, "hard-linked", "plain copy")


def test_an_edited_default_is_refused(cpu_bundle, copy_of, episode):
    path = copy_of(cpu_bundle).folder / "manifest.json"
    manifest = json.loads(path.read_bytes())
    path.write_text(json.dumps(manifest, sort_keys=True))  # Its layout does not matter.
    Bundle.open(path.parent)
    manifest["recipe"]["defaults"]["metric"] = "cosine"
    path.write_text(json.dumps(manifest))
    run("infer", episode, "--bundle", path.parent).failed(2, "has been altered")


def test_weights_changed_under_their_old_time_stamp_are_refused(cpu_bundle, copy_of, episode):
    bundle = copy_of(cpu_bundle)
    infer = ("infer", episode, "--bundle", bundle.folder, "--views", 0)
    run(*infer).succeeded()
    path = bundle.path(bundle.manifest.graphs["encode"].weights)
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    run(*infer).failed(2, "has changed since it was written")
