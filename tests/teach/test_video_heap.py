"""The frames that `teach` takes from a video, and where they go."""

import itertools
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from onesdaug.bundle.pocket import unpack_pocket_bundle
from onesdaug.classifier import open_classifier
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach import heap as heap_module
from onesdaug.teach.heap import Heap
from tests.support.commands import command
from tests.support.servers import until
from tests.support.videos import ffmpeg


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    unpack_pocket_bundle(folder / "bundle")
    ffmpeg("-f lavfi -i testsrc2=96x64:4:30 day.mp4", folder)
    return folder


def test_frames_are_encoded_while_others_are_read(folder, monkeypatch):
    def read(classifier):
        with closing(Heap(folder / "day.mp4", classifier, folder)) as heap:
            encoded, as_jpeg = [], heap_module.as_jpeg
            with monkeypatch.context() as patch:
                patch.setattr(
                    heap_module, "as_jpeg", lambda one: encoded.append(heap.done) or as_jpeg(one)
                )
                heap.start()
                until(lambda: heap.is_finished)
            assert (heap.failure, heap.done, heap.total) == (None, 60, 60)
            images, features = heap.encoded.images, heap.encoded.features
            return encoded[-1], {(one.name, *features[n, 0]) for n, one in enumerate(images)}

    with SharedChain(folder / "bundle", DeviceOptions()) as chain:
        classifier = open_classifier(chain, changes={"views": 0})
        monkeypatch.setattr(heap_module, "time", SimpleNamespace(monotonic=lambda: 0))
        quick = read(classifier)
        heap_module.time.monotonic = itertools.count(0, 100).__next__
        slow = read(classifier)
    assert (quick[0], slow[0]) == (0, 48)
    assert quick[1] == slow[1]


def test_a_killed_runs_frames_go_at_the_next_run_and_those_in_use_stay(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    out = ("--out", tmp_path / "c.zip", "--bundle", folder / "bundle", "--port", 0)
    with SharedChain(folder / "bundle", DeviceOptions()) as chain:

        def frames_after_another_run():
            Heap(folder / "day.mp4", open_classifier(chain, changes={"views": 0}), folder).close()
            return list(tmp_path.glob("*/59.jpg"))

        with subprocess.Popen(command("teach", folder / "day.mp4", *out)) as process:
            try:
                until(lambda: list(tmp_path.glob("*/59.jpg")))
                assert frames_after_another_run()
            finally:
                process.kill()
        assert not frames_after_another_run()
    assert not list(tmp_path.glob("onesdaug-*"))
