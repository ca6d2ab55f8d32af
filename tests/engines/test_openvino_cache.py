"""OpenVINO's compiled graphs, which a bundle keeps for its next load."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from onesdaug.engines.openvino import backend
from onesdaug.engines.openvino.backend import OpenVinoBackend
from tests.support.commands import run
from tests.support.pictures import features, garment


@pytest.fixture
def bundle(cpu_bundle, copy_of):
    return copy_of(cpu_bundle)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the graphs that are read from ONNX, and so compiled anew."""
    names, read = [], OpenVinoBackend._read
    monkeypatch.setattr(
        OpenVinoBackend, "_read", lambda b, g, *rest: names.append(g.name) or read(b, g, *rest)
    )
    return names


def encode(bundle):
    return features(bundle, [garment()], "openvino", views=0)


def test_a_second_load_compiles_nothing_and_gives_the_same_features(bundle, compiled):
    first = features(bundle, [garment()], "openvino", noise=0.25)
    assert set(compiled) == {"encode", "condition", "perturb", "denoise", "decode"}
    compiled.clear()
    assert np.array_equal(features(bundle, [garment()], "openvino", noise=0.25), first)
    assert compiled == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("COMPILED_VERSION", 0), ("cpu_flags", lambda: ["other"]), ("ov.__version__", "2099")],
)
def test_another_library_or_processor_replaces_the_form(bundle, compiled, monkeypatch, name, value):
    encode(bundle)
    monkeypatch.setattr(f"{backend.__name__}.{name}", value)
    encode(bundle)
    assert compiled == ["encode"] * 2
    assert len(list(bundle.cache.rglob("*.blob"))) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:9000] + b"?" * 99 + b[9099:]])
def test_a_damaged_form_is_compiled_again(bundle, compiled, damage):
    expected = encode(bundle)
    (blob,) = bundle.cache.rglob("*.blob")
    blob.write_bytes(damage(blob.read_bytes()))
    for _ in range(2):
        assert np.array_equal(encode(bundle), expected)
    assert compiled == ["encode"] * 2


def test_a_full_disk_or_another_writer_only_stops_the_keeping(bundle, monkeypatch):
    expected = encode(bundle)
    (blob,) = bundle.cache.rglob("*.blob")
    shutil.rmtree(blob.parent)
    with FileLock(blob.parent.with_name(".lock")):
        assert np.array_equal(encode(bundle), expected)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    assert np.array_equal(encode(bundle), expected)
    assert list(bundle.cache.rglob("*.blob")) == []


def test_an_export_deletes_the_forms_of_the_graphs_that_it_drops(bundle):
    features(bundle, [garment()], "openvino", noise=0)
    options = ("--recipe", "pocket", "--generator", "none", "--bundle", bundle.folder)
    run("export", "--target", "cpu", *options).succeeded()
    assert [path.name.partition("-")[0] for path in bundle.cache.glob("*.openvino")] == ["encode"]
