"""What export reuses, what it remakes, and what it leaves when it fails."""

import os
import shutil
import subprocess

import pytest
from diffusers import UNet2DConditionModel
from filelock import FileLock
from safetensors.torch import load_file, save_file

from onesdaug.bundle import Bundle
from onesdaug.export import pipeline
from onesdaug.export.from_torch import graphs, trace
from onesdaug.inputs.reader import DEFAULT_READER
from onesdaug.models.diffusion.architectures import POCKET as SIZES
from tests.support.commands import command, run
from tests.support.pictures import POCKET, features, garment


def export(folder, *options):
    return run("export", "--target", "cpu", "--recipe", "pocket", "--bundle", folder, *options)


def stored(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("graphs/*/*")}


@pytest.fixture
def written(monkeypatch):
    """The names of the graphs that export writes."""
    names, write = [], trace.write_onnx

    def recording(graph, inputs, batch, path, weights):
        names.append(path.stem)
        return write(graph, inputs, batch, path, weights)

    monkeypatch.setattr(trace, "write_onnx", recording)
    return names


def changed_encoder(tmp_path, factor):
    folder = shutil.copytree(POCKET / "encoder", tmp_path / "encoder")
    state = load_file(folder / "model.safetensors")
    state["conv1.0.weight"][0, 0, 0, 0] *= factor
    save_file(state, folder / "model.safetensors")
    return folder


def test_an_unchanged_export_builds_nothing_even_after_a_move(cpu_bundle, copy_of):
    folder = copy_of(cpu_bundle).folder
    before = stored(folder)
    assert export(folder).succeeded().err.count("up to date") == 7
    assert stored(folder) == before


def test_one_changed_weight_remakes_one_graph_and_drops_the_old(
    cpu_bundle, copy_of, tmp_path, written
):
    folder = copy_of(cpu_bundle).folder
    export(folder, "--encoder", changed_encoder(tmp_path, 2)).succeeded()
    assert written == ["encode"]
    assert len(list(folder.glob("graphs/encode-*"))) == 1
    digests = Bundle.open(folder).manifest.weight_digests
    assert [n for n, d in cpu_bundle.manifest.weight_digests.items() if d != digests[n]] == [
        "encoder"
    ]


def test_a_damaged_graph_is_refused_by_infer_and_remade_by_export(
    cpu_bundle, copy_of, episode, written
):
    bundle = copy_of(cpu_bundle)
    weights = bundle.path(bundle.manifest.graphs["encode"].weights)
    weights.write_bytes(weights.read_bytes()[::-1])
    run("infer", episode, "--bundle", bundle.folder).failed(2, weights.name, "has changed")
    weights.unlink()
    run("infer", episode, "--bundle", bundle.folder).failed(2, weights.name, "is missing")
    export(bundle.folder).succeeded()
    assert written == ["encode"]
    assert Bundle.open(bundle.folder) == bundle


def test_an_interruption_keeps_the_old_bundle_and_the_finished_graphs(
    cpu_bundle, copy_of, tmp_path, written
):
    bundle = copy_of(cpu_bundle)
    recipe = tmp_path / "mine.toml"
    recipe.write_text('extends = "pocket"\n[upscaler]\nsizes = [5, 6]')
    write = trace.write_onnx

    def interrupted(*arguments):
        fused = write(*arguments)
        if len(written) == 2:
            raise KeyboardInterrupt
        return fused

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "write_onnx", interrupted)
        export(bundle.folder, "--recipe", recipe).failed(130)
    assert Bundle.open(bundle.folder) == bundle
    assert features(bundle, [garment(size=(8, 8))], noise=0).shape[0] == 1
    assert not list(bundle.folder.rglob("*.partial"))

    export(bundle.folder, "--recipe", recipe).succeeded()
    assert written == ["upscale-5", "upscale-6", "upscale-6"]


def test_a_graph_that_differs_from_its_original_fails_the_export(tmp_path, monkeypatch):
    levels = graphs._levels
    monkeypatch.setattr(graphs, "_levels", lambda picture: levels(picture).flip(1))
    export(tmp_path, "--generator", "none").failed(
        1, "encode graph is off by", "tolerance of 0.001"
    )
    assert not list(tmp_path.glob("graphs/*"))
    assert not (tmp_path / "manifest.json").exists()


