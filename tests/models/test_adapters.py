"""IP-Adapter's light and plus weights, in their published layouts, against diffusers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, layer_norm

from onesdaug.bench.peers.diffusers import count_work
from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError
from onesdaug.export.from_torch.writers import compute_tables
from onesdaug.models.diffusion.adapter import load_adapter
from onesdaug.models.lookup import find_models
from tests.support.commands import run
from tests.support.oracle import diffusers_view, load_pipeline, our_view
from tests.support.pictures import POCKET, garment, relative

PLAIN = load_file(POCKET / "adapter" / "models" / "ip-adapter_sd15.safetensors")


@pytest.fixture
def models(tmp_path):
    return shutil.copytree(POCKET / "adapter", tmp_path / "adapter") / "models"


def plus_weights(embedding, context, width=48, inner=128):
    shapes = {
        "latents": (1, 16, width),
        "proj_in.weight": (width, embedding),
        "proj_in.bias": (width,),
        "proj_out.weight": (context, width),
        "proj_out.bias": (context,),
    }
    norms = {"norm_out": context}
    for layer in (f"layers.{i}" for i in range(4)):
        norms |= {f"{layer}.{name}": width for name in ("0.norm1", "0.norm2", "1.0")}
        shapes |= {
            f"{layer}.0.to_q.weight": (inner, width),
            f"{layer}.0.to_kv.weight": (2 * inner, width),
            f"{layer}.0.to_out.weight": (width, inner),
            f"{layer}.1.1.weight": (4 * width, width),
            f"{layer}.1.3.weight": (width, 4 * width),
        }
    torch.manual_seed(0)
    state = {name: torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    for name, size in norms.items():
        state |= {f"{name}.weight": torch.rand(size) + 0.5, f"{name}.bias": torch.randn(size) / 9}
    layers = {name: value for name, value in PLAIN.items() if name.startswith("ip_adapter")}
    return {f"image_proj.{name}": value for name, value in state.items()} | layers


@pytest.mark.slow
def test_the_plus_adapter_gives_the_picture_of_diffusers(cpu_bundle, copy_of, models):
    embedding = json.loads((models / "image_encoder" / "config.json").read_bytes())["hidden_size"]
    name = "ip-adapter-plus_sd15.safetensors"
    save_file(plus_weights(embedding, len(PLAIN["image_proj.norm.weight"])), models / name)
    folder = copy_of(cpu_bundle).folder
    options = ("--adapter", models.parent, "--adapter-weights", f"models/{name}")
    run("export", "--target", "cpu", "--recipe", "pocket", "--bundle", folder, *options).succeeded()
    pipeline = load_pipeline(POCKET, adapter=False)
    pipeline.load_ip_adapter(models.parent, "models", name)
    bundle, image, settings = Bundle.open(folder), garment(size=(32, 32)), {"noise": 0.5}
    theirs = diffusers_view(pipeline, image, bundle.settings(**settings), 5)
    assert max(map(relative, our_view(bundle, image, **settings), theirs)) < 1e-3
    assert relative(our_view(cpu_bundle, image, **settings)[0], theirs[0]) > 0.05
    assert count_work(pipeline, 32).step > bundle.manifest.graphs["denoise"].tflop


def test_the_plus_projection_is_the_published_resampler(tmp_path):
    """diffusers builds ours, so the oracle is the resampler written out on the file's weights."""
    save_file(state := plus_weights(24, 32), tmp_path / "plus.safetensors")
    weights = {name.removeprefix("image_proj."): value for name, value in state.items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    given = torch.randn(5, 24)
    patches, tokens = linear("proj_in", given), weights["latents"][0]
    for attention, mlp in ((f"layers.{i}.0", f"layers.{i}.1") for i in range(4)):
        asking = norm(f"{attention}.norm2", tokens)
        seen = torch.cat([norm(f"{attention}.norm1", patches), asking])
        parts = linear(f"{attention}.to_q", asking), *linear(f"{attention}.to_kv", seen).chunk(2, 1)
        heads = zip(*(part.split(64, 1) for part in parts), strict=True)
        mixed = torch.cat([(q @ k.T / 8).softmax(1) @ v for q, k, v in heads], 1)
        tokens = tokens + linear(f"{attention}.to_out", mixed)
        tokens = tokens + linear(f"{mlp}.3", gelu(linear(f"{mlp}.1", norm(f"{mlp}.0", tokens))))
    ours = load_adapter(tmp_path / "plus.safetensors").image_proj(given[None])[0]
    torch.testing.assert_close(ours, norm("norm_out", linear("proj_out", tokens)))


def test_the_light_adapter_is_a_plain_one_in_a_nested_bin_file(models):
    nested = {"image_proj": {}, "ip_adapter": {}}
    for key, value in PLAIN.items():
        top, rest = key.split(".", 1)
        nested[top][rest] = value / 2 if "to_v_ip" in key else value
    torch.save(nested, models / "ip-adapter_sd15_light_v11.bin")
    pocket = load_recipe("pocket")
    light = pocket.replace(
        adapter={"model": str(models.parent), "weights": "models/ip-adapter_sd15_light_v11.bin"}
    )
    plain, halved = (
        compute_tables(find_models(r).generator, r.generator, torch.float32)["blank_kv"]
        for r in (pocket, light)
    )
    width = len(PLAIN["ip_adapter.1.to_k_ip.weight"])
    assert relative(halved[:, :width], plain[:, :width]) == 0
    assert relative(2 * halved[:, width : 2 * width], plain[:, width : 2 * width]) < 1e-3


def test_a_face_adapter_is_refused(tmp_path):
    save_file({"image_proj.proj.0.weight": torch.ones(4, 4)}, tmp_path / "face.safetensors")
    with pytest.raises(InputError, match="FaceID"):
        load_adapter(tmp_path / "face.safetensors")
