"""Windows' rules, checked on Linux: no UTF-8 by default, and no deleting a file that is in use."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import command, run
from tests.support.encoders import write_encoder

ROOT = Path(__file__).parents[1]


@pytest.fixture
def removed_while_in_use(monkeypatch, tmp_path):
    """The files that were deleted or moved while this process had them open or mapped."""
    found, process = [], psutil.Process()

    def watch(name):
        real = getattr(os, name)

        def watched(path, *rest, **options):
            folder = options.get("dir_fd")
            target = Path(os.readlink(f"/proc/self/fd/{folder}") if folder else "", path).resolve()
            if target.is_relative_to(tmp_path):
                maps = Path("/proc/self/maps").read_text().splitlines()
                used = [line.split()[-1] for line in maps] + [f.path for f in process.open_files()]
                found.extend(one for one in used if f"{one}/".startswith(f"{target}/"))
            return real(path, *rest, **options)

        monkeypatch.setattr(os, name, watched)

    watch("unlink")
    watch("replace")
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_export_deletes_and_moves_no_file_that_is_in_use(
    removed_while_in_use, samples, tmp_path, target
):
    encoder, _ = write_encoder("optimum", tmp_path / "encoder")
    options = ("--generator", "none", "--encoder", encoder, "--bundle", tmp_path / "bundle")
    run(
        "export", "--target", target, *options, "--precision", "int8", "--samples", samples
    ).succeeded()
    assert {Path(name).name for name in removed_while_in_use} <= {".lock"}


def test_the_scripts_have_a_form_that_needs_only_python():
    ended = subprocess.run(
        [sys.executable, ROOT / "scripts/run.py"], capture_output=True, text=True
    )
    assert ended.returncode == 2
    for name in ("setup", "demo", "test"):
        assert f"python scripts/run.py {name}" in ended.stderr


def test_no_command_leaves_the_encoding_of_text_to_the_system(edge_bundle, support, tmp_path):
    strict = {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "always::EncodingWarning"}
    for line in (
        ["demo"],
        ["enroll", support, "--out", "c.zip", "--bundle", edge_bundle.folder],
        [
            "eval",
            support,
            "--classes",
            "c.zip",
            "--report",
            "r.html",
            "--bundle",
            edge_bundle.folder,
        ],
    ):
        ended = subprocess.run(
            command(*line), cwd=tmp_path, env=os.environ | strict, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stderr
        assert f"{ROOT / 'onesdaug'}{os.sep}" not in ended.stderr
