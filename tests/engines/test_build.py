import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onesdaug.bundle import Bundle
from onesdaug.engines import build, tensorrt
from tests.support.builder import builder_log
from tests.support.commands import run, run_without_torch_or_network


def engine_times(bundle):
    return {path.name: path.stat().st_mtime_ns for path in bundle.folder.glob("engines/*.engine")}


def test_every_graph_has_a_real_engine(trt_bundle):
    engines = trt_bundle.manifest.engines
    assert set(engines) == {"upscale-8", "condition", "perturb", "denoise", "decode", "encode"}
    for record in engines.values():
        assert trt_bundle.path(record.file, verify=True).read_bytes()[1:4] == b"trt"


def test_tensorrts_own_parser_sees_the_tensors_of_the_manifest(trt_bundle):
    trt = pytest.importorskip("tensorrt_rtx")
    logger = tensorrt._logger(trt)
    builder = trt.Builder(logger)
    for graph in trt_bundle.manifest.graphs.values():
        network = builder.create_network()
        parser = trt.OnnxParser(network, logger)
        assert parser.parse_from_file(str(trt_bundle.path(graph.onnx)))
        tensors = [network.get_input(i) for i in range(network.num_inputs)]
        tensors += [network.get_output(i) for i in range(network.num_outputs)]
        batch = -1 if graph.max_batch > 1 else 1
        assert {t.name: (np.dtype(trt.nptype(t.dtype)).name, tuple(t.shape)) for t in tensors} == {
            name: (spec.dtype, spec.full_shape(batch, -1)) for name, spec in graph.tensors.items()
        }


def test_tensorrt_fuses_every_attention_of_the_unet(trt_bundle):
    log = builder_log(trt_bundle, "denoise")
    assert len(set(re.findall(r"Name: (_gemm_mha\w+_myl\w+)", log))) == 12


def test_the_networks_are_fp16_and_nothing_multiplies_matrices_in_fp32(trt_bundle):
    for graph in trt_bundle.manifest.graphs.values():
        stored = onnx.load(trt_bundle.path(graph.onnx), load_external_data=False)
        model = onnx.shape_inference.infer_shapes(stored).graph
        types = {v.name: v.type.tensor_type.elem_type for v in [*model.value_info, *model.output]}
        products = [node for node in model.node if node.op_type in ("Conv", "MatMul", "Gemm")]
        assert {types[node.output[0]] for node in products} == {onnx.TensorProto.FLOAT16}
        for node in model.node:
            if node.op_type == "GridSample":
                assert types[node.input[1]] == onnx.TensorProto.FLOAT
    assert trt_bundle.manifest.graphs["denoise"].outputs["next_latents"].dtype == "float32"


def test_a_new_prompt_builds_no_engine(trt_bundle, copy_of):
    bundle = copy_of(trt_bundle)
    before = engine_times(bundle)
    options = ("--target", "trt", "--recipe", "pocket", "--bundle", bundle.folder)
    run("export", *options, "--prompt", "a coat").succeeded()
    assert engine_times(bundle) == before
    assert Bundle.open(bundle.folder).manifest.tables.sha256 != bundle.manifest.tables.sha256


def test_build_remakes_only_a_damaged_engine_and_needs_no_torch(trt_bundle, copy_of):
    bundle = copy_of(trt_bundle)
    damaged = bundle.folder / bundle.manifest.engines["upscale-8"].file.path
    damaged.write_bytes(damaged.read_bytes()[:100])
    before = engine_times(bundle)
    run_without_torch_or_network("build", "--bundle", bundle.folder).succeeded()
    assert {name for name, time in engine_times(bundle).items() if time != before[name]} == {
        damaged.name
    }
    assert damaged.stat().st_size > 100


def test_a_builder_crash_is_reported_and_loses_nothing(trt_bundle, copy_of, monkeypatch):
    bundle = copy_of(trt_bundle)
    before = sorted(bundle.folder.rglob("*"))
    crash = (
        "import json, os, sys; open(json.load(sys.stdin)['engine'], 'w').write('half');"
        "print('last words', flush=True); os.kill(os.getpid(), 9)"
    )
    real = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda _, **kw: real([sys.executable, "-c", crash], **kw)
    )
    # Another version of TensorRT must not be given the stored engines.
    monkeypatch.setattr(build, "find_builder", lambda _: build.Builder("tensorrt_rtx", "9.9", None))
    run("build", "--bundle", bundle.folder).failed(1, "signal 9", "encode graph", "last words")
    assert sorted(bundle.folder.rglob("*")) == before
    assert Bundle.open(bundle.folder) == bundle


@pytest.fixture
def installed(monkeypatch):
    def install(**versions):
        monkeypatch.setattr(build, "require", lambda *_: None)
        monkeypatch.setattr(build, "find_spec", versions.get)
        monkeypatch.setattr(
            build, "import_module", lambda n: SimpleNamespace(__version__=versions[n])
        )

    return install


def test_the_flag_chooses_between_installed_libraries(installed, cuda):
    installed(tensorrt_rtx="1.7", tensorrt="11.4")
    assert build.find_builder().library == "tensorrt_rtx"
    gpu = "Fake RTX (compute capability 8.6)"
    assert build.find_builder("classic") == build.Builder("tensorrt", "11.4", gpu)
    installed(tensorrt="10.3.0")
    assert build.find_builder().library == "tensorrt"


@pytest.mark.parametrize(
    ("versions", "flavour", "phrase"),
    [
        ({}, "auto", '".[trt]"'),
        ({"tensorrt_rtx": "1.7"}, "classic", '".[trt-classic]"'),
        ({"tensorrt": "8.6"}, "auto", "too old"),
        ({"tensorrt": "10.3"}, "auto", "builds only on a GPU"),
    ],
)
def test_an_unusable_tensorrt_stops_export_at_once(
    installed, cuda, tmp_path, versions, flavour, phrase
):
    cuda.gpu = None
    installed(**versions)
    options = ("--target", "trt", "--tensorrt", flavour, "--bundle", tmp_path / "b")
    run("export", *options).failed(1, phrase)
    assert not (tmp_path / "b").exists()
