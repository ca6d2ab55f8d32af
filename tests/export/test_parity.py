"""The exported chain against the libraries that it replaces."""

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention
from PIL import Image
from scipy.special import softmax
from spandrel import ModelLoader

from onesdaug.bundle import Bundle
from onesdaug.export.from_torch.denoising import AttentionContext, TabledAttention
from onesdaug.export.from_torch.rewrites import BatchLayout
from onesdaug.inputs.images.resizing import source_of
from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.oracle import diffusers_view, load_pipeline, our_view
from tests.support.pictures import POCKET, garment, relative, view

PAPER = {"guidance": 9, "adapter_scale": 0.8}
IMAGE = garment(size=(32, 32))


@pytest.fixture(scope="module")
def pipeline():
    return load_pipeline(POCKET)


def assert_matches(bundle, pipeline, steps, prompts=(), target="cpu", **settings):
    theirs = diffusers_view(pipeline, IMAGE, bundle.settings(**settings), steps, *prompts)
    latents, picture = map(relative, our_view(bundle, IMAGE, target, **settings), theirs)
    print(f"{target} {settings}: latents {latents:.1e}, picture {picture:.1e}")
    assert latents < 1e-3
    assert picture < 1e-3


@pytest.mark.parametrize(
    ("noise_map", "noise", "steps"),
    [
        ("variance", 0.25, 2),
        ("variance", 0.5, 5),
        ("variance", 0.75, 9),
        ("variance", 1.0, 20),
        ("strength", 0.25, 5),
        ("strength", 0.5, 10),
        ("strength", 0.75, 15),
        ("strength", 1.0, 20),
    ],
)
def test_the_chain_matches_diffusers(cpu_bundle, pipeline, noise_map, noise, steps):
    assert_matches(cpu_bundle, pipeline, steps, noise=noise, noise_map=noise_map, **PAPER)


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule_steps": 7, "noise": 0.6},
        {"guidance": 1, "noise": 0.2},
        {"adapter_scale": 0.3, "noise": 0.2},
        {"shape_tweak": False, "seed": 5, "noise": 0.2},
    ],
)
def test_settings_change_without_a_new_export(cpu_bundle, pipeline, settings):
    assert_matches(cpu_bundle, pipeline, 4, noise_map="strength", **settings)


def test_the_torch_backend_matches_diffusers(cpu_bundle, pipeline):
    assert_matches(cpu_bundle, pipeline, 8, target="torch", noise=0.7, **PAPER)


@pytest.mark.slow
def test_plain_upsampling_gives_the_same_pictures_for_more_work(cpu_bundle, copy_of, pipeline):
    folder = copy_of(cpu_bundle).folder
    options = ("--target", "cpu", "--recipe", "pocket", "--bundle", folder, "--upscaler", "none")
    run("export", *options, "--upsampling", "plain").succeeded()
    plain, graphs = Bundle.open(folder), cpu_bundle.manifest.graphs
    changed = {n: g for n, g in plain.manifest.graphs.items() if g != graphs[n]}
    assert list(changed) == ["denoise", "decode"]
    assert all(graph.tflop > graphs[name].tflop for name, graph in changed.items())
    for target in ("cpu", "torch"):
        assert_matches(plain, pipeline, 2, target=target, noise=0.25, **PAPER)


def test_adapter_scale_zero_is_the_plain_unet(cpu_bundle):
    assert_matches(cpu_bundle, load_pipeline(POCKET, adapter=False), 5, noise=0.5, adapter_scale=0)


def test_prompts_reach_the_right_branches(cpu_bundle, pipeline, copy_of, tmp_path):
    folder, recipe = copy_of(cpu_bundle).folder, tmp_path / "mine.toml"
    recipe.write_text('extends = "pocket"\n[generator]\nprompt = "coat"\nnegative_prompt = "hat"')
    run("export", "--target", "cpu", "--recipe", recipe, "--bundle", folder).succeeded()
    bundle = Bundle.open(folder)
    assert_matches(bundle, pipeline, 5, ("coat", "hat"), noise=0.5, **PAPER)
    assert relative(*(view(b, IMAGE, noise=0.5, **PAPER) for b in (bundle, cpu_bundle))) > 0.01


def test_the_fp16_graphs_stay_close_to_diffusers(trt_bundle, pipeline):
    theirs = diffusers_view(pipeline, IMAGE, trt_bundle.settings(noise=0.5), 5)
    assert relative(view(trt_bundle, IMAGE, "cpu", noise=0.5), theirs[1]) < 0.02


def test_in_true_half_precision_every_probe_passes_and_the_chain_stays_close(
    half_bundle, copy_of, pipeline
):
    bundle = copy_of(half_bundle)
    theirs = diffusers_view(pipeline, IMAGE, bundle.settings(noise=0.5), 5)
    assert 1e-5 < relative(view(bundle, IMAGE, noise=0.5), theirs[1]) < 0.02
    view(bundle, garment(size=(8, 8)), noise=0)
    assert len(list(bundle.cache.glob("*.checked"))) == 6


def test_a_small_image_goes_through_the_upscaler_and_matches_spandrel(cpu_bundle):
    small = garment(size=(8, 8))
    model = ModelLoader().load_from_file(POCKET / "upscaler" / "RealESRGAN_x4plus.safetensors")
    enlarged = model(torch.tensor(np.asarray(small)).permute(2, 0, 1)[None] / 255)
    expected = enlarged[0].permute(1, 2, 0).numpy() * 255
    with Chain(cpu_bundle) as chain:
        found, skipped = (
            chain.view_generator.upscale(source_of(image, chain.bundle.manifest.recipe))
            .as_array()[0]
            .copy()
            for image in (small, garment(size=(9, 9)))
        )
    assert np.abs(found - expected).max() <= 0.501
    assert np.abs(expected - small.resize((32, 32), Image.Resampling.BICUBIC)).max() > 10
    assert np.array_equal(skipped, garment(size=(9, 9)).resize((32, 32), Image.Resampling.BICUBIC))


def test_joint_attention_is_one_softmax_over_scaled_image_keys_and_values():
    torch.manual_seed(0)
    layer = Attention(query_dim=6, heads=1, dim_head=6)
    hidden, text, image = torch.randn(4, 5, 6), torch.randn(2, 2, 3, 6), torch.randn(2, 4, 2, 6)
    with torch.no_grad():
        found = TabledAttention(0, BatchLayout(2, 2), joint=True)(
            layer, hidden, AttentionContext(text, image, torch.tensor(0.8))
        )
        for row in range(4):  # Two images in each branch.
            keys, values = (np.vstack([text[i, row // 2], 0.8 * image[i, row]]) for i in (0, 1))
            mixed = softmax(layer.to_q(hidden[row]).numpy() @ keys.T / 6**0.5, axis=1) @ values
            assert (
                relative(found[row].numpy(), layer.to_out[0](torch.tensor(mixed).float()).numpy())
                < 1e-5
            )


@pytest.mark.slow
def test_joint_attention_exports_and_changes_only_the_denoise_graph(cpu_bundle, copy_of):
    folder = copy_of(cpu_bundle).folder
    options = ("--target", "cpu", "--recipe", "pocket", "--bundle", folder)
    run("export", *options, "--attention", "joint").succeeded()
    joint = Bundle.open(folder)
    graphs = cpu_bundle.manifest.graphs
    assert [n for n, graph in joint.manifest.graphs.items() if graph != graphs[n]] == ["denoise"]
    assert relative(view(joint, IMAGE), view(cpu_bundle, IMAGE)) > 0.01
