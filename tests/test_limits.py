"""Past a limit the refusal is clear, in a process with little memory and little time."""

import json
import os
import resource
import struct
import subprocess

import pytest

from tests.support.commands import command
from tests.support.pictures import garment, png


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def jpeg(path, side):
    garment().save(path)
    data = path.read_bytes()
    at = data.index(b"\xff\xc0") + 5
    path.write_bytes(data[:at] + struct.pack(">HH", side, side) + data[at + 4 :])


def episode(**fields):
    return lambda path: path.write_text(json.dumps({name: f() for name, f in fields.items()}))


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


CASES = {
    "wide.png": (lambda p: p.write_bytes(png(12_000, 12_000, 8, [])), "over 128,000,000 pixels"),
    "vast.png": (lambda p: p.write_bytes(png(10**6, 10**6, 8, [])), "over 128,000,000 pixels"),
    "vast.jpg": (lambda p: jpeg(p, 60_000), "over 256,000,000 pixels"),
    "long.png": (lambda p: sparse(p, 5 << 30), "the limit is 1,024 MiB"),
    "long.json": (lambda p: sparse(p, 5 << 30), "the limit is 64 MiB"),
    "deep.json": (lambda p: p.write_text("[" * 10**6), "nested over 16 levels"),
    "values.json": (lambda p: p.write_text(f"[{'[],' * 20_000_000}0]"), "over 2,000,000 values"),
    "classes.json": (
        episode(support=lambda: dict.fromkeys(range(10_001), "a.png")),
        "limit of 10,000 classes",
    ),
    "images.json": (
        episode(support=lambda: {"a": ["a.png"] * 250_000, "b": "a.png"}),
        "limit of 250,000 images",
    ),
    "rows.csv": (lambda p: p.write_text("a.png,a\n" * 2_000_001), "over 2,000,000 lines"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit(name, cpu_bundle, enrolled, tmp_path):
    (write, phrase), path = CASES[name], tmp_path / name
    write(path)
    reader = {".json": ["infer"], ".csv": ["eval"]}.get(path.suffix, ["classify", enrolled])
    ended = subprocess.run(
        command(*reader, path, "--bundle", cpu_bundle.folder),
        preexec_fn=capped,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    path.unlink()
    assert ended.returncode == 2, ended.stderr
    assert name in ended.stderr
    assert phrase in ended.stderr
