import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import load_recipe
from onesdaug.engines.cards import fp32_advice
from onesdaug.export.from_torch import reference_cases
from onesdaug.export.from_torch.graphs import Tiling
from onesdaug.export.from_torch.trace import write_case
from onesdaug.export.store import GraphStore
from onesdaug.models.lookup import find_models
from tests.support.commands import run
from tests.support.pictures import POCKET, relative


@pytest.mark.parametrize("side", [48, 64, 80])
@torch.no_grad()
def test_tiles_are_those_of_diffusers(side):
    vae = AutoencoderKL.from_pretrained(POCKET / "generator" / "vae", variant="fp16").float()
    picture = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    whole = vae.encode(picture).latent_dist
    vae.enable_tiling()
    tiling, expected = Tiling.of(vae), vae.encode(picture).latent_dist.parameters
    assert relative(whole.parameters.numpy(), expected) > 0.01
    found = tiling.encode(lambda tile: vae.quant_conv(vae.encoder(tile)), picture)
    assert relative(found.numpy(), expected) < 1e-5
    found = tiling.decode(lambda tile: vae.decoder(vae.post_quant_conv(tile)), whole.mean)
    assert relative(found.numpy(), vae.decode(whole.mean).sample) < 1e-5


def test_a_tiled_decoder_exports_with_its_weights_once(cpu_bundle, tmp_path):
    recipe = load_recipe("pocket").replace(generator={"size": 48, "tiled_vae": True})
    diffusion = find_models(recipe).generator.diffusion
    latents = {"clean": np.random.default_rng(0).standard_normal((2, 4, 12, 12), np.float32)}
    case = reference_cases.decode(diffusion, latents, 48, Preprocessing(resize=32, crop=32))
    assert case.graph.tiling.pixels == 32
    store = GraphStore(tmp_path, "fp32", frozenset(), "", fp32_advice)
    graph = store.graph("decode", "", 2, lambda request: write_case(case, request, transposed=True))
    assert graph.error < 1e-3
    assert graph.weights.size < 1.1 * cpu_bundle.manifest.graphs["decode"].weights.size


def test_a_size_that_fits_one_tile_is_refused(tmp_path):
    given = ("--target", "cpu", "--recipe", "pocket", "--bundle", tmp_path, "--tiled-vae")
    run("export", *given).failed(2, "needs a larger --size")
