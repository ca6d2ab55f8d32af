"""Windows' rules, checked on Linux: no UTF-8 by default, and no deleting a file that is in use."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import run
from tests.support.encoders import write_encoder

ROOT = Path(__file__).parents[1]


def lacks_encoding(call):
    """Ruff's rule sees only the calls whose object it knows to be a path."""
    named = {keyword.arg for keyword in call.keywords}
    method = call.func.attr if isinstance(call.func, ast.Attribute) else None
    place = {"read_text": 0, "write_text": 1}.get(method)
    in_text_mode = any(ast.unparse(keyword) == "text=True" for keyword in call.keywords)
    takes_text = in_text_mode if place is None else len(call.args) <= place
    return takes_text and "encoding" not in named


@pytest.mark.parametrize(
    ("source", "lacks"),
    [
        ("(a / b).write_text(c)", True),
        ("a.read_text()", True),
        ("subprocess.run(a, text=True)", True),
        ("a.write_text(c, 'utf-8')", False),
    ],
)
def test_the_check_of_encodings_finds_each_kind(source, lacks):
    assert lacks_encoding(ast.parse(source, mode="eval").body) == lacks


def test_all_text_is_read_and_written_with_an_encoding():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in [*ROOT.glob("onesdaug/**/*.py"), *ROOT.glob("scripts/*.py")]
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and lacks_encoding(node)
    ]
    assert found == []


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
        assert f'run.py" {name} "$@"' in (ROOT / "scripts" / name).read_text()
