"""Each lever against diffusers, on a pruned UNet with a LoRA and a tiny VAE."""

from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny, DPMSolverMultistepScheduler, LCMScheduler

from onesdaug.bench import worker
from onesdaug.bundle import Bundle
from onesdaug.engines.build import find_builder
from onesdaug.errors import BackendError
from onesdaug.inputs.images.resizing import identity
from onesdaug.runtime.draws import draw_view
from tests.support.commands import run
from tests.support.fake_tensorrt import FakeTensorRT
from tests.support.oracle import diffusers_view, load_pipeline, our_view
from tests.support.pictures import features, garment, mixed_images, relative

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")
IMAGE = garment(size=(32, 32))
ALL = {"sampler": "dpm++", "steps": 6, "guided_share": 0.5, "reuse_interval": 2}


@pytest.fixture(scope="module")
def pipeline(lever_bundle):
    folder = Path(lever_bundle.manifest.recipe.generator.model).parent
    loaded = load_pipeline(folder)
    loaded.register_modules(vae=AutoencoderTiny.from_pretrained(folder / "vae"))
    loaded.load_lora_weights(folder, weight_name="lora.safetensors")
    loaded.fuse_lora(lora_scale=0.7)
    return loaded


def assert_matches(bundle, pipeline, count, call=None, **settings):
    theirs = diffusers_view(pipeline, IMAGE, bundle.settings(**settings), count, **call or {})
    latents, picture = our_view(bundle, IMAGE, **settings)
    assert relative(latents, theirs[0]) < 1e-4
    assert np.abs(picture.astype(int) - theirs[1]).max() <= 1
    assert theirs[1].std() > 5
    return theirs[0]


def test_at_interval_1_the_graphs_are_the_plain_unet_with_its_lora(lever_bundle, pipeline):
    merged = assert_matches(lever_bundle, pipeline, 5, noise=0.5, reuse_interval=1)
    bare = load_pipeline(Path(lever_bundle.manifest.recipe.generator.model).parent)
    bare.register_modules(vae=pipeline.vae)
    without = diffusers_view(bare, IMAGE, lever_bundle.settings(noise=0.5), 5)[0]
    assert relative(merged, without) > 0.01


@pytest.mark.parametrize(
    ("settings", "solver", "times"),
    [
        ({"sampler": "dpm++", "noise": 0.5}, {}, [201, 151, 101, 51, 1]),
        ({"sampler": "dpm++", "steps": 4}, {}, [951, 713, 476, 238]),
        ({"sampler": "dpm++", "steps": 1, "noise": 0.7}, {}, [351]),
        ({"steps": 3}, {"solver_order": 1, "final_sigmas_type": "sigma_min"}, [951, 634, 317]),
    ],
)
def test_fewer_steps_keep_the_start_time(lever_bundle, pipeline, settings, solver, times):
    scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config, **solver)
    with patch.object(pipeline, "scheduler", scheduler):
        call = {"timesteps": times, "strength": 1}
        assert_matches(lever_bundle, pipeline, len(times), call, **settings)


@pytest.mark.parametrize(
    ("noise", "strength", "steps"), [(0.7, 0.36, 2), (1, 0.96, 4), (0.5, 0.2, 1)]
)
def test_lcm_takes_diffusers_times_and_fresh_noise(lever_bundle, pipeline, noise, strength, steps):
    scheduler = LCMScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(steps, strength=strength)
    call = {"timesteps": scheduler.timesteps.tolist(), "strength": 1}
    noises = draw_view(0, identity(IMAGE), 0, (1, 4, 8, 8), steps, shape_tweak=True).step_noises
    with (
        patch.object(pipeline, "scheduler", scheduler),
        patch("diffusers.schedulers.scheduling_lcm.randn_tensor", side_effect=torch.tensor(noises)),
    ):
        settings = {"sampler": "lcm", "noise": noise, "steps": steps, "guidance": 1}
        assert_matches(lever_bundle, pipeline, steps, call, **settings)