def test_weights_that_give_nan_are_named(tmp_path):
    options = ("--generator", "none", "--encoder", changed_encoder(tmp_path, float("nan")))
    export(tmp_path / "bundle", *options).failed(1, "encode gives NaN or infinity even in FP32")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web application"}')
    export(tmp_path).failed(2, "is not a bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_a_second_export_into_one_folder_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"):
        export(tmp_path).failed(2, "Another export")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("--size", 40), "multiple of 16"),
        (("--recipe", "paper", "--random-weights", "--size", 480), "multiple of 64"),
        (("--recipe", "pockett"), "paper, pocket"),
        (("--prompt", "a very long description of a coat"), "reads 16"),
        (("--keep-fp32", "unet"), "denoise"),
        (("--random-weights",), "--recipe paper"),
        (("--samples", "nowhere"), "--samples needs a folder"),
        (("--encoder", "./nowhere"), "neither an existing path nor a hub id"),
        (("--generator", POCKET / "encoder"), "has no scheduler/scheduler_config.json"),
    ],
)
def test_a_bad_option_is_explained(cpu_bundle, copy_of, options, phrase):
    bundle = copy_of(cpu_bundle)
    export(bundle.folder, *options).failed(2, phrase)
    assert Bundle.open(bundle.folder) == bundle


def test_a_model_that_cannot_be_downloaded_is_named_with_two_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    run("export", "--target", "cpu", "--bundle", tmp_path / "bundle").failed(
        1, "stable-diffusion-v1-5/stable-diffusion-v1-5", "--generator PATH", "--recipe pocket"
    )


def test_random_weights_need_no_download_and_infer_refuses_them(tmp_path, episode):
    options = ("--target", "cpu", "--random-weights", "--generator", "none", "--bundle", tmp_path)
    run("export", *options).succeeded()
    encode = Bundle.open(tmp_path).manifest.graphs["encode"]
    assert encode.outputs["features"].shape == (384,)
    # ViT-Small has 4.6 G multiply-adds. The end of its last layer skips the 196 patch tokens.
    assert encode.tflop == pytest.approx(2 * (4.6e9 - 196 * 9 * 384**2) / 1e12, rel=0.02)
    assert Bundle.open(tmp_path).manifest.random_graphs == ("encode",)
    run("infer", episode, "--bundle", tmp_path).failed(2, "random weights in encode")


def test_samples_of_any_number_and_depth_are_taken(samples):
    assert len(list(samples.rglob("*.png"))) > 16
    assert len(pipeline._samples(samples, DEFAULT_READER)) == 2 + 16


def test_a_unet_that_predicts_velocity_is_refused_though_nothing_says_so(
    cpu_bundle, copy_of, monkeypatch
):
    forward, alphas = UNet2DConditionModel.forward, SIZES.scheduler().alphas_cumprod

    def velocity(unet, latents, time, *rest, **named):
        """What the pocket's UNet would give, had it been trained for the velocity."""
        found = forward(unet, latents, time, *rest, **named)
        found.sample = (found.sample - (1 - alphas[time]) ** 0.5 * latents) / alphas[time] ** 0.5
        return found

    monkeypatch.setattr(UNet2DConditionModel, "forward", velocity)
    export(copy_of(cpu_bundle).folder, "--attention", "joint").failed(2, "v-prediction")


def test_export_turns_telemetry_off_before_it_imports_a_library(tmp_path):
    for library, switch in (("onnxruntime", "ORT"), ("huggingface_hub", "HF_HUB")):
        stand_in = f"import os; print(os.environ.get('{switch}_DISABLE_TELEMETRY')); os._exit(0)"
        (tmp_path / library).mkdir()
        (tmp_path / library / f"{library}.py").write_text(stand_in)
        ended = subprocess.run(
            command("export", "--target", "cpu", "--recipe", "pocket"),
            cwd=tmp_path / library,
            env={k: v for k, v in os.environ.items() if "TELEMETRY" not in k}
            | {"PYTHONUNBUFFERED": "1"},
            capture_output=True,
            text=True,
        )
        assert ended.stdout == "1\n", ended.stderr


def test_a_bundle_holds_no_path_of_the_exporting_machine_in_its_graphs(cpu_bundle):
    for graph in cpu_bundle.manifest.graphs.values():
        for file in (graph.onnx, *graph.fused.values()):
            assert b"site-packages" not in cpu_bundle.path(file).read_bytes()
