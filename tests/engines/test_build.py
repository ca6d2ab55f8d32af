import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onesdaug.bundle import Bundle
from onesdaug.engines import build, tensorrt
from onesdaug.engines.cards import RTX_CARDS
from onesdaug.errors import BackendError, InputError
from onesdaug.installation import install_command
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


def test_only_a_cast_reads_a_picture(trt_bundle):
    for graph in trt_bundle.manifest.graphs.values():
        nodes = onnx.load(trt_bundle.path(graph.onnx), load_external_data=False).graph.node
        pictures = {name for name, spec in graph.inputs.items() if spec.dtype == "uint8"}
        readers = {node.op_type for node in nodes if pictures.intersection(node.input)}
        assert readers == ({"Cast"} if pictures else set()), graph.name


def test_each_engine_has_the_builders_figures_of_memory(trt_bundle):
    engines = trt_bundle.manifest.engines
    for name in ("denoise", "encode"):  # In FP16, the file and the GPU hold the same weights.
        stored = trt_bundle.manifest.graphs[name].weights.size
        assert engines[name].weights_bytes == pytest.approx(stored, rel=0.25)
    # The decoder's last layers hold 32 pictures of 32 x 32 pixels, in 16 or more channels of FP16.
    assert engines["decode"].activation_bytes > 32 * 32 * 32 * 16 * 2


@pytest.fixture
def export_plain(half_bundle, builder, copy_of):
    options = ("--recipe", "pocket", "--generator", "none", "--bundle", copy_of(half_bundle).folder)
    return lambda *more: run("export", "--target", "trt", *options, *more)


def test_engines_are_built_for_a_named_card_and_batch(export_plain, cuda):
    whole = export_plain("--gpu", "sm75", "--json").json()["manifest"]["engines"]["encode"]
    assert (whole["cards"], whole["gpu"]) == (["sm75"], None)
    made = export_plain("--gpu", "sm89", "--max-batch", 1, "--json").json()
    single = made["manifest"]["engines"]["encode"]
    # Each of the other 31 images has at least its 32 x 32 pixels in 16 channels of FP16.
    assert single["activation_bytes"] <= whole["activation_bytes"] - 31 * 32 * 32 * 16 * 2
    total = (single["weights_bytes"] + single["activation_bytes"]) / 2**20
    said = run("build", "--bundle", made["bundle"], "--gpu", "sm89").succeeded()
    assert "up to date" in said.err
    assert f"take {total:.0f} MiB of GPU memory at their largest batch, which is 1" in said.out


def test_a_precision_that_the_card_lacks_is_refused(export_plain, samples):
    export_plain("--gpu", "sm86", "--precision", "fp8", "--samples", samples).failed(
        2, "Ada", "8.6"
    )
    export_plain("--gpu", "sm75", "--precision", "fp32").failed(2, "Turing", "--target cuda")
    export_plain("--gpu", "sm90").failed(2, "sm121")
    export_plain("--gpu", "sm86", "--tensorrt", "classic").failed(2, "Leave out --gpu")
    run("export", "--target", "cpu", "--gpu", "sm86").failed(2, "--gpu is for TensorRT")


def test_fp32_products_are_not_built_for_turing(cpu_bundle, copy_of, builder):
    bundle = copy_of(cpu_bundle)
    with pytest.raises(InputError, match=r"Turing.*the condition graph.*--target cuda"):
        build._engine(bundle, bundle.manifest.graphs["condition"], build.find_builder(card="sm75"))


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
    monkeypatch.setattr(
        "onesdaug.engines.build.find_builder",
        lambda *_: build.Builder("tensorrt_rtx", "9.9", None),
    )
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


@pytest.mark.parametrize("card", [(b"Orin", 8, 7), (b"H100", 9, 0), (b"V100", 7, 0)])
def test_auto_takes_classic_tensorrt_for_a_card_that_rtx_does_not_list(installed, cuda, card):
    cuda.gpu = card
    installed(tensorrt_rtx="1.7", tensorrt="11.4")
    assert build.find_builder().library == "tensorrt"
    installed(tensorrt_rtx="1.7")
    with pytest.raises(BackendError, match=r"does not list.*trt-classic.*--tensorrt rtx"):
        build.find_builder()
    assert build.find_builder("rtx").gpu.startswith(card[0].decode())


def test_the_listed_cards_are_those_of_the_real_bindings():
    real = pytest.importorskip("tensorrt_rtx").ComputeCapability.__members__
    assert {name.upper() for name in RTX_CARDS} <= real.keys()
    assert all(name == f"sm{major}{minor}" for name, (major, minor) in RTX_CARDS.items())


def test_an_old_driver_is_told_from_no_driver(installed, cuda, tmp_path):
    installed(tensorrt_rtx="1.7")
    cuda.driver = 12040
    options = ("--target", "trt", "--bundle", tmp_path / "b")
    run("export", *options).failed(1, "only CUDA 12.4", "580", "trt-cu12", "--gpu sm86")
    assert build.find_builder(card="sm86").capability == (8, 6)
    cuda.driver = 0
    assert build.find_builder() == build.Builder("tensorrt_rtx", "1.7", None)


@pytest.mark.parametrize(
    ("versions", "flavour", "phrase"),
    [
        ({}, "auto", install_command("trt")),
        ({"tensorrt_rtx": "1.7"}, "classic", install_command("trt-classic")),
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