@pytest.mark.parametrize(
    ("settings", "guided", "whole"),
    [
        ({"guided_share": 0.4}, 2, {0, 1, 2, 3, 4}),
        ({"reuse_interval": 3}, 5, {0, 3}),
        ({"reuse_interval": 4, "guided_share": 0.3}, 2, {0, 2, 4}),
        ({"reuse_interval": 2, "guided_share": 0}, 0, {0, 2, 4}),
    ],
)
def test_unguided_and_shallow_steps(lever_bundle, pipeline, settings, guided, whole):
    """diffusers runs everything, and what should have been left out is overwritten."""
    seen = {"step": 0}

    def stale(_, args):
        if seen["step"] in whole:
            seen["deep"] = args[0][:, :48]
        return torch.cat([seen["deep"], args[0][:, 48:]], 1), *args[1:]

    def unguided(_, args, output):
        seen["step"] += 1
        return output if seen["step"] <= guided else (output[0][[1, 1]],)

    with ExitStack() as hooks:
        last = pipeline.unet.up_blocks[-1].resnets[-1]
        hooks.enter_context(last.register_forward_pre_hook(stale))
        hooks.enter_context(pipeline.unet.register_forward_hook(unguided))
        found = assert_matches(lever_bundle, pipeline, 5, noise=0.5, **settings)
    assert relative(found, our_view(lever_bundle, IMAGE, noise=0.5)[0]) > 2e-3


def test_the_shallow_graph_holds_few_of_the_weights(lever_bundle):
    whole, shallow = (lever_bundle.manifest.graphs[n] for n in ("denoise", "denoise-shallow"))
    assert shallow.weights.size < whole.weights.size / 5
    assert whole.tflop / 2 < whole.tflop_unguided < 0.6 * whole.tflop


@pytest.mark.parametrize("settings", [ALL, {"sampler": "lcm", "steps": 3, "guidance": 1}])
def test_batches_torch_and_tensorrt_give_the_same(lever_bundle, copy_of, request, settings):
    images = mixed_images(7)
    expected = features(lever_bundle, images, batch_size=1, **settings)
    assert relative(features(lever_bundle, images, batch_size=3, **settings), expected) < 5e-3
    assert relative(features(lever_bundle, images, "torch", 3, **settings), expected) < 5e-3
    if settings is not ALL:
        return
    try:
        builder = find_builder()
    except BackendError as reason:
        pytest.skip(str(reason))
    run("build", "--bundle", (folder := copy_of(lever_bundle).folder)).succeeded()
    if builder.gpu is None:
        cuda, monkeypatch = map(request.getfixturevalue, ("cuda", "monkeypatch"))
        FakeTensorRT(cuda, Bundle.open(folder), monkeypatch)
    assert relative(features(Bundle.open(folder), images, "trt", 3, **settings), expected) < 2e-2


@pytest.mark.parametrize("flags", [ALL, {"sampler": "lcm", "steps": 2, "guidance": 1}])
def test_the_bench_has_the_papers_chain_and_the_same_levers(lever_bundle, monkeypatch, flags):
    monkeypatch.setattr(worker, "run_apart", lambda job, _: worker.run_here(job))
    options = [word for n, v in flags.items() for word in (f"--{n.replace('_', '-')}", v)]
    options += ["--noise", 0.7, "--repeats", 1, "--batch-size", 2, "--bundle", lever_bundle.folder]
    found = run("bench", *options, "--json", "--against", "diffusers", "diffusers-levers").json()
    ours, paper, same = found["rows"]
    assert [row["steps"] for row in found["rows"]] == [flags["steps"], 8, flags["steps"]]
    assert same["difference"] < 1e-3
    assert paper["difference"] is None
    assert "paper's chain" in found["systems"]["diffusers"]["note"]
    assert np.isclose(same["tflop"], ours["tflop"], rtol=0.15, atol=0)
    assert paper["tflop"] > 2 * ours["tflop"]


def test_feature_reuse_needs_its_graph(cpu_bundle, episode, tmp_path):
    run("infer", episode, "--bundle", cpu_bundle.folder, "--reuse-interval", 2).failed(
        2, "--feature-reuse"
    )
    (tmp_path / "own.toml").write_text("[defaults]\nreuse_interval = 2")
    options = ("--recipe", tmp_path / "own.toml", "--bundle", tmp_path / "bundle")
    run("export", "--target", "cpu", *options).failed(2, "needs feature_reuse")
